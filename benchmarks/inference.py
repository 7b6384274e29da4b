"""Session.run against onnxruntime and OpenVINO, all in float32, on the folders that make_inference_models.py writes.

    python benchmarks/inference.py FOLDER... [--threads 1 2] [--avx2]

graphport's session has the default settings, and is timed once it has settled on an engine. --avx2 needs a C compiler.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from timing import add_avx2_option, bind_to_cores, duration, hold_to_avx2, in_turns, machine, run_isolated, table

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

PATIENCE = 30  # seconds that the session gets to move to its kernels

Feeds = dict[str, np.ndarray]
Run = Callable[[], np.ndarray]


def on_graphport(model: Path, feeds: Feeds, threads: int) -> tuple[Run, float | None]:
    """Also the seconds until the kernels took over, if they did."""
    import graphport as gp

    session = gp.Session(gp.load(model), threads)
    start = time.perf_counter()
    while not session.is_native(feeds) and time.perf_counter() < start + PATIENCE:
        session.run(feeds)
    moved_after = time.perf_counter() - start if session.is_native(feeds) else None
    return lambda: next(iter(session.run(feeds).values())), moved_after


def on_onnxruntime(model: Path, feeds: Feeds, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)[0]


def on_openvino(model: Path, feeds: Feeds, threads: int) -> Run:
    """Unless told otherwise, it computes in bfloat16 where the CPU can."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True)[0]


def measure(folder: Path, threads: int) -> None:
    bind_to_cores(threads)
    model = folder / "model.onnx"
    feeds = dict(np.load(folder / "inputs.npz"))
    ours, moved_after = on_graphport(model, feeds, threads)
    runs = [ours, on_onnxruntime(model, feeds, threads), on_openvino(model, feeds, threads)]
    result, expected, _ = (run() for run in runs)
    error = np.abs(result - expected).max() / np.abs(expected).max()
    times = in_turns(runs, rounds=4, clock=time.perf_counter)
    print(json.dumps([*times, float(error), moved_after]))


def report(models: Path, threads: int, environment: dict[str, str]) -> None:
    rows = []
    leads = []
    for folder in sorted(models.iterdir()):
        arguments = folder, "--threads", threads, "--measure"
        for ours, theirs, intels, error, moved_after in run_isolated(__file__, *arguments, seconds=300, **environment):
            leads.append(min(theirs, intels) / ours)
            times = map(duration, (ours, theirs, intels))
            moved = "never" if moved_after is None else duration(moved_after)
            rows.append([folder.name, *times, f"{leads[-1]:.2f}×", f"{theirs / ours:.2f}×", f"{error:.0e}", moved])
    header = [
        "Network",
        "graphport",
        "onnxruntime",
        "OpenVINO",
        "Over the faster",
        "Over onnxruntime",
        "Error",
        "Moved",
    ]
    print(f"\n{models.name}, {threads} threads: {geometric_mean(leads):.2f}× the faster peer, as a geometric mean\n")
    print(table(header, rows), flush=True)


def without_avx512(folder: str) -> dict[str, str]:
    hold_to_avx2()
    library = f"{folder}/hide_avx512.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("hide_avx512.c"), "-o", library], check=True)
    return {"LD_PRELOAD": library}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    add_avx2_option(parser)
    given = parser.parse_args()
    if given.measure:
        measure(*given.folders, *given.threads)
        return
    print(machine("numba", "onnxruntime", "openvino"))
    with tempfile.TemporaryDirectory() as scratch:
        environment = without_avx512(scratch) if given.avx2 else {}
        for threads in given.threads:
            for folder in given.folders:
                report(folder, threads, environment)


if __name__ == "__main__":
    main()
