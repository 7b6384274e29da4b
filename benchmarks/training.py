"""Times `Trainer.step` with AdamW against PyTorch and TensorFlow, and measures each one's peak memory.

    python benchmarks/training.py [--only GLOB...] [--threads N]... [--avx2] [--compile] [--peers FILE | --no-peers]

graphport trains PyTorch's own ONNX export, and its first losses must match PyTorch's. TensorFlow trains the same
architecture from Keras, whose loss must fall. Each library runs alone in a process of its own.
`--products` prints how fast each library multiplies large matrices, which shows whether it obeys `--avx2`.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from networks import CLASSES, NETWORKS, Network
from timing import (
    add_avx2_option,
    best_time,
    bind_to_cores,
    clock_for,
    duration,
    hold_to_avx2,
    import_tensorflow,
    machine,
    peak_megabytes,
    run_isolated,
    table,
)

LR = 1e-4
CHECKED_STEPS = 4
FURTHER_STEPS = 2  # before the timing starts; graphport records its fifth
VARIANTS = ["graphport", "PyTorch", "PyTorch channels-last", "torch.compile", "TensorFlow", "XLA"]

Results = dict[str, Any]  # by variant
Variants = Iterator[tuple[str, Callable[[], float]]]


def batch(network: Network) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if network.vocabulary:
        x = rng.integers(network.vocabulary, size=network.shape)
    else:
        x = rng.standard_normal(network.shape, np.float32)
    pixels = x.shape[2:] if network.labels_pixels else ()
    return x, rng.integers(CLASSES, size=(len(x), *pixels))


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
    tf = import_tensorflow()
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
    bind_to_cores(threads)
    variants = {
        "graphport": in_graphport(name, threads, folder),
        "torch": in_torch(name, threads, compiled),
        "tensorflow": in_tensorflow(name, threads),
    }[library]
    next(variants)
    imports = peak_megabytes()
    for variant, step in variants:
        losses = [step() for _ in range(CHECKED_STEPS)]
        for _ in range(FURTHER_STEPS):
            step()
        seconds = best_time(step, seconds=1, clock=clock_for(threads))
        peak = peak_megabytes()
        print(json.dumps({"variant": variant, "losses": losses, "seconds": seconds, "peak": peak, "imports": imports}))


def measure(library: str, name: str, threads: int, folder: Path, compiled: bool = False) -> Results:
    arguments = "--worker", library, name, threads, folder, *["--compile"] * compiled
    lines = run_isolated(__file__, *arguments, seconds=400, OMP_NUM_THREADS=str(threads), TF_CPP_MIN_LOG_LEVEL="3")
    return {line["variant"]: line for line in lines}


def print_products() -> None:
    bind_to_cores(1)
    import torch

    from graphport.runtime.kernels.matmul import matmul

    tf = import_tensorflow()
    a = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    in_torch = torch.from_numpy(a)
    in_tensorflow = tf.constant(a)
    squared_by_xla = tf.function(lambda x: x @ x, jit_compile=True)
    products = {
        "graphport": lambda: matmul(a, a),
        "PyTorch's MKL": lambda: in_torch @ in_torch,
        "PyTorch's oneDNN": lambda: torch.nn.functional.linear(in_torch.to_mkldnn(), in_torch),
        "TensorFlow": lambda: in_tensorflow @ in_tensorflow,
        "XLA": lambda: squared_by_xla(in_tensorflow).numpy(),
    }
    for name, product in products.items():
        print(f"{name}: {2 * len(a) ** 3 / best_time(product, clock=clock_for(1)) / 1e9:.0f} GFLOP/s")


def check(name: str, results: Results) -> None:
    expected = results.get("PyTorch", results["graphport"])["losses"]
    for variant, result in results.items():
        losses = result["losses"]
        has_own_weights = variant in ("TensorFlow", "XLA")
        if losses[-1] >= losses[0] or not (has_own_weights or np.allclose(losses, expected, 2e-3)):
            sys.exit(f"{name}: the losses of {variant} are {losses}, and PyTorch's are {expected}")


def report_times(measured: dict[str, Results]) -> None:
    variants = [variant for variant in VARIANTS if any(variant in found for found in measured.values())]
    rows = []
    ratios = {}
    for name, found in measured.items():
        peers = [result["seconds"] for variant, result in found.items() if variant != "graphport"]
        ratios[name] = min(peers, default=math.nan) / found["graphport"]["seconds"]
        times = [duration(found[variant]["seconds"]) if variant in found else "" for variant in variants]
        rows.append([_label(name), "×".join(map(str, NETWORKS[name].shape)), *times, f"{ratios[name]:.2f}×"])
    print(table(["Network", "Batch", *variants, "Against the fastest"], rows))
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}×")
    if held_out := [ratio for name, ratio in ratios.items() if not NETWORKS[name].tuned]:
        print(f"On the networks that nothing was tuned on (†): {statistics.geometric_mean(held_out):.2f}×")


def report_memory(measured: dict[str, Results]) -> None:
    variants = ["graphport", "PyTorch", "TensorFlow"]
    rows = [[_label(name), *(_memory(found.get(variant)) for variant in variants)] for name, found in measured.items()]
    print(table(["Network", *variants], rows))


def _label(name: str) -> str:
    return NETWORKS[name].label + " †" * (not NETWORKS[name].tuned)


def _memory(result: Any) -> str:
    return f"{result['peak']:.0f} ({result['peak'] - result['imports']:.0f})" if result else ""


def compare(names: list[str], options: argparse.Namespace, folder: Path) -> None:
    known = json.loads(options.peers.read_text()) if options.peers and options.peers.exists() else {}

    def peers(name: str, threads: int) -> Results:
        key = f"{name} threads={threads} avx2={options.avx2} compile={options.compile}"
        if key not in known:
            in_torch = measure("torch", name, threads, folder, options.compile)
            known[key] = in_torch | measure("tensorflow", name, threads, folder)
            if options.peers:
                options.peers.write_text(json.dumps(known))
        return known[key]

    for name in names:
        measure("graphport", name, 1, folder)  # fills the kernels' cache, so that compiling is not counted
    for threads in options.threads or sorted({1, len(os.sched_getaffinity(0))}):
        measured = {}
        for name in names:
            measured[name] = measure("graphport", name, threads, folder)
            if not options.no_peers:
                measured[name] |= peers(name, threads)
            check(name, measured[name])
        print(f"\nOne step on {threads} thread(s)\n")
        report_times(measured)
        print("\nThe process's peak memory in MiB, and in brackets without its imports\n")
        report_memory(measured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help=f"among {', '.join(NETWORKS)}")
    parser.add_argument("--threads", type=int, action="append", metavar="N", help="default: 1, then all cores")
    add_avx2_option(parser)
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which takes some minutes more")
    parser.add_argument("--peers", type=Path, metavar="FILE", help="keep the peers' results here, and reuse them")
    parser.add_argument("--no-peers", action="store_true", help="measure graphport alone")
    parser.add_argument("--products", action="store_true", help="time one large matrix product instead")
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.avx2:
        hold_to_avx2()
    if options.worker:
        library, name, threads, folder = options.worker
        work(library, name, int(threads), Path(folder), options.compile)
    elif options.products:
        print_products()
    else:
        names = [name for name in NETWORKS if any(fnmatch(name, glob) for glob in options.only)]
        print(machine("graphport", "onnxruntime", "numba", "torch", "tensorflow"))
        with tempfile.TemporaryDirectory() as folder:
            export(names, Path(folder))
            compare(names, options, Path(folder))


if __name__ == "__main__":
    main()
