"""Fails a run in which an image is too small for one of its model's pools.

Where a feature map is a little shorter than the kernel, onnxruntime makes up a partial window. To ask that map for its
size would take it out of onnxruntime's blocked layout, so the least size is carried back to where the layers start.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from graphport.ir import Graph, values
from graphport.ir.rewrite import Results, attributes_of, inputs_of, repeat, rewrite
from graphport.maths.checks import checked

_POOLS = ("AveragePool", "MaxPool")

Least = dict[int, int]  # sizes by axis


def reject_short_maps(graph: Graph) -> None:
    demands: dict[tuple[ir.Node, int], Least] = defaultdict(dict)  # by node and input
    for node in graph.nodes():
        for axis in _axes_at_risk(node):
            first, position, least = _carried_back(node, axis)
            demands[first, position][axis] = max(least, demands[first, position].get(axis, 0))

    def rule(node: ir.Node) -> Results | None:
        inputs = inputs_of(node)
        positions = [position for position in range(len(inputs)) if (node, position) in demands]
        for position in positions:
            x = inputs[position]
            least = demands[node, position]
            is_large_enough = x.dims()[list(least)] >= list(least.values())
            sizes = " by ".join(map(str, least.values()))
            inputs[position] = checked(x, is_large_enough, f"its pools need an image of at least {sizes}")
        return repeat(node, inputs) if positions else None

    if demands:
        rewrite(graph, rule)


def _axes_at_risk(node: ir.Node) -> list[int]:
    if node.op_type not in _POOLS or not _has_plain_window(node):
        return []
    shape = _shape(node.inputs[0])
    open_axes = [axis for axis in range(2, len(shape)) if isinstance(shape[axis], str)]
    # `maths.pooling.pool` has cut the partial window off wherever that costs nothing.
    is_cut = any(user.op_type == "Slice" for user in node.outputs[0].consumers())
    strides = node.attributes.get_ints("strides", [1] * len(shape))
    return [axis for axis in open_axes if not is_cut and strides[axis - 2] > 1 and _least_input(node, axis, 1) > 1]


def _carried_back(node: ir.Node, axis: int) -> tuple[ir.Node, int, int]:
    """The earliest node whose input decides whether the pool has a whole window, that input, and its least size."""
    position = 0
    least = _least_input(node, axis, 1)
    while True:
        value = node.inputs[position]
        source = None if value is None else value.producer()
        if source is None or source.graph is not node.graph:
            return node, position, least
        if _has_plain_window(source):
            node = source
            position = 0
            least = _least_input(source, axis, least)
            continue
        size = _shape(value)[axis]
        alike = [k for k, x in enumerate(source.inputs) if _shape(x)[axis : axis + 1] == (size,)]
        if not alike or source.op_type == "Transpose":
            return node, position, least
        node = source
        position = alike[0]


def _has_plain_window(node: ir.Node) -> bool:
    rounds_up = node.attributes.get_int("ceil_mode", 0)
    if node.domain or node.op_type not in ("Conv", *_POOLS) or rounds_up:
        return False
    return bool(_shape(node.inputs[0]) and _kernel(node))


def _least_input(node: ir.Node, axis: int, output_size: int) -> int:
    attributes = attributes_of(node)
    kernel = _kernel(node)
    ones = [1] * len(kernel)
    spatial = axis - 2
    last_start = (output_size - 1) * attributes.get("strides", ones)[spatial]
    if attributes.get("auto_pad", "").startswith("SAME"):
        return int(last_start + 1)
    extent = (kernel[spatial] - 1) * attributes.get("dilations", ones)[spatial] + 1
    padding = sum(attributes.get("pads", ())[spatial :: len(kernel)])
    return int(last_start + extent - padding)


def _kernel(node: ir.Node) -> list[int]:
    if node.op_type != "Conv":
        return list(node.attributes.get_ints("kernel_shape", []))
    sizes = _shape(node.inputs[1])[2:]
    fixed = [size for size in sizes if isinstance(size, int)]
    return fixed if len(fixed) == len(sizes) else []


def _shape(value: ir.Value | None) -> tuple[int | str, ...]:
    if value is None:
        return ()
    return values.shape_of(value) or ()
