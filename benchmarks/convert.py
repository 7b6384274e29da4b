"""Times `graphport convert` against tf2onnx, whole process against whole process, then runs both results.

    python benchmarks/convert.py MODELS --tf2onnx PYTHON --cache FOLDER [--only GLOB] [--threads N]

MODELS has a folder for each model, with inputs.npz, expected.npz and one of saved_model/, model.h5 and model.tflite.
A quantized model also has error.txt: how far its results may be off, as a share of the largest. PYTHON is an
interpreter that has tf2onnx. It converts each model once; its files and figures are kept in the cache, so empty that
to measure it again.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from timing import best_time, duration, machine, run_isolated, table

RUNS = 3  # of graphport; the fastest counts
ROUNDS = 8  # in which the two converted models take turns
TOO_LARGE_FOR_TF2ONNX = ("BertBase",)  # it needs over 11 GB
TF2ONNX_OPSET = 18  # its newest
SOURCES = {"saved_model": "--saved-model", "model.h5": "--keras", "model.tflite": "--tflite"}  # and tf2onnx's option


@dataclass
class Process:
    seconds: float
    cpu_seconds: float
    megabytes: float  # the peak resident set, mapped files included
    status: int


def measure(*command: object) -> Process:
    """This process must stay small: a child's peak memory starts from its parent's."""
    limits = ["timeout", "900", "prlimit", f"--data={12 << 30}"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    start = time.perf_counter()
    child = subprocess.Popen(
        [*limits, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
    )
    _, status, usage = os.wait4(child.pid, 0)
    return Process(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, status)


def source_in(model: Path) -> Path:
    return next(model / name for name in SOURCES if (model / name).exists())


def with_graphport(model: Path, output: Path) -> Process:
    command = Path(sys.executable).with_name("graphport"), "convert", source_in(model), output
    best = min((measure(*command) for _ in range(RUNS)), key=lambda process: process.seconds)
    if best.status:
        sys.exit(f"graphport could not convert {model}")
    return best


def with_tf2onnx(model: Path, output: Path, python: Path) -> Process:
    figures = output.with_suffix(".json")
    if not figures.exists():
        source = source_in(model)
        options = SOURCES[source.name], source, "--output", output, "--opset", TF2ONNX_OPSET
        figures.write_text(json.dumps(asdict(measure(python, "-m", "tf2onnx.convert", *options))))
    return Process(**json.loads(figures.read_text()))


def run_models(model: Path, threads: int, files: list[Path]) -> list[float | None]:
    """Each file's best time in stock onnxruntime; None if it does not load or is wrong."""
    import numpy as np

    from graphport import backend

    ort, feeds, expected = backend.runtime(), dict(np.load(model / "inputs.npz")), np.load(model / "expected.npz")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or an idle session slows the other
    allowance = model / "error.txt"
    error = float(allowance.read_text()) if allowance.exists() else 0
    runs = {}
    for file in files:
        try:
            session = ort.InferenceSession(file, options)
        except Exception:  # onnxruntime's exception classes have no base of their own
            continue
        # tf2onnx does not keep the names in a TFLite file's signature.
        inputs = [port.name for port in session.get_inputs()]
        outputs = [port.name for port in session.get_outputs()]
        if len(inputs) > len(feeds):  # it has left constants as inputs
            continue
        given = feeds if set(inputs) == set(feeds) else dict(zip(inputs, feeds.values()))
        results = session.run(list(expected) if set(expected) <= set(outputs) else outputs, given)
        pairs = zip(results, expected.values())
        if all(np.allclose(found, wanted, 1e-3, 1e-4 + error * np.abs(wanted).max()) for found, wanted in pairs):
            runs[file] = functools.partial(session.run, None, given)
    times: dict[Path, list[float]] = {file: [] for file in files}
    clock = time.thread_time if threads == 1 else time.perf_counter
    for _ in range(ROUNDS):
        for file, run in runs.items():
            times[file].append(best_time(run, seconds=0.25, clock=clock))
    return [min(times[file], default=None) for file in files]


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
        return print(json.dumps(run_models(args.models, args.threads, args.run)))

    args.cache.mkdir(parents=True, exist_ok=True)
    rows, ratios = [], []
    for model in sorted(path.parent for path in args.models.glob(f"{args.only}/expected.npz")):
        with tempfile.TemporaryDirectory() as scratch:
            files = Path(scratch, "model.onnx"), args.cache / f"{model.name}.onnx"
            ours = with_graphport(model, files[0])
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
    print(
        table(["Model", "Weights", *(f"{tool}: {kind}" for tool in ("graphport", "tf2onnx") for kind in kinds)], rows)
    )
    print()
    for kind, column in zip(kinds, zip(*ratios)):
        mean = statistics.geometric_mean(column)
        print(f"tf2onnx / graphport, {kind}: {mean:.2f} (geometric mean of {len(column)}; least {min(column):.2f})")
    return None


def figures_of(process: Process, run: float) -> tuple[float, ...]:
    return process.seconds, process.cpu_seconds, process.megabytes, run


def columns(process: Process, run: float) -> list[str]:
    return [duration(process.seconds), duration(process.cpu_seconds), f"{process.megabytes:.0f} MB", duration(run)]


if __name__ == "__main__":
    main()
