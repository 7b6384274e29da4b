"""TensorFlow 2.0 to 2.3 saved a function between layers as the graph nodes that it made."""

from __future__ import annotations

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.driver import as_tensors
from graphport.importer.keras.promotion import as_tensor
from graphport.importer.keras.registry import rule
from graphport.importer.keras.values import Config, Nest, flatten
from graphport.ir import GraphBuilder, Tensor


@rule("TensorFlowOpLayer")
def graph_node(
    inputs: Nest, *, node_def: Config, constants: Config | None = None, builder: GraphBuilder, output_count: int
) -> list[Tensor]:
    """`constants` has the other operands by their positions."""
    # Few models need that whole reader.
    from google.protobuf import json_format

    from graphport.importer.tensorflow.embedded import EmbeddedNode
    from graphport.schemas.tensorflow import messages

    try:
        proto = json_format.ParseDict(node_def, messages.NodeDef(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise InvalidModel(f"its node_def is malformed: {error}") from None
    node = EmbeddedNode(proto.SerializeToString())
    if not node.is_supported:
        raise Unsupported(f"graphport does not implement TensorFlow's op {proto.op}")
    operands = as_tensors(flatten(inputs))
    for position, value in sorted((int(key), value) for key, value in (constants or {}).items()):
        operands.insert(position, as_tensor(value))
    return node.apply(builder, operands, output_count)
