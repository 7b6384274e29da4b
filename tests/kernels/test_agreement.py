"""Each backprop op's kernel, its lowering and finite differences of its forward op give the same gradients."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import graphport as gp
from graphport.runtime import kernels
from tests.kernels.helper import assert_close


def lrn_case(rng):
    attributes = {
        "depth": int(rng.integers(0, 5)),
        "bias": rng.uniform(0.5, 2),
        "alpha": rng.uniform(0, 1),
        "beta": float(rng.choice([0.5, 0.75, rng.uniform(0, 2)])),
        "data_format": str(rng.choice(["NHWC", "NCHW"])),
    }
    return [rng.integers(1, 20, 4) // [6, 1, 4, 1] + [1, 0, 1, 0]], attributes


def convolution_case(rng):
    plain = rng.random() < 0.4  # what Winograd's method takes
    kernel, strides, dilations = ([3] * 3, [1] * 3, [1] * 3) if plain else rng.integers(1, [[4], [4], [3]], (3, 3))
    size = (np.array(kernel) - 1) * dilations + rng.integers(1, 8, 3)
    inputs, outputs = rng.integers(1, 20, 2) + 12 * plain
    attributes = {
        "strides": tuple(map(int, strides)),
        "dilations": tuple(map(int, dilations)),
        "padding": ["SAME", "VALID", *(tuple(rng.integers(0, 3, n).tolist()) for n in (3, 6))][rng.integers(4)],
        "data_format": str(rng.choice(["NDHWC", "NCDHW"])),
    }
    x = (2, *size, inputs) if attributes["data_format"] == "NDHWC" else (2, inputs, *size)
    return [x, (*kernel, inputs, outputs), *[[], [(outputs,)], [(1, outputs)]][rng.integers(3)]], attributes


def difference_case(rng):
    shape = rng.integers(1, 20, rng.integers(0, 4))
    return [np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.choice([0, 0, 1]) :] for _ in "xy"], {}


def cube_case(rng):
    return [rng.integers(1, 20, rng.integers(0, 4))], {}


CASES = {
    "lrn_bp": ("lrn", lrn_case),
    "conv3dnew_bp": ("conv3dnew", convolution_case),
    "squaredsubtract_bp": ("squaredsubtract", difference_case),
    "cube_bp": ("cube", cube_case),
    "cubederivative": ("cube", cube_case),
}


def run(name, arrays, attributes, *, native):
    """The op's results through a Session, with its kernel or its lowering whatever the size."""
    builder, calls = gp.GraphBuilder(), []
    inputs = [builder.input(f"in{i}", array.dtype, array.shape) for i, array in enumerate(arrays)]
    results = getattr(gp.ops, name)(*inputs, **attributes)
    graph = builder.build({f"out{i}": y for i, y in enumerate(results if isinstance(results, tuple) else [results])})
    forced = replace(kernels.KERNELS[name], worthwhile=lambda *_, **__: calls.append(name) or True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(kernels.KERNELS, name, forced)
        outputs = gp.Session(graph if native else gp.lower(graph)).run({f"in{i}": x for i, x in enumerate(arrays)})
    assert bool(calls) == native
    return list(outputs.values())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", CASES)
def test_kernel_lowering_and_finite_differences(name, seed):
    rng, (forward_name, draw) = np.random.default_rng(seed), CASES[name]
    shapes, attributes = draw(rng)
    inputs = [rng.standard_normal(tuple(shape)) for shape in shapes]

    def forward(*arrays):
        return getattr(gp.ops, forward_name)(*arrays, **attributes)

    shape = forward(*inputs).shape
    g = np.ones(shape) if name == "cubederivative" else rng.standard_normal(shape)
    operands = inputs if name == "cubederivative" else [*inputs, g]
    gradients = run(name, operands, attributes, native=True)
    assert [gradient.shape for gradient in gradients] == [x.shape for x in inputs]

    for dtype, native in ("float64", False), ("float32", False), ("float32", True):
        for actual, expected in zip(
            run(name, [x.astype(dtype) for x in operands], attributes, native=native), gradients
        ):
            assert_close(actual, expected, np.dtype(dtype))

    for index, gradient in enumerate(gradients):
        step = 1e-5 * rng.standard_normal(gradient.shape)
        ahead, behind = (forward(*inputs[:index], inputs[index] + s, *inputs[index + 1 :]) for s in (step, -step))
        assert (gradient * step).sum() == pytest.approx(((ahead - behind) * g).sum() / 2, rel=1e-6, abs=1e-12)


def test_only_large_jobs_load_numba():
    script = """
import sys, numpy, graphport
for size in 8, 1024:
    graphport.ops.cubederivative(numpy.ones((size, size), "float32"))
    print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]
