"""Compares `gp.quantize` with onnxruntime.quantization at its best settings for each model.

Usage: python benchmarks/compression.py FOLDER [MODEL:MODE ...], where make_pretrained_models.py wrote FOLDER. The
peer's files are kept there, and reused. Its settings are those that run at full speed and cannot saturate: int8 weights
of 7 bits.
"""

import functools
import logging
import os
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization as peer
from timing import in_turns

import graphport as gp
from graphport.measures import relative_error

RUNS = [
    *(f"{name}:static" for name in ("resnet18", "resnet50", "mobilenetv2", "efficientnet_b0")),
    *(f"{name}:{mode}" for name in ("minilm", "distilbert") for mode in ("dynamic", "static")),
]
CALIBRATORS = {
    "minmax": (peer.CalibrationMethod.MinMax, {}),
    "percentile 99.999": (peer.CalibrationMethod.Percentile, {"CalibPercentile": 99.999}),
    "percentile 99.99": (peer.CalibrationMethod.Percentile, {"CalibPercentile": 99.99}),
}
BATCH = 4


def batches(data):
    count = len(next(iter(data.values())))
    return [{name: array[start : start + BATCH] for name, array in data.items()} for start in range(0, count, BATCH)]


class Reader(peer.CalibrationDataReader):
    def __init__(self, data):
        self.batches = batches(data)
        self.set_range(0, len(self))

    def __len__(self):
        return len(self.batches)

    def set_range(self, start_index, end_index):
        self.remaining = iter(self.batches[start_index:end_index])

    def get_next(self):
        return next(self.remaining, None)


def peer_files(source, mode, calibration):
    """A file for each setting that is tried."""
    prepared = source.with_suffix(".peer.onnx")
    if not prepared.exists():
        upgraded = onnx.version_converter.convert_version(onnx.load(source), 17)  # for scales by channel
        peer.quant_pre_process(upgraded, prepared, skip_symbolic_shape=True)
    common = {"per_channel": True, "reduce_range": True, "weight_type": peer.QuantType.QInt8}
    files = {}
    for setting in CALIBRATORS if mode == "static" else ["per channel"]:
        files[setting] = path = source.with_suffix(f".{mode} {setting}.onnx")
        if path.exists():
            continue
        if mode == "dynamic":
            peer.quantize_dynamic(prepared, path, **common)
            continue
        method, extra = CALIBRATORS[setting]
        extra = extra | {"CalibStridedMinMax": 1}
        op_types = None
        if "image" not in calibration:  # quantizing more than the weights' products ruins a transformer
            op_types = ["MatMul", "Gemm", "Gather"]
            extra |= {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]}
        options = {"activation_type": peer.QuantType.QUInt8, "op_types_to_quantize": op_types, "extra_options": extra}
        peer.quantize_static(prepared, path, Reader(calibration), calibrate_method=method, **options, **common)
    return files


def session_of(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return ort.InferenceSession(path, options)


def outputs(session, data):
    return np.concatenate([session.run(None, batch)[0] for batch in batches(data)])


def milliseconds(sessions, data, rounds=25):
    """The least CPU time for one example, with the sessions taking turns."""
    example = {name: array[:1] for name, array in data.items()}
    runs = [functools.partial(session.run, None, example) for session in sessions]
    return [1000 * seconds for seconds in in_turns(runs, rounds, seconds=0, clock=time.thread_time)]


def compare(folder, name, mode):
    source = folder / f"{name}.onnx"
    calibration = dict(np.load(folder / f"{name}.calibration.npz"))
    test = dict(np.load(folder / f"{name}.test.npz"))
    original = session_of(source)
    expected = outputs(original, test)

    candidates = peer_files(source, mode, calibration)
    errors = {key: relative_error(expected, outputs(session_of(path), test)) for key, path in candidates.items()}
    setting = min(errors, key=errors.get)

    ours = folder / f"{name}.{mode} graphport.onnx"
    start = time.process_time()
    gp.save(gp.quantize(gp.load(source), mode, calibration), ours)
    seconds = time.process_time() - start

    sessions = [session_of(ours), session_of(candidates[setting]), original]
    error = relative_error(expected, outputs(sessions[0], test))
    sizes = " | ".join(f"{path.stat().st_size / 1e6:.1f}" for path in (ours, candidates[setting]))
    times = " | ".join(f"{each:.2f}" for each in milliseconds(sessions, test))
    print(f"| {name}, {mode} | {error:.3f} | {errors[setting]:.3f} | {sizes} | {times} | {seconds:.0f} | {setting} |")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("| Model | Error | peer's | MB | peer's | ms | peer's | float32's | CPU seconds | peer's setting |")
    for run in sys.argv[2:] or RUNS:
        compare(Path(sys.argv[1]), *run.split(":"))
