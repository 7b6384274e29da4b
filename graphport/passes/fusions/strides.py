"""Shrinks an image as early as 1×1 convolutions allow, as between the stages of a ResNet or a DenseNet."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Graph, Tensor, op, values
from graphport.ir.rewrite import attributes_of, inputs_of, repeat, rewrite
from graphport.ir.shapes import ELEMENTWISE
from graphport.passes.patterns import Rules, is_private, op_of, producer

Steps = tuple[int, ...]  # every n-th cell along each spatial axis

rules = Rules()


@rules.on("AveragePool")
def _pool_first(y: Tensor, x: Tensor, **given: Any) -> Tensor | None:
    """Both are linear, one across cells and the other across channels."""
    if op_of(x) != "Conv" or not is_private(x) or x.dtype != np.float32 or given.get("count_include_pad"):
        return None
    node = producer(x)
    if not _is_pointwise(node) or max(_strides(node, {})) > 1 or max(given.get("strides", [1])) == 1:
        return None
    source, *parameters = inputs_of(node)
    return repeat(node, [op.AveragePool(source, **given), *parameters])[0]


def stride_early(graph: Graph) -> None:
    """Move the strides of 1×1 convolutions up, through elementwise ops, into the convolutions before them."""
    steps = {value: each for body in values.graphs_in(graph.model.graph) for value, each in _sampled(body).items()}
    small: dict[ir.Value | None, Tensor] = {}  # the cells of each tensor that are read

    def rule(node: ir.Node) -> Tensor | None:
        y = node.outputs[0]
        inputs = inputs_of(node)
        if _is_convolution(node) and (y in steps or node.inputs[0] in small):
            x = small.get(node.inputs[0])
            strides = _strides(node, steps) if x is None else None
            result = op.Conv(inputs[0] if x is None else x, *inputs[1:], **attributes_of(node) | {"strides": strides})
        elif y in steps and any(value in small for value in node.inputs):
            (result,) = repeat(node, [x if x is None else sample(x, steps[y]) for x in inputs])
        else:
            return None
        if y not in steps:
            return result
        small[y] = result
        return None

    def sample(x: Tensor, each: Steps) -> Tensor:
        if x.value in small or _is_uniform(x.value, len(each)):
            return small.get(x.value, x)
        return op.AveragePool(x, kernel_shape=[1] * len(each), strides=each)  # unlike Slice, in onnxruntime's layout

    if steps:
        rewrite(graph, rule)


def _sampled(graph: ir.Graph) -> dict[ir.Value, Steps]:
    """The tensors of which all readers need only the same few cells."""
    found: dict[ir.Value, Steps] = {}
    needs: dict[ir.Value | None, list[Steps]] = defaultdict(list)
    for node in reversed(graph):
        y = node.outputs[0]
        wishes = needs.pop(y, [])
        is_convolution = _is_convolution(node)
        is_agreed = len(set(wishes)) == 1 and len(wishes) == len(y.uses()) and not y.is_graph_output()
        if is_agreed and (is_convolution or _is_cell_by_cell(node)):
            found[y] = wishes[0]
            for value in () if is_convolution else node.inputs:
                if value is not None and not _is_uniform(value, len(wishes[0])):
                    needs[value].append(wishes[0])
        if is_convolution and _is_pointwise(node) and max(strides := _strides(node, found)) > 1:
            needs[node.inputs[0]].append(strides)
    return found


def _is_convolution(node: ir.Node) -> bool:
    is_explicit = node.op_type == "Conv" and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    return is_explicit and not node.domain and all(value is None or value.shape is not None for value in node.inputs)


def _is_pointwise(node: ir.Node) -> bool:
    return set(inputs_of(node)[1].shape[2:]) == {1} and not any(node.attributes.get_ints("pads", ()))


def _strides(node: ir.Node, steps: dict[ir.Value, Steps]) -> Steps:
    """With which a convolution gives only the cells that are read."""
    ones = (1,) * (inputs_of(node)[1].rank - 2)
    return tuple(np.multiply(node.attributes.get_ints("strides", ones), steps.get(node.outputs[0], ones)).tolist())


def _is_cell_by_cell(node: ir.Node) -> bool:
    shape = values.shape_of(node.outputs[0])
    operands = [value for value in node.inputs if value is not None]
    if node.domain or node.op_type not in ELEMENTWISE or shape is None or len(shape) < 3:
        return False
    whole = [value for value in operands if not _is_uniform(value, len(shape) - 2)]
    return all(values.shape_of(value) == shape and value.dtype == ir.DataType.FLOAT for value in whole)


def _is_uniform(value: ir.Value, axes: int) -> bool:
    """Whether it is broadcast along all the spatial axes."""
    shape = values.shape_of(value)
    return shape is not None and set(shape[-axes:]) <= {1}
