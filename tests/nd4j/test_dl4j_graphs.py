"""The vertices and normalizers that no recording covers, against PyTorch."""

import struct

import pytest

from tests.nd4j import zips
from tests.nd4j.zips import dense, graph, layer, preprocessor, vertex

torch = pytest.importorskip("torch")
F = torch.nn.functional

SERIES = (2, 3, 6)
IMAGES = (2, 3, 4, 6)


# Graphs

VOLUME = {"numChannels": 2, "inputDepth": 1, "inputHeight": 3, "inputWidth": 1}
VERTICES = [
    (vertex("ElementWiseVertex", op="Add"), lambda a, b: a + b),
    (vertex("ElementWiseVertex", op="Subtract"), lambda a, b: a - b),
    (vertex("ElementWiseVertex", op="Product"), lambda a, b: a * b),
    (vertex("ElementWiseVertex", op="Average"), lambda a, b: (a + b) / 2),
    (vertex("ElementWiseVertex", op="Max"), torch.maximum),
    (vertex("MergeVertex", mergeAxis=2, modified=True), lambda a, b: torch.cat([a, b], 2)),
    (vertex("StackVertex"), lambda a, b: torch.cat([a, b])),
    (vertex("L2Vertex", eps=1e-8), lambda a, b: (a - b).flatten(1).norm(dim=1, keepdim=True)),
]
UNARY_VERTICES = [
    (vertex("SubsetVertex", **{"from": 1, "to": 2}), SERIES, lambda x: x[:, 1:3]),
    (vertex("UnstackVertex", **{"from": 1, "stackSize": 3}), (6, 2), lambda x: x[2:4]),
    (vertex("ScaleVertex", scaleFactor=2.5), SERIES, lambda x: x * 2.5),
    (vertex("FrozenVertex", underlying=vertex("ShiftVertex", shiftFactor=2.5)), SERIES, lambda x: x + 2.5),
    (vertex("ReshapeVertex", newShape=[-1, 9], reshapeOrder="c"), SERIES, lambda x: x.reshape(4, 9)),
    (
        vertex("ReshapeVertex", newShape=[4, 9], reshapeOrder="f"),
        SERIES,
        lambda x: torch.tensor(x.numpy().reshape(4, 9, order="F")),
    ),
    (vertex("L2NormalizeVertex", eps=1e-8, dimension=[]), SERIES, lambda x: F.normalize(x, dim=(1, 2))),
    (vertex("PoolHelperVertex"), IMAGES, lambda x: x[:, :, 1:, 1:]),
    (vertex("rnn.LastTimeStepVertex", maskArrayInputName="x"), SERIES, lambda x: x[:, :, -1]),
    (vertex("rnn.ReverseTimeSeriesVertex"), SERIES, lambda x: x.flip(2)),
    (
        vertex("PreprocessorVertex", preProcessor=preprocessor("FeedForwardToCnn3D", isNCDHW=False, **VOLUME)),
        (2, 6),
        lambda x: x.reshape(2, 1, 3, 1, 2),
    ),
]


@pytest.mark.parametrize(("described", "function"), VERTICES)
def test_vertex_of_two(check, described, function):
    a, b = torch.randn(2, *SERIES)
    network = graph(["a", "b"], ["y"], y=(described, "a", "b"))
    check(network, [], {"a": a, "b": b}, function(a, b), shapes={"a": SERIES, "b": SERIES})


@pytest.mark.parametrize(("described", "shape", "function"), UNARY_VERTICES)
def test_vertex_of_one(check, described, shape, function):
    x = torch.randn(shape)
    check(graph(["x"], ["y"], y=(described, "x")), [], {"x": x}, function(x), shapes={"x": [None] * len(shape)})


def test_a_vector_is_duplicated_along_another_input(check):
    x, series = torch.randn(2, 4), torch.randn(SERIES)
    network = graph(["x", "s"], ["y"], y=(vertex("rnn.DuplicateToTimeSeriesVertex", inputName="s"), "x"))
    check(network, [], {"x": x, "s": series}, x[:, :, None].repeat(1, 1, 6), shapes={"x": x.shape, "s": SERIES})


def test_coefficients_follow_javas_order_where_the_file_gives_none(check):
    """Vertex 16 shares a HashSet's first bucket with 0, so it comes before vertex 1."""
    x, first, second = torch.randn(2, 2), torch.randn(2, 2), torch.randn(2, 2)
    chain = {f"v{i}": (vertex("ScaleVertex", scaleFactor=1.0), f"v{i - 1}") for i in range(2, 16)}
    branch = (dense(2, 2, hasBias=False), "x")
    network = graph(["x"], ["y"], v1=branch, **chain, v16=branch, y=(vertex("MergeVertex"), "v15", "v16"))
    check(network, [first, second], {"x": x}, torch.cat([F.linear(x, second), F.linear(x, first)], 1))


# Normalizers


def test_normalizers(check):
    x, low, high, mean, deviation = (
        torch.randn(2, 3),
        -torch.rand(3),
        torch.rand(3),
        torch.randn(3),
        torch.rand(3) + 0.5,
    )
    extremes = zips.row(low) + zips.row(high)
    moments = zips.row(mean) + zips.row(deviation)
    target = struct.pack(">dd", -1, 3)
    standardized = (x - mean) / deviation
    ranged = (x - low) / (high - low) * 4 - 1
    hybrid = [
        struct.pack(">iii", 1, 0, 2),
        extremes,
        struct.pack(">iii", 1, 0, 1),
        moments,
        struct.pack(">iiiii", 1, 1, 1, 0, 2),
    ]
    stored = [
        (zips.normalizer("STANDARDIZE", b"\0", moments), standardized.tanh()),
        (zips.normalizer("MIN_MAX", b"\1", target, extremes, extremes), (ranged.tanh() + 1) / 4 * (high - low) + low),
        (zips.normalizer("IMAGE_MIN_MAX", target, struct.pack(">d", 255)), (x / 255 * 4 - 1).tanh()),
        (zips.normalizer("MULTI_MIN_MAX", struct.pack(">?ii", False, 1, -1), target, extremes), ranged.tanh()),
        (zips.normalizer("MULTI_HYBRID", *hybrid, target, struct.pack(">i", 0)), ranged.tanh() * deviation + mean),
    ]
    for normalizer, expected in stored:
        check(dense(3, 3, "TanH", hasBias=False), [torch.eye(3)], x, expected, entries={"normalizer.bin": normalizer})


def test_a_normalizer_scales_a_series_by_feature(check):
    x, mean, deviation = torch.randn(2, 3, 3), torch.randn(3), torch.rand(3) + 0.5
    entries = {"normalizer.bin": zips.normalizer("STANDARDIZE", b"\0", zips.row(mean), zips.row(deviation))}
    check(layer("RnnLossLayer", "Identity"), [], x, (x - mean[:, None]) / deviation[:, None], entries=entries)
