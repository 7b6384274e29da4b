"""The CPU time of every command, as a whole process, and of the library calls that they are made of.

    python benchmarks/commands.py [MODEL...] [--only TEXT]

It all runs on one core, since threads that wait for each other would add CPU time. The inputs and the labels are
random. A dash is a job that graphport refuses for that model.
"""

import argparse
import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from processes import GRAPHPORT, measure
from timing import best_time, duration, machine, table

import graphport as gp
from graphport.diagnostics.samples import fill_in

DIGITS = Path(__file__).parents[1] / "examples" / "digits"
BATCHES = 8  # of made-up examples, to calibrate and to train on
BRIEF = 1.0  # seconds; a job that takes less is run again, and its best time counts

COMMANDS = """\
--help
ops
inspect MODEL
inspect MODEL --weights --tensors
validate MODEL
execute MODEL --random
convert MODEL out.onnx
convert MODEL out.gport
convert MODEL out.pb
convert MODEL out --to savedmodel
convert MODEL out.tflite
convert MODEL small.onnx --optimize
convert MODEL small.onnx --float16
convert MODEL small.onnx --quantize dynamic
convert MODEL small.onnx --quantize int4
convert MODEL small.onnx --quantize static --calibration data.npz
join MODEL negate.onnx whole.onnx
bench MODEL
compare MODEL out.onnx
compare MODEL small.onnx --max-error 1e9
grad MODEL grad.onnx --lower
train MODEL tuned.onnx --data data.npz --new-head 2""".splitlines()


def command_times(model: Path, only: str) -> Iterator[tuple[str, float | None]]:
    for command in COMMANDS:
        if only in command:
            words = [model if word == "MODEL" else word for word in command.split()]
            runs = [measure(GRAPHPORT, *words)]
            if runs[0].cpu_seconds < BRIEF:
                runs.append(measure(GRAPHPORT, *words))
            yield command, None if runs[0].status else min(run.cpu_seconds for run in runs)


def library_times(model: Path, graph: gp.Graph, only: str) -> Iterator[tuple[str, float | None]]:
    feeds = fill_in(graph, {})
    session = gp.Session(graph)
    calls: dict[str, Callable[[], object]] = {
        "gp.inspect": lambda: gp.inspect(model),
        "gp.load": lambda: gp.load(model),
        "gp.save": lambda: gp.save(graph, "saved.onnx"),
        "gp.validate": lambda: gp.validate(graph),
        "gp.Session": lambda: gp.Session(graph),
        "gp.Session.run": lambda: session.run(feeds),
        "gp.compare": lambda: gp.compare(graph, graph, feeds),
        "gp.adapt": lambda: gp.adapt(graph, rename_inputs=[f"{graph.inputs[0].name}=renamed"]),
        "gp.optimize": lambda: gp.optimize(graph),
        "gp.dequantize": lambda: gp.dequantize(graph),
        "gp.strip_checks": lambda: gp.strip_checks(graph),
        "gp.lower": lambda: gp.lower(graph),
        "gp.grad": lambda: gp.grad(graph),
        "gp.new_head": lambda: gp.new_head(graph, 2),
        "gp.Trainer": lambda: gp.Trainer(graph, loss="mse"),
    }
    for name, call in calls.items():
        if only in name:
            try:
                yield name, best_time(call, clock=time.process_time)
            except gp.GraphportError:
                yield name, None


def negation_of(port: gp.ir.Port) -> gp.Graph:
    builder = gp.GraphBuilder()
    return builder.build({"negated": -builder.input(port.name, port.dtype, port.shape)})


def times_for(model: Path, only: str) -> dict[str, float | None]:
    graph = gp.load(model)
    batches = [fill_in(graph, {}, seed) for seed in range(BATCHES)]
    data = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    count = len(data[graph.inputs[0].name])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        np.savez("data.npz", **data, label=np.arange(count) % 2)
        gp.save(negation_of(graph.outputs[0]), "negate.onnx")
        return dict([*command_times(model, only), *library_times(model, graph, only)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="*", metavar="MODEL", help="the default is digits and MiniLM")
    parser.add_argument("--only", default="", metavar="TEXT", help="time the jobs whose names hold this")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    models = options.models or [DIGITS, Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))]
    columns = [times_for(model.absolute(), options.only) for model in models]
    rows = []
    for job in columns[0]:
        times = [column[job] for column in columns]
        rows.append([job, *("–" if seconds is None else duration(seconds) for seconds in times)])
    print(machine("graphport", "onnxruntime"), end="\n\n")
    print(table(["CPU time", *(model.name for model in models)], rows))


if __name__ == "__main__":
    main()
