"""Weights that start at random, and so must be trained whatever else is."""

from __future__ import annotations

import numpy as np

from graphport.ir import Array, Graph, GraphBuilder, Tensor

FRESH = "fresh"  # in such a weight's metadata


def fresh_weight(builder: GraphBuilder, name: str, numbers: Array) -> Tensor:
    weight = builder.weight(name, numbers)
    weight.value.metadata_props[FRESH] = "true"
    return weight


def is_fresh(graph: Graph, name: str) -> bool:
    return FRESH in graph.model.graph.initializers[name].metadata_props


def random_stream(seed: int, *more: int) -> np.random.RandomState:
    """Unlike a Generator's, it is the same in every NumPy. It takes its seed in words of 32 bits."""
    return np.random.RandomState([*divmod(seed, 1 << 32), *more])
