"""Times `graphport convert` against tf2onnx, whole process against whole process, then runs both results.

    python benchmarks/convert.py MODELS --tf2onnx PYTHON --cache FOLDER [--only GLOB] [--threads N]

MODELS has a folder for each model, with inputs.npz, expected.npz and one of saved_model/, model.h5 and model.tflite,
as make_saved_models.py, make_keras_models.py and make_tflite_models.py write them.

A quantized model also has error.txt: how far its results may be off, as a share of the largest. PYTHON is an
interpreter that has tf2onnx. It converts each model once; its files and figures are kept in the cache, so empty that
to measure it again.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np
from processes import Process, graphport, measure
from timing import duration, in_turns, machine, run_isolated, table

from graphport import backend

RUNS = 3  # of graphport; the fastest counts
ROUNDS = 8  # in which the two converted models take turns
TOO_LARGE_FOR_TF2ONNX = ("BertBase",)  # it needs over 11 GB
TF2ONNX_OPSET = 18  # its newest
SOURCES = {"saved_model": "--saved-model", "model.h5": "--keras", "model.tflite": "--tflite"}  # and tf2onnx's option


def source_in(model: Path) -> Path:
    return next(model / name for name in SOURCES if (model / name).exists())


def with_tf2onnx(model: Path, output: Path, python: Path) -> Process:
    figures = output.with_suffix(".json")
    if not figures.exists():
        source = source_in(model)
        options = SOURCES[source.name], source, "--output", output, "--opset", TF2ONNX_OPSET
        figures.write_text(json.dumps(asdict(measure(python, "-m", "tf2onnx.convert", *options))))
    return Process(**json.loads(figures.read_text()))


def checked_run(file: Path, model: Path, threads: int) -> Callable[[], object] | None:
    """Runs the file in stock onnxruntime. None if it does not load, or does not give the expected results."""
    ort = backend.runtime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or an idle session slows the other
    try:
        session = ort.InferenceSession(file, options)
    except Exception:  # onnxruntime's exception classes have no base of their own
        return None

    # tf2onnx does not keep the names in a TFLite file's signature, and may leave constants as inputs.
    feeds = dict(np.load(model / "inputs.npz"))
    expected = np.load(model / "expected.npz")
    inputs = [port.name for port in session.get_inputs()]
    outputs = [port.name for port in session.get_outputs()]
    if len(inputs) > len(feeds):
        return None
    if set(inputs) != set(feeds):
        feeds = dict(zip(inputs, feeds.values()))
    if set(expected) <= set(outputs):
        outputs = list(expected)

    allowance = model / "error.txt"
    error = float(allowance.read_text()) if allowance.exists() else 0
    for found, wanted in zip(session.run(outputs, feeds), expected.values()):
        if not np.allclose(found, wanted, 1e-3, 1e-4 + error * np.abs(wanted).max()):
            return None
    return functools.partial(session.run, None, feeds)


def run_times(model: Path, threads: int, files: list[Path]) -> list[float | None]:
    runs = {file: checked_run(file, model, threads) for file in files}
    working = {file: run for file, run in runs.items() if run is not None}
    clock = time.thread_time if threads == 1 else time.perf_counter
    times = dict(zip(working, in_turns(list(working.values()), ROUNDS, clock=clock)))
    return [times.get(file) for file in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--tf2onnx", type=Path, metavar="PYTHON", help="leave out to measure graphport alone")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "graphport-tf2onnx"))
    parser.add_argument("--only", default="*", metavar="GLOB")
    parser.add_argument("--threads", type=int, default=1, help="onnxruntime's, for the converted models")
    parser.add_argument("--run", type=Path, nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        print(json.dumps(run_times(args.models, args.threads, args.run)))
        return

    args.cache.mkdir(parents=True, exist_ok=True)
    rows = []
    ratios = []
    for model in sorted(path.parent for path in args.models.glob(f"{args.only}/expected.npz")):
        with tempfile.TemporaryDirectory() as scratch:
            files = Path(scratch, "model.onnx"), args.cache / f"{model.name}.onnx"
            ours = graphport("convert", source_in(model), files[0], runs=RUNS)
            is_compared = args.tf2onnx and model.name not in TOO_LARGE_FOR_TF2ONNX
            theirs = with_tf2onnx(model, files[1], args.tf2onnx) if is_compared else None
            weights = files[0].stat().st_size / 1e6
            ((run, their_run),) = run_isolated(__file__, model, "--threads", args.threads, "--run", *files, seconds=300)
        if run is None:
            sys.exit(f"graphport's {model.name} does not give the expected results")
        row = [model.name, f"{weights:.0f} MB", *columns(ours, run)]
        if theirs is None or their_run is None:
            row += ["not run" if theirs is None else "fails", "", "", ""]
        else:
            row += columns(theirs, their_run)
            ratios.append([their / our for their, our in zip(figures_of(theirs, their_run), figures_of(ours, run))])
        rows.append(row)
        print(*row, sep="  ", file=sys.stderr)

    kinds = ["time", "CPU time", "memory", "model's run"]
    print(machine("onnxruntime"), end="\n\n")
    headings = [f"{tool}: {kind}" for tool in ("graphport", "tf2onnx") for kind in kinds]
    print(table(["Model", "Weights", *headings], rows), end="\n\n")
    for kind, column in zip(kinds, zip(*ratios)):
        mean = statistics.geometric_mean(column)
        print(f"tf2onnx / graphport, {kind}: {mean:.2f} (geometric mean of {len(column)}; least {min(column):.2f})")


def figures_of(process: Process, run: float) -> tuple[float, ...]:
    return process.seconds, process.cpu_seconds, process.megabytes, run


def columns(process: Process, run: float) -> list[str]:
    return [duration(process.seconds), duration(process.cpu_seconds), f"{process.megabytes:.0f} MB", duration(run)]


if __name__ == "__main__":
    main()
