"""Fractional pooling. With a seed, its regions are TensorFlow's very own."""

from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, constant, op, stack, vector
from graphport.maths import fractional, philox
from graphport.maths.axes import ranked, single
from graphport.maths.checks import checked
from graphport.maths.fractional import Regions
from graphport.maths.random import Stateful, Stateless


@tf_rule("FractionalMaxPool", "FractionalAvgPool")
def pool(
    x: Tensor,
    *,
    pooling_ratio: Sequence[float],
    pseudo_random: bool,
    overlapping: bool,
    deterministic: bool,
    seed: int,
    seed2: int,
    op_name: str,
) -> list[Tensor]:
    batch_ratio, *ratios, channel_ratio = pooling_ratio
    if len(ratios) != 2 or batch_ratio != 1 or channel_ratio != 1 or min(ratios) < 1:
        raise InvalidModel(f"its pooling_ratio must be [1, at least 1, at least 1, 1], not {list(pooling_ratio)}")
    x = ranked(x, 4)
    key, stream = np.array([seed, seed2]).astype(np.uint64)
    source = Stateless(constant(key), constant([0, stream], np.uint64))
    if not (deterministic or seed or seed2):
        source = Stateless(Stateful().bits([], np.dtype(np.uint64)), source.counter)

    edges = []
    counts = []
    for axis, ratio in enumerate(ratios, 1):
        size = x.dim(axis)
        count = op.Floor(single(size) / ratio).astype(np.int64)
        count = checked(count, count > 0, "the image must be at least as large as the pooling ratio")
        if pseudo_random:
            edges.append(fractional.pseudo_random_edges(size, count, source.uniform([])))
            blocks = constant(1)
        else:
            edges.append(fractional.random_edges(size, count, source.bits([count], np.dtype(np.uint32))))
            blocks = (count + 3) / 4
        source = Stateless(source.key, stack(philox.advanced(source.counter, blocks)))
        counts.append(count)
    reduce = fractional.max_pool if op_name == "FractionalMaxPool" else fractional.average_pool
    y = reduce(x, *_regions(x.dims(), edges, overlapping))
    return [y.assume(vector(x.dim(0), counts, x.dim(3)).items), *edges]


@tf_rule("FractionalMaxPoolGrad")
def max_pool_grad(x: Tensor, y: Tensor, g: Tensor, *edges: Tensor, overlapping: bool) -> Tensor:
    return fractional.max_pool_gradient(ranked(x, 4), ranked(g, 4), *_regions(x.dims(), edges, overlapping))


@tf_rule("FractionalAvgPoolGrad")
def average_pool_grad(shape: Tensor, g: Tensor, *edges: Tensor, overlapping: bool) -> Tensor:
    return fractional.average_pool_gradient(ranked(g, 4), shape[1], shape[2], *_regions(shape, edges, overlapping))


def _regions(shape: Tensor, edges: Sequence[Tensor], overlapping: bool) -> tuple[Regions, Regions]:
    rows = Regions.between(ranked(edges[0], 1), shape[1], overlapping)
    columns = Regions.between(ranked(edges[1], 1), shape[2], overlapping)
    return rows, columns
