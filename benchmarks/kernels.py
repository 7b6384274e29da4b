"""Times the backprop ops beside PyTorch and TensorFlow, and checks every result against float64.

    python benchmarks/kernels.py [--only GLOB] [--threads N]... [--avx2] [--against torch tensorflow]

graphport is called through `gp.ops`, so its times include the checks, the Session and the allocation of results. The
peers are timed on their backward pass alone. Each library has a process to itself, bound to as many cores as it has
threads, and they run one after another.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from timing import (
    add_avx2_option,
    best_time,
    bind_to_cores,
    clock_for,
    duration,
    hold_to_avx2,
    import_tensorflow,
    machine,
    run_isolated,
    table,
)

TOLERANCE = 5e-5
PEER_TOLERANCE = 1e-3  # enough to show that a peer computed the same thing
FLOOR = "memory floor"

Contenders = Iterator[tuple[str, Callable[[], Any]]]


class Case(NamedTuple):
    row: str
    op: str
    label: str
    shapes: list[tuple[int, ...]]  # of the op's inputs
    attributes: dict[str, Any]
    tuned: bool  # whether block sizes were chosen with an eye on this shape


def times(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def lrn(shape: tuple[int, ...], data_format: str, depth: int, beta: float, tuned: bool = False) -> Case:
    attributes = {"depth": depth, "bias": 2.0, "alpha": 0.01, "beta": beta, "data_format": data_format}
    return Case(
        "lrn_bp", "lrn_bp", f"{times(shape)} {data_format}, depth {depth}, beta {beta}", [shape] * 2, attributes, tuned
    )


def difference(x: tuple[int, ...], y: tuple[int, ...], tuned: bool = False) -> Case:
    op = "squaredsubtract_bp"
    return Case(op, op, f"{times(x)} and {times(y)}", [x, y, np.broadcast_shapes(x, y)], {}, tuned)


def cube(shape: tuple[int, ...], in_place: bool) -> Case:
    op = "cubederivative"
    return Case(op, op, times(shape) + " in place" * in_place, [shape], {"in_place": in_place}, False)


def conv(
    x: tuple[int, ...], outputs: int, taps: int, stride: int, data_format: str = "NDHWC", tuned: bool = False
) -> Case:
    """x is given channels-last."""
    g = (x[0], *(-(-size // stride) for size in x[1:4]), outputs)
    label = f"{times(x[:4])} {data_format}, {x[4]}→{outputs}, {taps}³, stride {stride}"
    row = "conv3dnew_bp, 3³" if (taps, stride) == (3, 1) and x[4] >= 32 else "conv3dnew_bp, other"
    w = (taps, taps, taps, x[4], outputs)
    if data_format == "NCDHW":
        x, g = ((shape[0], shape[4], *shape[1:4]) for shape in (x, g))
    attributes = {"strides": (stride,) * 3, "padding": (taps // 2,) * 3, "data_format": data_format}
    return Case(row, "conv3dnew_bp", label, [x, w, (outputs,), g], attributes, tuned)


CASES = [
    lrn((16, 27, 27, 192), "NHWC", 2, 0.75, tuned=True),
    lrn((8, 96, 55, 55), "NCHW", 2, 0.75, tuned=True),
    lrn((32, 24, 24, 64), "NHWC", 4, 0.6, tuned=True),
    lrn((4, 250, 13, 17), "NCHW", 5, 0.5, tuned=True),
    lrn((1, 14, 14, 100), "NHWC", 2, 0.75, tuned=True),
    lrn((8, 28, 28, 256), "NHWC", 5, 0.75),
    lrn((8, 64, 56, 56), "NCHW", 2, 0.75),
    difference((8192, 768), (8192, 768), tuned=True),
    difference((8192, 768), (768,), tuned=True),
    difference((32, 197, 384), (32, 197, 1)),
    difference((100, 1, 300), (1, 90, 300)),
    difference((512, 500), (512, 500)),
    difference((3000, 1500), (3000, 1500), tuned=True),
    difference((2000, 1001), (1001,), tuned=True),
    difference((64, 128, 128, 3), (3,), tuned=True),
    difference((500, 1, 3), (1, 2000, 3), tuned=True),
    difference((1_000_000, 2), (1_000_000, 1), tuned=True),
    cube((8192, 4096), in_place=False),
    cube((8192, 768), in_place=True),
    cube((1000, 1000), in_place=False),
    conv((2, 16, 32, 32, 32), 32, 3, 1, tuned=True),
    conv((2, 16, 16, 16, 64), 64, 3, 1, "NCDHW", tuned=True),
    conv((2, 8, 14, 14, 128), 128, 3, 1, tuned=True),
    conv((1, 23, 27, 30, 48), 72, 3, 1),
    conv((1, 8, 8, 8, 32), 32, 3, 1),
    conv((2, 16, 32, 32, 32), 64, 3, 2, tuned=True),
    conv((2, 16, 32, 32, 64), 64, 1, 1, tuned=True),
    conv((2, 16, 48, 48, 3), 32, 3, 1, tuned=True),
    conv((3, 9, 21, 21, 40), 50, 3, 2, "NCDHW", tuned=True),
]


def operands(case: Case) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in case.shapes]


def with_graphport(case: Case, arrays: list[np.ndarray]) -> Contenders:
    import graphport as gp

    if case.op != "cubederivative":
        yield "graphport", partial(getattr(gp.ops, case.op), *arrays, **case.attributes)
        if case.op == "squaredsubtract_bp":  # a copy that moves as many bytes as the inputs and the results hold
            x, y, g = arrays
            source = np.ones(x.size + y.size + g.size // 2, np.float32)
            yield FLOOR, partial(np.copyto, source.copy(), source)
        return
    x, other = arrays[0], arrays[0].copy()
    in_place = case.attributes["in_place"]
    yield "graphport", partial(gp.ops.cubederivative, x, out=x if in_place else None)
    yield FLOOR, partial(np.negative, x, out=x) if in_place else partial(np.copyto, other, x)


def torch_forward(
    case: Case, arrays: list[np.ndarray], channels_last: bool
) -> tuple[Callable[..., Any], list[Any], Callable[..., Any]]:
    """The forward op, the op's inputs as PyTorch wants them, and what takes its gradients back to the op's layout."""
    import torch
    import torch.nn.functional as functional

    tensors, a = [torch.from_numpy(array) for array in arrays], case.attributes
    axis = a["data_format"].index("C")
    layout = (
        {4: torch.channels_last, 5: torch.channels_last_3d}[arrays[0].ndim]
        if channels_last
        else torch.contiguous_format
    )
    x, g = (tensor.movedim(axis, 1).contiguous(memory_format=layout) for tensor in (tensors[0], tensors[-1]))
    if case.op == "lrn_bp":
        size = 2 * a["depth"] + 1
        forward = partial(
            functional.local_response_norm, size=size, alpha=a["alpha"] * size, beta=a["beta"], k=a["bias"]
        )
        return forward, [x, g], lambda dx: [dx.movedim(1, axis)]
    w = tensors[1].permute(4, 3, 0, 1, 2).contiguous(memory_format=layout)
    forward = partial(functional.conv3d, stride=a["strides"], padding=a["padding"])
    return forward, [x, w, tensors[2], g], lambda dx, dw, db: [dx.movedim(1, axis), dw.permute(2, 3, 4, 1, 0), db]


def with_torch(case: Case, arrays: list[np.ndarray]) -> Contenders:
    import torch
    import torch._functorch.config
    import torch._inductor.config

    torch._functorch.config.donated_buffer = False  # so that a compiled backward pass can run more than once
    torch._inductor.config.cpp.dynamic_threads = True  # so that it is compiled once for every thread count
    # Its C++ may be reused, but not its graphs, as the layout of a convolution's result varies with the thread count.
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    torch.compiler.reset()

    def differences(x: Any, y: Any, g: Any) -> Any:
        dx = 2 * (x - y) * g
        return dx.sum_to_size(x.shape), -dx.sum_to_size(y.shape)

    formulas = {"cubederivative": lambda x: 3 * x * x, "squaredsubtract_bp": differences}

    def backward(channels_last: bool, wrap: Callable[..., Any] = lambda function: function) -> Callable[[], Any]:
        if case.op in formulas:
            return partial(wrap(formulas[case.op]), *map(torch.from_numpy, arrays))
        forward, (*inputs, g), restore = torch_forward(case, arrays, channels_last)
        y = wrap(forward)(*(x.requires_grad_() for x in inputs))
        return lambda: restore(*torch.autograd.grad(y, inputs, g, retain_graph=True))

    yield "PyTorch", backward(False)
    if "data_format" in case.attributes:
        yield "PyTorch channels-last", backward(True)
    yield "torch.compile", backward(case.attributes.get("data_format") != "NCHW", torch.compile)


def with_tensorflow(case: Case, arrays: list[np.ndarray]) -> Contenders:
    tf = import_tensorflow()
    a = case.attributes
    first = a.get("data_format", "").startswith("NC")
    if first:  # TensorFlow's CPU kernels want channels last, so they get that for free
        arrays = [np.moveaxis(array, 1, -1) if i in (0, len(arrays) - 1) else array for i, array in enumerate(arrays)]
    tensors = [tf.constant(array) for array in arrays]

    def gradients(*given: Any) -> Any:
        *inputs, g = given
        if case.op == "cubederivative":
            return 3 * g * g
        if case.op == "lrn_bp":
            return [tf.raw_ops.LRNGrad(input_image=inputs[0], input_grads=inputs[1], output_image=g, **window)]
        if case.op == "squaredsubtract_bp":
            return tf.gradients(tf.math.squared_difference(*inputs), inputs, g)
        x, w, b = inputs
        pads = [[0, 0], *([pad, pad] for pad in a["padding"]), [0, 0]]
        same = max(a["strides"]) == 1
        y = tf.nn.conv3d(x if same else tf.pad(x, pads), w, [1, *a["strides"], 1], "SAME" if same else "VALID")
        return tf.gradients(tf.nn.bias_add(y, b), inputs, g)

    if case.op == "lrn_bp":
        window = {"depth_radius": a["depth"], "bias": a["bias"], "alpha": a["alpha"], "beta": a["beta"]}
        tensors.append(tf.nn.local_response_normalization(tensors[0], **window))
    for name, jit in ("TensorFlow", False), ("XLA", True):
        yield (
            name,
            partial(tf.function(gradients, jit_compile=jit, autograph=False).get_concrete_function(*tensors), *tensors),
        )


LIBRARIES = {"graphport": with_graphport, "torch": with_torch, "tensorflow": with_tensorflow}


def listed(results: Any) -> list[np.ndarray]:
    return [np.asarray(result) for result in (results if isinstance(results, tuple | list) else [results])]


def write_references(cases: list[int], folder: Path) -> None:
    """PyTorch's results in float64."""
    for index in cases:
        _, run = next(with_torch(CASES[index], [array.astype(np.float64) for array in operands(CASES[index])]))
        np.savez(folder / f"{index}.npz", *listed(run()))


def measure(library: str, threads: int, cases: list[int], folder: Path) -> None:
    bind_to_cores(threads)
    for index in cases:
        case, expected = CASES[index], list(np.load(folder / f"{index}.npz").values())
        if library == "tensorflow" and case.attributes.get("data_format", "").startswith("NC"):
            expected[0] = np.moveaxis(expected[0], 1, -1)
        for name, run in LIBRARIES[library](case, operands(case)):
            pairs = [] if name == FLOOR else zip(listed(run()), expected, strict=True)
            error = max((float(abs(actual - exact).max() / abs(exact).max()) for actual, exact in pairs), default=0)
            seconds = best_time(run, seconds=0.15, clock=clock_for(threads))
            print(json.dumps({"case": index, "name": name, "seconds": seconds, "error": error}))


def report(cases: list[int], results: list[dict[str, Any]]) -> bool:
    """Print the tables, and say whether every result was right."""
    lines, ratios = [], dict[str, list[float]]()
    for index in cases:
        case, own = CASES[index], {result["name"]: result for result in results if result["case"] == index}
        ours, floor = own.pop("graphport"), own.pop(FLOOR, None)
        best = min(own.values(), key=lambda result: result["seconds"])
        ratios.setdefault(case.row, []).append(best["seconds"] / ours["seconds"])
        if floor:
            ratios.setdefault(f"{case.row}, against the {FLOOR}", []).append(floor["seconds"] / ours["seconds"])
        label, peer = case.label + " †" * (not case.tuned), f"{best['name']} {duration(best['seconds'])}"
        to_floor = f"{ours['seconds'] / floor['seconds']:.2f}×" if floor else ""
        speed_up = f"{ratios[case.row][-1]:.2f}×"
        lines.append([case.op, label, duration(ours["seconds"]), peer, speed_up, to_floor, f"{ours['error']:.0e}"])
    print(
        table(["Op", "Case", "graphport", "Fastest peer", "Speed-up", "Time over the floor's", "Error"], lines),
        end="\n\n",
    )
    summary = ([row, f"{geometric_mean(values):.2f}×", f"{min(values):.2f}×"] for row, values in ratios.items())
    print(table(["Work", "Geometric mean", "Worst"], summary))
    wrong = [r for r in results if not r["error"] <= (TOLERANCE if r["name"] == "graphport" else PEER_TOLERANCE)]
    for result in wrong:
        print(f"WRONG: {result['name']} is off by {result['error']:.1e} on {CASES[result['case']].label}")
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="*", metavar="GLOB", help="the ops to time")
    parser.add_argument("--threads", type=int, action="append", metavar="N", help="default: 1, then all cores")
    add_avx2_option(parser)
    parser.add_argument("--against", nargs="+", choices=["torch", "tensorflow"], default=["torch", "tensorflow"])
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.avx2:
        hold_to_avx2()
    cases = [index for index, case in enumerate(CASES) if fnmatch(case.op, options.only)]
    if options.worker:
        library, threads, folder = options.worker
        if library == "reference":
            write_references(cases, Path(folder))
        else:
            measure(library, int(threads), cases, Path(folder))
        return

    print(machine("numba", *options.against), "\n† marks a shape that nothing was tuned on.")
    right = True
    with tempfile.TemporaryDirectory() as folder:

        def worker(library: str, threads: int) -> list[Any]:
            limits = dict.fromkeys(
                ["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], str(threads)
            )
            return run_isolated(
                __file__, "--only", options.only, "--worker", library, threads, folder, seconds=600, **limits
            )

        cores = len(os.sched_getaffinity(0))
        worker("reference", cores)
        for threads in options.threads or sorted({1, cores}):
            print(f"\n{threads} thread{'s' * (threads > 1)}\n", flush=True)
            results = []
            for library in "graphport", *options.against:
                results += (found := worker(library, threads))
                if {result["case"] for result in found} != set(cases):
                    raise SystemExit(f"{library} did not finish")
            right &= report(cases, results)
    raise SystemExit(not right)


if __name__ == "__main__":
    main()
