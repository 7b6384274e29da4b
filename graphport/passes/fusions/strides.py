"""Shrinks an image as early as 1×1 convolutions allow, as between the stages of a ResNet or a DenseNet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphport.ir import Graph, Tensor, op, values
from graphport.ir.rewrite import attributes_of, inputs_of, repeat, rewrite
from graphport.ir.shapes import ELEMENTWISE
from graphport.passes.patterns import Patterns, is_private, op_of, producer

Steps = tuple[int, ...]  # every n-th position along each spatial axis

rules = Patterns()


@rules.on("AveragePool")
def _pool_first(y: Tensor, x: Tensor, *, strides: Sequence[int] = (1,), count_include_pad: int = 0) -> Tensor | None:
    """Both are linear, one across positions and the other across channels."""
    if op_of(x) != "Conv" or not is_private(x) or x.dtype != np.float32 or count_include_pad:
        return None
    conv = producer(x)
    if not _is_pointwise(conv) or max(_strides(conv, {})) > 1 or max(strides) == 1:
        return None
    source, *parameters = inputs_of(conv)
    (pooled,) = repeat(producer(y), [source])
    return repeat(conv, [pooled, *parameters])[0]


def stride_early(graph: Graph) -> None:
    """Move the strides of 1×1 convolutions up, through elementwise ops, into the convolutions before them."""
    steps: dict[ir.Value, Steps] = {}
    for body in values.graphs_in(graph.model.graph):
        steps |= _sampled(body)
    if steps:
        rewrite(graph, _Shrinker(steps))


class _Shrinker:
    """A rule. Tensors that are only sampled get a small twin, and the old nodes go once nothing reads them."""

    def __init__(self, steps: dict[ir.Value, Steps]) -> None:
        self._steps = steps
        self._small: dict[ir.Value | None, Tensor] = {}

    def __call__(self, node: ir.Node) -> Tensor | None:
        y = node.outputs[0]
        is_sampled = y in self._steps
        if _is_convolution(node) and (is_sampled or node.inputs[0] in self._small):
            result = self._convolution(node)
        elif is_sampled and any(value in self._small for value in node.inputs):
            (result,) = repeat(node, [self._sample(x, self._steps[y]) for x in inputs_of(node)])
        else:
            return None
        if not is_sampled:
            return result
        self._small[y] = result
        return None

    def _convolution(self, node: ir.Node) -> Tensor:
        x, *parameters = inputs_of(node)
        attributes = attributes_of(node)
        if x.value in self._small:
            return op.Conv(self._small[x.value], *parameters, **attributes | {"strides": None})
        return op.Conv(x, *parameters, **attributes | {"strides": _strides(node, self._steps)})

    def _sample(self, x: Tensor | None, steps: Steps) -> Tensor | None:
        if x is not None and x.value in self._small:
            return self._small[x.value]
        if x is None or _is_uniform(x.value, len(steps)):
            return x
        return op.AveragePool(x, kernel_shape=[1] * len(steps), strides=steps)  # unlike Slice, in onnxruntime's layout


def _sampled(graph: ir.Graph) -> dict[ir.Value, Steps]:
    """The tensors of which all readers need only the same few positions."""
    found: dict[ir.Value, Steps] = {}
    needs: dict[ir.Value | None, list[Steps]] = defaultdict(list)
    for node in reversed(graph):
        y = node.outputs[0]
        wishes = needs.pop(y, [])
        all_agree = len(set(wishes)) == 1 and len(wishes) == len(y.uses()) and not y.is_graph_output()
        if _is_convolution(node):
            if all_agree:
                found[y] = wishes[0]
            if _is_pointwise(node) and max(_strides(node, found)) > 1:
                needs[node.inputs[0]].append(_strides(node, found))
        elif all_agree and _is_elementwise(node):
            found[y] = wishes[0]
            for value in _varying_inputs(node, len(wishes[0])):
                needs[value].append(wishes[0])
    return found


def _is_convolution(node: ir.Node) -> bool:
    """One with explicit padding, on tensors of known rank."""
    if node.domain or node.op_type != "Conv" or node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return False
    return all(value is None or value.shape is not None for value in node.inputs)


def _is_pointwise(conv: ir.Node) -> bool:
    kernel = inputs_of(conv)[1].shape[2:]
    return set(kernel) == {1} and not any(conv.attributes.get_ints("pads", ()))


def _strides(conv: ir.Node, steps: dict[ir.Value, Steps]) -> Steps:
    """With which a convolution gives only the positions that are read."""
    ones = (1,) * (inputs_of(conv)[1].rank - 2)
    own = conv.attributes.get_ints("strides", ones)
    return tuple(stride * step for stride, step in zip(own, steps.get(conv.outputs[0], ones)))


def _is_elementwise(node: ir.Node) -> bool:
    shape = values.shape_of(node.outputs[0])
    if node.domain or node.op_type not in ELEMENTWISE or shape is None or len(shape) < 3:
        return False
    images = _varying_inputs(node, len(shape) - 2)
    return all(values.shape_of(value) == shape and value.dtype == ir.DataType.FLOAT for value in images)


def _varying_inputs(node: ir.Node, axes: int) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and not _is_uniform(value, axes)]


def _is_uniform(value: ir.Value, axes: int) -> bool:
    """Whether it is broadcast along all the spatial axes."""
    shape = values.shape_of(value)
    return shape is not None and set(shape[-axes:]) <= {1}
