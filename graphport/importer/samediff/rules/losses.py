"""Losses take predictions, weights and labels. Their first int says how the weighted losses are reduced."""

from __future__ import annotations

from graphport.importer.samediff.driver import RULES, Floats, Ints
from graphport.ir import Tensor, op, where
from graphport.maths import activations
from graphport.maths.arithmetic import divide_no_nan


def _weighted(losses: Tensor, weights: Tensor, ints: Ints) -> Tensor:
    [mode] = ints
    weights = weights.astype(losses.dtype)
    weighted = losses * weights
    if mode == 0:
        return weighted
    if mode == 1:
        return weighted.sum()
    shares = {2: weights, 3: (~weights.eq(0)).astype(losses.dtype)}[mode]
    return divide_no_nan(weighted.sum(), shares.expand(weighted.dims()).sum())


@RULES.on("log_loss")
def log_loss(p: Tensor, weights: Tensor, labels: Tensor, *, ints: Ints, floats: Floats) -> Tensor:
    [epsilon] = floats
    labels = labels.astype(p.dtype)
    return _weighted(-labels * op.Log(p + epsilon) - (1 - labels) * op.Log(1 + epsilon - p), weights, ints)


@RULES.on("mean_sqerr_loss")
def squared_error(y: Tensor, weights: Tensor, labels: Tensor, *, ints: Ints) -> Tensor:
    error = y - labels.astype(y.dtype)
    return _weighted(error * error, weights, ints)


@RULES.on("absolute_difference_loss")
def absolute_error(y: Tensor, weights: Tensor, labels: Tensor, *, ints: Ints) -> Tensor:
    return _weighted(abs(y - labels.astype(y.dtype)), weights, ints)


@RULES.on("huber_loss")
def huber(y: Tensor, weights: Tensor, labels: Tensor, *, ints: Ints, floats: Floats) -> Tensor:
    [delta] = floats
    error = abs(y - labels.astype(y.dtype))
    return _weighted(where(error <= delta, 0.5 * error * error, delta * (error - 0.5 * delta)), weights, ints)


@RULES.on("hinge_loss")
def hinge(logits: Tensor, weights: Tensor, labels: Tensor, *, ints: Ints) -> Tensor:
    return _weighted(op.Relu(1 - (2 * labels.astype(logits.dtype) - 1) * logits), weights, ints)


@RULES.on("sigm_cross_entropy_loss")
def sigmoid_cross_entropy(logits: Tensor, weights: Tensor, labels: Tensor, *, ints: Ints, floats: Floats) -> Tensor:
    [smoothing] = floats
    labels = labels.astype(logits.dtype) * (1 - smoothing) + smoothing / 2
    return _weighted(op.Softplus(logits) - logits * labels, weights, ints)


@RULES.on("softmax_cross_entropy_loss")
def softmax_cross_entropy(logits: Tensor, weights: Tensor, labels: Tensor, *, ints: Ints, floats: Floats) -> Tensor:
    [smoothing] = floats
    labels = labels.astype(logits.dtype)
    if smoothing:
        labels = labels * (1 - smoothing) + smoothing / labels.dim(1).astype(logits.dtype)
    losses, _ = activations.cross_entropy(logits, labels)
    if losses.rank == 1 and weights.rank > 1:  # a column or a row holds one weight for each example
        weights = weights.reshape(-1)
    return _weighted(losses, weights, ints)


@RULES.on("sparse_softmax_cross_entropy_loss_with_logits")
def sparse_softmax_cross_entropy(classes: Tensor, logits: Tensor) -> Tensor:
    losses, _ = activations.sparse_cross_entropy(logits.reshape(-1, logits.dim(-1)), classes.reshape(-1))
    return losses.reshape(classes.dims())


@RULES.on("l2_loss")
def l2_loss(x: Tensor) -> Tensor:
    return (x * x).sum() / 2
