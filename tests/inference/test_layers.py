"""The forward kernels against onnxruntime, with none of the checks that a session puts around them."""

import math

import numpy as np
import pytest

import graphport as gp
from graphport.ir import op
from graphport.runtime.inference.compiling import plan_for
from graphport.runtime.inference.race import Untrusted
from graphport.runtime.kernels.forward import convolutions, pairing, pieces, windows
from tests.inference.nets import Net


@pytest.fixture(params=["whole", "in pieces"])
def threads(request, monkeypatch):
    """One thread, or three with so small a cache that every layer is cut up. The second pairs terms on any CPU."""
    is_cut = request.param == "in pieces"
    monkeypatch.setattr(pairing, "HAS_SPARE_ADDERS", is_cut)
    if is_cut:
        monkeypatch.setattr(pieces, "CACHE", 1 << 15)
        monkeypatch.setattr(pieces, "_WORTH_SHARING", 0)
        monkeypatch.setattr(windows, "_LINES_PER_OVERLAP", 0)
    return 3 if is_cut else 1


def on_kernels(graph, feeds, threads=1):
    plan = plan_for(graph, threads)
    return plan.run([feeds[name] for name in plan.inputs])


def check(graph, feeds, threads):
    expected = gp.Session(graph, 1, engine="onnxruntime").run(feeds)
    for ours, theirs in zip(on_kernels(graph, feeds, threads), expected.values(), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=3e-5 * np.abs(theirs).max())


def seeds(quick, thorough):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(thorough)]


@pytest.mark.parametrize("seed", seeds(40, 400))
def test_random_image_models(seed, threads):
    net = Net(seed)
    check(net.image_model(), net.feeds, threads)


@pytest.mark.parametrize("seed", seeds(15, 150))
def test_random_sequence_models(seed, threads):
    net = Net(seed)
    check(net.sequence_model(), net.feeds, threads)


def dense(net, x, weights):
    return net.graph(x @ net.builder.weight("w", weights.astype(np.float32)))


def test_paired_terms_keep_their_digits_at_any_scale(monkeypatch):
    """Rows, features and outputs each span twelve orders of magnitude, and every result is right in its own digits."""
    monkeypatch.setattr(pairing, "HAS_SPARE_ADDERS", True)
    net = Net(0)
    x = net.input(50, 400)
    rows, features, outputs = (10 ** net.rng.uniform(-6, 6, size) for size in [(50, 1), 400, 300])
    rows[7] = outputs[9] = 0
    inputs = np.float32(abs(net.feeds["x0"]) * rows * features)
    weights = np.float32(net.rng.standard_normal((400, 300)) * outputs / features[:, None])
    assert pairing.pays(*weights.shape)
    (result,) = on_kernels(dense(net, x, weights), {"x0": inputs})
    error = abs(result - np.float64(inputs) @ weights)
    assert (error <= 1e-5 * math.sqrt(400) * rows * outputs).all()


@pytest.mark.parametrize("kernel", [[3, 3], [5, 5], [1, 7], [3], [3, 3, 3], [1, 3, 3]])
def test_winograd(kernel, threads, monkeypatch):
    monkeypatch.setattr(convolutions, "_cost", lambda tile, *_: -math.prod(tile))
    net = Net(0)
    x = net.input(2, 20, *[9, 14, 11][: len(kernel)])
    wide = op.Relu(net.conv(x, 530 if kernel == [3, 3] else 40, kernel))
    check(net.graph(x + net.conv(wide, 20, kernel)), net.feeds, threads)


@pytest.mark.parametrize("layer", ["winograd", "direct", "depthwise", "pool"])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_clip_does_not_hide_what_is_not_finite(layer, bad):
    net = Net(0)
    x = net.input(1, 32, 24, 24)
    spread = {
        "winograd": lambda: net.conv(x, 32, 3),
        "direct": lambda: net.conv(x, 32, 3, strides=[2, 2]),
        "depthwise": lambda: net.conv(x, 32, 3, group=32),
        "pool": lambda: op.MaxPool(x, kernel_shape=[3, 3]),
    }[layer]()
    graph = net.graph(net.conv(op.Clip(spread, 0.0, 6.0), 8, 1) > 0, net.conv(x[:, :, :2, :2], 8, 1))
    net.feeds["x0"][0, 5, 11, 11] = bad
    with pytest.raises(Untrusted):
        on_kernels(graph, net.feeds)
