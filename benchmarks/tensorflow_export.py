"""Times the export of ONNX models to SavedModels, and what TensorFlow then makes of them.

    python benchmarks/tensorflow_export.py convert
    python benchmarks/tensorflow_export.py round-trip MODELS [--only GLOB] [--threads N]

`convert` exports MiniLM and a ResNet-18 from PyTorch, each in a process of its own, and compares TensorFlow's results
with onnxruntime's. `round-trip` takes SavedModels to ONNX and back, and runs both versions in turns. MODELS has a
folder for each model, as make_saved_models.py writes them.
"""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from networks import resnet18
from processes import graphport
from timing import duration, in_turns, machine, table

import graphport as gp

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

RUNS = 3  # of each conversion; the fastest counts
ROUNDS = 8  # in which the two versions of a model take turns
BATCH_SIZES = (1, 4)

Feeds = dict[str, np.ndarray]


def sentences(batch: int) -> Feeds:
    tokens = np.random.default_rng(batch).integers(1000, 30000, (batch, 8 * batch))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}


def images(batch: int) -> Feeds:
    return {"image": np.random.default_rng(batch).normal(size=(batch, 3, 224, 224)).astype(np.float32)}


def onnx_models(scratch: Path) -> Iterator[tuple[str, Path, Callable[[int], Feeds]]]:
    import torch
    from huggingface_hub import hf_hub_download

    for label, name in (("MiniLM", "model"), ("MiniLM, quantized", "model_quantized")):
        yield label, Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")), sentences
    torch.manual_seed(0)
    network = resnet18()[0]().eval()
    file = scratch / "resnet18.onnx"
    names = {"input_names": ["image"], "dynamic_axes": {"image": {0: "batch"}}}
    torch.onnx.export(network, torch.from_numpy(images(1)["image"]), file, dynamo=False, **names)
    yield "ResNet-18", file, images


def serving(folder: Path) -> Callable[[Feeds], Feeds]:
    import tensorflow as tf

    model = tf.saved_model.load(str(folder))

    def run(feeds: Feeds) -> Feeds:
        results = model.signatures["serving_default"](**{name: tf.constant(x) for name, x in feeds.items()})
        return {name: y.numpy() for name, y in results.items()}

    return run


def conversions(scratch: Path) -> str:
    rows = []
    for label, file, feeds in onnx_models(scratch):
        best = graphport("convert", file, scratch / "out", "--to", "savedmodel", runs=RUNS)
        ours = serving(scratch / "out")
        theirs = gp.Session(gp.load(file)).run
        errors = [difference(ours(feeds(batch)), theirs(feeds(batch))) for batch in BATCH_SIZES]
        rows.append([label, duration(best.seconds), duration(best.cpu_seconds), *(f"{error:.1e}" for error in errors)])
    return table(["Model", "Time", "CPU time", *(f"Difference, batch {batch}" for batch in BATCH_SIZES)], rows)


def difference(got: Feeds, wanted: Mapping[str, np.ndarray]) -> float:
    """The largest, as a share of the largest value."""
    return max(float(np.abs(got[name] - wanted[name]).max() / np.abs(wanted[name]).max()) for name in wanted)


def round_trips(models: list[Path], threads: int, scratch: Path) -> str:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    clock = time.process_time if threads == 1 else time.perf_counter
    rows = []
    for model in models:
        gp.save(gp.load(model / "saved_model"), scratch / "model.onnx")
        gp.save(gp.load(scratch / "model.onnx"), scratch / model.name, format="savedmodel")
        feeds = dict(np.load(model / "inputs.npz"))
        folders = [model / "saved_model", scratch / model.name]
        versions = [functools.partial(serving(folder), feeds) for folder in folders]
        error = max(difference(run(), np.load(model / "expected.npz")) for run in versions)
        before, after = in_turns(versions, ROUNDS, clock=clock)
        rows.append([model.name, duration(before), duration(after), f"{after / before:.2f}", f"{error:.1e}"])
    return table(["Model", "Original", "To ONNX and back", "Ratio", "Difference"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("convert")
    round_trip = commands.add_parser("round-trip")
    round_trip.add_argument("models", type=Path)
    round_trip.add_argument("--only", default="*", metavar="GLOB")
    round_trip.add_argument("--threads", type=int, default=1, help="TensorFlow's; with one, CPU time is measured")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.command == "convert":
            result = conversions(Path(scratch))
        else:
            models = sorted(path.parent for path in args.models.glob(f"{args.only}/saved_model"))
            result = round_trips(models, args.threads, Path(scratch))
    print(machine("tensorflow", "onnxruntime"), result, sep="\n\n")


if __name__ == "__main__":
    main()
