"""A single TensorFlow node inside a file of another format, such as a Flex operator of TFLite."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.driver import expect
from graphport.importer.tensorflow.driver import Findings, Importer
from graphport.importer.tensorflow.program import IDENTITIES, Attributes
from graphport.importer.tensorflow.registry import rule_names
from graphport.importer.tensorflow.source import Source
from graphport.importer.tensorflow.values import resolved
from graphport.ir import GraphBuilder, Tensor
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.opdefs import find_op


class EmbeddedNode:
    def __init__(self, serialized: bytes) -> None:
        try:
            self._proto = messages.NodeDef.FromString(serialized)
        except DecodeError as error:
            raise InvalidModel(f"its TensorFlow node is damaged: {error}") from None

    @property
    def is_supported(self) -> bool:
        return self._proto.op in rule_names() | IDENTITIES

    def attribute(self, name: str) -> object:
        opdef = find_op(self._proto.op)
        if opdef is None or name not in opdef.attrs:
            raise InvalidModel(f"it holds a node of the op {self._proto.op!r}, which has no attribute {name!r}")
        return Attributes(self._proto, opdef)[name]

    def apply(self, builder: GraphBuilder, inputs: Sequence[Tensor], count: int) -> list[Tensor]:
        """Add what computes the node's first `count` outputs, by importing a graph that holds it alone."""
        names = [f"input{number}" for number in range(len(inputs))]
        graph = messages.GraphDef(node=[{"name": name, "op": "Placeholder"} for name in names])
        graph.node.add(name=self._proto.op, op=self._proto.op, input=names, attr=self._proto.attr)
        source = Source(graph, b"", Path())
        function = source.library.main([(name, 0) for name in names], [(self._proto.op, k) for k in range(count)])
        importer = Importer(source, builder, Findings())
        results = importer.run(function, dict(enumerate(inputs)), function.results)
        for error in importer.errors.values():  # the caller knows better what to call the node
            kind = InvalidModel if isinstance(error, InvalidModel) else Unsupported
            raise kind(error.problems[0].message)
        return [importer.after_checks(expect(resolved(result), Tensor)) for result in results]
