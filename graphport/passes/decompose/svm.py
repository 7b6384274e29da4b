"""The support vector machines of the ai.onnx.ml domain, which are LIBSVM's. They are computed in float64."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.ir import Array, Iteration, Tensor, any_of, concat, constant, full, loop, op, where
from graphport.passes.decompose.estimators import as_rows, class_labels, post_transformed
from graphport.passes.decompose.registry import decomposition

_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 100


@decomposition("ai.onnx.ml.SVMRegressor")
def regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int = 0,
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    one_class: int = 0,
) -> Tensor:
    x = as_rows(x).astype(np.float64)
    if n_supports:
        x = _kernel(x, np.reshape(support_vectors, (n_supports, -1)), kernel_type, *kernel_params)
    scores = x @ constant(np.reshape(coefficients, (-1, 1))) + rho[0]
    if one_class:
        scores = where(scores > 0, constant(1.0), -1.0)
    return scores.astype(np.float32)


@decomposition("ai.onnx.ml.SVMClassifier")
def classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    vectors_per_class: Sequence[int] = (),
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a margin, which is a vote for the first if it is positive."""
    count = len(vectors_per_class)
    if not sum(vectors_per_class) or count < 2 or (count == 2 and not prob_a and post_transform != "NONE"):
        raise Unsupported("runtimes differ on an SVMClassifier without support vectors, or that transforms one margin")
    if len(rho) != count * (count - 1) // 2:
        raise InvalidModel(f"it has {count} classes, but {len(rho)} pairs of them")
    pairs = np.array(list(itertools.combinations(range(count), 2)))
    vectors = np.reshape(support_vectors, (sum(vectors_per_class), -1))
    similarities = _kernel(as_rows(x).astype(np.float64), vectors, kernel_type, *kernel_params)
    margins = similarities @ constant(_pair_weights(coefficients, vectors_per_class, pairs)) + rho

    first, second = np.eye(count)[pairs.T]
    votes = (margins > 0).astype(np.float64) @ constant(first - second) + second.sum(0)
    labels = class_labels(classlabels_ints, classlabels_strings)[op.ArgMax(votes, axis=1, keepdims=0)]
    if prob_a:
        scores = _coupled(op.Sigmoid(-(margins * prob_a + prob_b)), first, second)
    elif count == 2:
        scores = concat([-margins, margins], 1)
    else:
        scores = margins
    return labels, post_transformed(scores, post_transform).astype(np.float32)


def _kernel(x: Tensor, vectors: Array, kind: str, gamma: float, offset: float, degree: float) -> Tensor:
    products = x @ constant(vectors.T.copy())
    match kind:
        case "LINEAR":
            return products
        case "POLY":
            return (gamma * products + offset) ** degree
        case "SIGMOID":
            return op.Tanh(gamma * products + offset)
        case "RBF":
            squared_distances = (x * x).sum(1, keepdims=True) - 2 * products + (vectors**2).sum(1)
            return op.Exp(-gamma * squared_distances)
    raise InvalidModel(f"there is no kernel_type {kind!r}")


def _pair_weights(coefficients: Sequence[float], vectors_per_class: Sequence[int], pairs: Array) -> Array:
    """[vectors, pairs], from a table in which each vector has a coefficient against each class but its own."""
    owners = np.repeat(np.arange(len(vectors_per_class)), vectors_per_class)
    table = np.reshape(coefficients, (len(vectors_per_class) - 1, len(owners)))
    columns = [table[second - 1] * (owners == first) + table[first] * (owners == second) for first, second in pairs]
    return np.stack(columns, 1)


def _coupled(pairwise: Tensor, first: Array, second: Array) -> Tensor:
    """Each class's probability from those within pairs, by the second method of Wu, Lin and Weng (2004).

    It minimizes pᵀQp one class at a time. LIBSVM stops early, so each row stops where it would.
    """
    count = first.shape[1]
    identity = constant(np.eye(count))
    wins = op.Clip(pairwise, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    losses = 1 - wins
    residuals = losses[:, :, None] * first - wins[:, :, None] * second
    q = residuals.swapaxes(1, 2) @ residuals

    def gaps(p: Tensor) -> Tensor:
        qp = (q @ p[:, :, None]).squeeze(2)
        return (p * qp).sum(1, keepdims=True) - qp

    def update(number: Tensor, p: Tensor) -> Iteration:
        step = (gaps(p)[:, number] / q[:, number, number])[:, None]
        return None, [((p + step * identity[number]) / (1 + step)).assume(p.shape)], []

    def sweep(_: Tensor, p: Tensor) -> Iteration:
        is_unsettled = abs(gaps(p)).max(1, keepdims=True) >= 0.005 / count
        (better,) = loop(update, [p], trips=count)
        return any_of(is_unsettled), [where(is_unsettled, better, p).assume(p.shape)], []

    (p,) = loop(sweep, [full([pairwise.dim(0), count], 1 / count, np.float64)], trips=_MOST_SWEEPS)
    return p
