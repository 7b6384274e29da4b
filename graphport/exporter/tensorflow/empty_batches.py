"""With oneDNN, TensorFlow's convolutions give an empty batch the shape of their input. That must not pass unseen."""

from __future__ import annotations

import onnx_ir as ir

from graphport.exporter.tensorflow.nodes import static_shape
from graphport.exporter.tensorflow.ops import tf
from graphport.ir import Graph, GraphBuilder, Tensor, values
from graphport.ir.rules import op_set

_CONVOLUTIONS = op_set("Conv2D Conv3D DepthwiseConv2dNative")


def ensure_output_shapes(graph: Graph) -> None:
    """For a translated graph: if a convolution's batch may be empty, an output of the wrong shape raises an error."""
    if not any(map(_may_get_empty_batch, graph.nodes())):
        return
    builder = GraphBuilder(graph)
    outputs = {}
    with builder:
        for value in graph.model.graph.outputs:
            outputs[str(value.name)] = value if value.is_graph_input() else _ensured(value)
        builder.set_outputs(outputs)


def _may_get_empty_batch(node: ir.Node) -> bool:
    if node.op_type not in _CONVOLUTIONS or node.inputs[0] is None:
        return False
    shape = values.shape_of(node.inputs[0])
    return not shape or not isinstance(shape[0], int) or shape[0] == 0


def _ensured(value: ir.Value) -> ir.Value:
    result: Tensor = tf.EnsureShape(Tensor(value), shape=static_shape(value))
    result.value.shape = value.shape
    return result.value
