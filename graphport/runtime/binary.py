"""Strings that are not text: serialized records, and image files.

onnxruntime's Python interface takes only UTF-8. In a graph that decodes bytes, other strings travel as `str` with
surrogate escapes, and NumPy moves them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from graphport.errors import InvalidInput
from graphport.ir import Array, Graph, values
from graphport.ir.names import resolve
from graphport.ir.own import own
from graphport.runtime import direct
from graphport.runtime.feeds import Feeds
from graphport.schemas.examples import record_inputs


def takes_shortcut(node: ir.Node) -> bool:
    """Whether an own op is better run by its shortcut. Any strings that it makes must then stay out of onnxruntime."""
    declared = own(node)
    return declared is not None and declared.shortcut is not None and _stay_outside(node.outputs)


def _stay_outside(results: Iterable[ir.Value]) -> bool:
    for value in _strings(results):
        for user in value.consumers():
            if not _runs_on_arrays(user) and not (direct.takes_strings(user) and _stay_outside(user.outputs)):
                return False
    return True


def byte_movers(graph: Graph) -> set[ir.Node]:
    """The standard nodes that NumPy must run: those through which strings pass to or from an own op."""
    movers: set[ir.Node] = set()
    pending = [node for node in graph.nodes() if _runs_on_arrays(node)]
    while pending:
        node = pending.pop()
        for value in _strings([*node.inputs, *node.outputs]):
            if value.const_value is not None:  # it may be shared with text ops, and NumPy gets its own copy
                continue
            for neighbor in (value.producer(), *value.consumers()):
                if neighbor is not None and neighbor not in movers and direct.takes_strings(neighbor):
                    movers.add(neighbor)
                    pending.append(neighbor)
    return movers


def _decodes_bytes(graph: Graph) -> bool:
    return any(_runs_on_arrays(node) and _strings(node.inputs) for node in graph.nodes())


def _runs_on_arrays(node: ir.Node) -> bool:
    declared = own(node)
    return declared is not None and declared.on_arrays is not None


def _strings(tensors: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in tensors if value is not None and value.dtype == ir.DataType.STRING]


def escaped(strings: Array) -> Array:
    texts = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in strings.flat]
    return np.array(texts, object).reshape(strings.shape)


def unescaped(strings: Array) -> Array:
    items = [item.encode(errors="surrogateescape") if isinstance(item, str) else item for item in strings.flat]
    return np.array(items, object).reshape(strings.shape)


def feeds_for(graph: Graph, *, fills_defaults: bool = False) -> Feeds:
    is_binary = record_inputs(graph) or _decodes_bytes(graph)
    return (_BinaryFeeds if is_binary else Feeds)(graph, fills_defaults=fills_defaults)


class _BinaryFeeds(Feeds):
    """Takes any bytes, and records in place of their features."""

    def __init__(self, graph: Graph, *, fills_defaults: bool) -> None:
        super().__init__(graph, fills_defaults=fills_defaults)
        self._records = record_inputs(graph)
        self._inputs = {str(value.name): graph.port(value) for value in graph.model.graph.inputs}
        self._takes_any_bytes = _decodes_bytes(graph)

    def conform(self, given: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if not isinstance(given, Mapping):
            return super().conform(given)
        feeds: dict[str, ArrayLike] = {}
        for typed, data in given.items():
            name = resolve(typed, self._inputs | self._records, "input")
            arrays = {name: data} if name in self._inputs else self._features(name, data)
            if repeated := sorted(feeds.keys() & arrays.keys()):
                raise InvalidInput(f"The input {repeated[0]!r} is given twice: give either records or their features")
            feeds |= arrays
        for name, data in feeds.items():
            if self._takes_any_bytes and self._inputs[name].dtype == values.STRING:
                feeds[name] = escaped(np.asarray(data, object))
        return super().conform(feeds)

    def _features(self, name: str, data: ArrayLike) -> dict[str, ArrayLike]:
        is_fixed_width = isinstance(data, np.ndarray) and data.dtype.kind == "S"
        records = np.asarray(data) if is_fixed_width else unescaped(np.asarray(data, object))
        if not all(isinstance(record, bytes) for record in records.flat):
            raise InvalidInput(f"The input {name!r} takes serialized tf.Example records, as bytes")
        parsed = self._records[name].parse(records)
        return {key: array for key, array in parsed.items() if key in self._inputs}
