"""Times `Trainer.step` with AdamW against PyTorch and TensorFlow, and measures each one's peak memory.

    python benchmarks/training.py [--only GLOB] [--compile] [--no-peers]

graphport trains PyTorch's own ONNX export, and its first losses must match PyTorch's. TensorFlow trains the same
architecture from Keras, whose loss must fall. Each library runs alone in a process of its own.
"""

import argparse
import fnmatch
import json
import math
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from networks import CLASSES, NETWORKS, USUAL, Network
from timing import best_time, duration, machine, peak_megabytes, run_isolated, table

LR = 1e-4
CHECKED_STEPS = 4
Variants = Iterator[tuple[str, Callable[[], float]]]


def batch(network: Network) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = (
        rng.integers(network.vocabulary, size=network.shape)
        if network.vocabulary
        else rng.standard_normal(network.shape, np.float32)
    )
    return x, rng.integers(CLASSES, size=len(x))


def seeded(network: Network) -> Any:
    import torch

    torch.manual_seed(0)
    model = network.torch().eval()
    with torch.no_grad():  # the exporter would merge weights that are equal, such as biases of zero
        for tensor in (*model.parameters(), *(buffer for buffer in model.buffers() if buffer.is_floating_point())):
            tensor += 1e-3 * torch.randn_like(tensor)
    return model


def export(names: list[str], folder: Path) -> None:
    import torch

    for name in names:
        x = torch.from_numpy(batch(NETWORKS[name])[0])
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "do_constant_folding": False}
        torch.onnx.export(seeded(NETWORKS[name]), (x,), folder / f"{name}.onnx", dynamo=False, **options)


def in_graphport(name: str, threads: int, folder: Path) -> Variants:
    import onnxruntime  # noqa: F401  (it loads on first use, and is an import like any other)

    import graphport as gp
    import graphport.training

    gp.ops.cubederivative(np.zeros(1 << 18, np.float32))  # loads Numba's runtime
    yield "imports", float
    x, labels = batch(NETWORKS[name])
    trainer = gp.Trainer(gp.load(folder / f"{name}.onnx"), "cross_entropy", "adamw", LR, threads)
    yield "graphport", lambda: trainer.step({"x": x}, labels)


def in_torch(name: str, threads: int, compiled: bool) -> Variants:
    import torch
    import torch._dynamo  # the optimizers load it

    yield "imports", float
    torch.set_num_threads(threads)
    network = NETWORKS[name]

    def stepper(last: bool, compile: bool) -> Callable[[], float]:
        model, (x, labels) = seeded(network), map(torch.from_numpy, batch(network))
        if last:
            layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
            model, x = model.to(memory_format=layout), x.to(memory_format=layout)
        optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)

        def loss_of(x: Any, labels: Any) -> Any:
            return torch.nn.functional.cross_entropy(model(x), labels)

        forward = torch.compile(loss_of) if compile else loss_of

        def step() -> float:
            optimizer.zero_grad()
            loss = forward(x, labels)
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    yield "PyTorch", stepper(False, False)
    if network.is_image:
        yield "PyTorch channels-last", stepper(True, False)
    if compiled:
        yield "torch.compile", stepper(network.is_image, True)


def in_tensorflow(name: str, threads: int) -> Variants:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    import keras

    yield "imports", float
    network = NETWORKS[name]
    x, labels = batch(network)
    x, labels = tf.constant(np.moveaxis(x, 1, -1) if network.is_image else x), tf.constant(labels)

    def stepper(xla: bool) -> Callable[[], float]:
        keras.utils.set_random_seed(0)
        start = keras.Input(x.shape[1:], dtype=x.dtype.name)
        model, optimizer = keras.Model(start, network.keras(start)), keras.optimizers.AdamW(LR / 10, weight_decay=0.01)
        optimizer.build(model.trainable_variables)

        @tf.function(jit_compile=xla)
        def step(x: Any, labels: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(x, training=False)))
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            return loss

        return lambda: float(step(x, labels))

    yield "TensorFlow", stepper(False)
    yield "XLA", stepper(True)


def work(library: str, name: str, threads: int, folder: Path, compiled: bool) -> None:
    """Print a JSON line for each of a library's ways to take the step."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # XLA sizes its pool by this alone
    variants = {
        "graphport": in_graphport(name, threads, folder),
        "torch": in_torch(name, threads, compiled),
        "tensorflow": in_tensorflow(name, threads),
    }[library]
    next(variants)
    imports = peak_megabytes()
    for variant, step in variants:
        losses = [step() for _ in range(CHECKED_STEPS)]
        seconds = best_time(step, seconds=1, clock=time.process_time if threads == 1 else time.perf_counter)
        peak = peak_megabytes()
        print(json.dumps({"variant": variant, "losses": losses, "seconds": seconds, "peak": peak, "imports": imports}))


def measure(library: str, name: str, threads: int, folder: Path, compiled: bool = False) -> dict[str, Any]:
    arguments = "--worker", library, name, threads, folder, *["--compile"] * compiled
    lines = run_isolated(__file__, *arguments, seconds=400, OMP_NUM_THREADS=str(threads), TF_CPP_MIN_LOG_LEVEL="3")
    return {line["variant"]: line for line in lines}


def check(name: str, results: dict[str, Any]) -> None:
    expected = results.get("PyTorch", results["graphport"])["losses"]
    for variant, result in results.items():
        losses = result["losses"]
        if losses[-1] >= losses[0] or (
            variant not in ("TensorFlow", "XLA") and not np.allclose(losses, expected, 2e-3)
        ):
            sys.exit(f"{name}: the losses of {variant} are {losses}, and PyTorch's are {expected}")


def report(results: dict[tuple[int, str], dict[str, Any]]) -> None:
    for threads in sorted({threads for threads, _ in results}):
        rows, ratios = [], []
        measured = {name: found for (count, name), found in results.items() if count == threads}
        variants = list(dict.fromkeys(sorted((v for found in measured.values() for v in found), key=_column)))
        for name, found in measured.items():
            fastest = min(
                (result["seconds"] for variant, result in found.items() if variant != "graphport"), default=math.nan
            )
            ratios.append(fastest / found["graphport"]["seconds"])
            times = (duration(found[variant]["seconds"]) if variant in found else "" for variant in variants)
            rows.append([NETWORKS[name].label, "×".join(map(str, NETWORKS[name].shape)), *times, f"{ratios[-1]:.2f}×"])
        rows.append(["Geometric mean", "", *[""] * len(variants), f"{statistics.geometric_mean(ratios):.2f}×"])
        print(f"\nOne step on {threads} thread(s)\n")
        print(table(["Network", "Batch", *variants, "Against the fastest"], rows))
    variants = [variant for variant in ("graphport", "PyTorch", "TensorFlow") if variant in variants]
    rows = [
        [NETWORKS[name].label, *(_memory(found.get(variant)) for variant in variants)]
        for name, found in measured.items()
    ]
    print("\nThe process's peak memory in MiB, and in brackets without its imports\n")
    print(table(["Network", *variants], rows))


def _column(variant: str) -> int:
    return ["graphport", "PyTorch", "PyTorch channels-last", "torch.compile", "TensorFlow", "XLA"].index(variant)


def _memory(result: Any) -> str:
    return f"{result['peak']:.0f} ({result['peak'] - result['imports']:.0f})" if result else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="GLOB", help=f"among {', '.join(NETWORKS)}; by default, all but the last")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which takes some minutes more")
    parser.add_argument("--no-peers", action="store_true", help="measure graphport alone")
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.worker:
        library, name, threads, folder = options.worker
        return work(library, name, int(threads), Path(folder), options.compile)
    names = USUAL if options.only is None else fnmatch.filter(NETWORKS, options.only)
    results: dict[tuple[int, str], dict[str, Any]] = {}
    print(machine("graphport", "onnxruntime", "numba", "torch", "tensorflow"))
    with tempfile.TemporaryDirectory() as folder:
        export(names, Path(folder))
        for name in names:
            measure("graphport", name, 1, Path(folder))  # fills the kernels' cache, so that compiling is not counted
            for threads in sorted({1, len(os.sched_getaffinity(0))}):
                found = results[threads, name] = {}
                for library in ["graphport"] if options.no_peers else ["graphport", "torch", "tensorflow"]:
                    found |= measure(library, name, threads, Path(folder), options.compile)
                check(name, found)
                print(name, threads, {variant: duration(r["seconds"]) for variant, r in found.items()}, file=sys.stderr)
    return report(results)


if __name__ == "__main__":
    main()
