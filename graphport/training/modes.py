"""Switches dropout and batch normalization between inference and training."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from graphport.ir import Graph, GraphBuilder, Tensor, constant, ones_like, op, values, vector, zeros, zeros_like
from graphport.ir.own import own
from graphport.ir.rewrite import Results, inputs_of, rewrite
from graphport.maths.modes import BIASED_VARIANCE, SHARED_AXES, dropout_mask
from graphport.maths.normalization import beside_channels, moments
from graphport.maths.windows import sizes

RANDOM_KEY = "graphport/random_key"  # the input from which dropout draws


def switch_off(graph: Graph) -> None:
    """Put a model that was exported in training mode, prepared or not, into inference mode."""
    for node in _standard(graph, "Dropout"):
        if len(node.inputs) > 2 and _is_fixed(node.inputs[2]):  # an input that switches it stays the user's to set
            node.resize_inputs(2)
    for node in _standard(graph, "BatchNormalization"):
        if not any(map(values.is_used, node.outputs[1:])):
            node.attributes.pop("training_mode", None)
            node.resize_outputs(1)


def has_dropout(graph: Graph) -> bool:
    return any(_standard(graph, "Dropout"))


def switch_on_dropout(graph: Graph) -> None:
    """Adds the input `RANDOM_KEY`."""
    key = GraphBuilder(graph).input(RANDOM_KEY, np.int64, [3])
    layers = itertools.count()
    counters = _loop_counters(graph.model.graph, [])

    def rule(node: ir.Node) -> Results | None:
        if node.domain or node.op_type != "Dropout":
            return None
        x, *given = inputs_of(node)
        rate = given[0] if given and given[0] is not None else constant(0.5)
        if rate.known is not None:
            rate = constant(rate.known)
            if not rate.const:
                return None
        whole_key = vector(Tensor(key.value), counters[node.graph])
        kept = dropout_mask(whole_key, _mask_shape(x, node), rate, layer=next(layers))
        y = x * kept.astype(x.dtype) * (1 / (1 - rate)).astype(x.dtype)
        return [y, kept.expand(x.dims())]

    rewrite(graph, rule)


def use_standard_randomness(graph: Graph) -> None:
    """Let the runtime draw dropout's masks, so that the graph can be written as ONNX."""

    def rule(node: ir.Node) -> Results | None:
        if own(node) is not dropout_mask:
            return None
        _, shape, rate = inputs_of(node)
        return op.RandomUniformLike(zeros(shape, np.float32)) >= rate.astype(np.float32)

    rewrite(graph, rule)


def training_batch_norms(graph: Graph, trained: Collection[str]) -> list[ir.Node]:
    """Those that are to use the batch's statistics: a frozen layer keeps its own, as in Keras."""
    main = graph.model.graph
    after_trained = {main.initializers[name] for name in trained}
    found = []
    for node in main:
        if not after_trained.isdisjoint(values.reads(node)):
            after_trained.update(node.outputs)
        if node.domain or node.op_type != "BatchNormalization":
            continue
        x, scale, bias, *running = node.inputs
        has_no_parameters = all(value is not None and values.const(value) is not None for value in (scale, bias))
        is_trained = scale in after_trained or bias in after_trained or (has_no_parameters and x in after_trained)
        if is_trained and all(value and values.is_weight(value) and value.name not in trained for value in running):
            found.append(node)
    return found


def switch_on_batch_norms(builder: GraphBuilder, nodes: list[ir.Node]) -> dict[str, Tensor]:
    """Returns the new value of each running statistic. A layer that is applied twice updates its own twice."""
    latest = dict[str, Tensor]()
    for node in nodes:
        builder.seek(node)
        x, scale, bias, *running = inputs_of(node)
        momentum = node.attributes.get_float("momentum", 0.9)
        for old, measured in zip(running, _batch_statistics(x, BIASED_VARIANCE in node.metadata_props)):
            before = latest.get(old.name, old)
            latest[old.name] = before * momentum + measured.astype(old.dtype) * (1 - momentum)
        # onnxruntime writes into the statistics that this op is given, so it gets stand-ins.
        stand_ins = zeros_like(running[0]), ones_like(running[1])
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        y, _, _ = op.BatchNormalization(x, scale, bias, *stand_ins, epsilon=epsilon, training_mode=1, outputs=3)
        node.outputs[0].replace_all_uses_with(y.assume(x.shape).value)
    builder.seek(None)
    return latest


def _batch_statistics(x: Tensor, is_biased: bool) -> tuple[Tensor, Tensor]:
    axes = beside_channels(x)
    mean, _, variance = moments(x, axes)
    if not is_biased:
        count = vector(math.prod(x.dim(axis) for axis in axes)).astype(variance.dtype)
        variance = variance * (count / op.Max(count - 1, 1))
    return mean.reshape(-1), variance.reshape(-1)


def _mask_shape(x: Tensor, node: ir.Node) -> Tensor:
    if SHARED_AXES not in node.metadata_props:
        return x.dims()
    shared = {int(axis) % x.rank for axis in node.metadata_props[SHARED_AXES].split(",")}
    return vector([1 if axis in shared else size for axis, size in enumerate(sizes(x))])


def _loop_counters(body: ir.Graph, outer: list[Tensor]) -> dict[ir.Graph | None, list[Tensor]]:
    """For each graph, the counters of the loops around it, so that each iteration draws afresh."""
    counters: dict[ir.Graph | None, list[Tensor]] = {body: outer}
    for node in body:
        for inner in values.subgraphs(node):
            own_counter = [Tensor(inner.inputs[0])] if node.op_type == "Loop" else []
            counters |= _loop_counters(inner, outer + own_counter)
    return counters


def _is_fixed(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    return value is None or value.is_initializer() or (node is not None and node.op_type == "Constant")


def _standard(graph: Graph, op_type: str) -> Iterator[ir.Node]:
    return (node for node in graph.nodes() if not node.domain and node.op_type == op_type)
