"""Lays a graph of builtin operators, constants, If and Loop out as a TFLite file."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphport import atomic, progress
from graphport.errors import Unsupported
from graphport.exporter.inputs import signatures
from graphport.exporter.request import Translation
from graphport.exporter.tflite import ops
from graphport.exporter.tflite.halves import losslessly_halved
from graphport.exporter.tflite.int8 import Levels, levels_of
from graphport.exporter.tflite.versions import version_of
from graphport.ir import Array, Graph, values
from graphport.schemas import flatbuffer
from graphport.schemas.tflite import tables
from graphport.schemas.tflite.dtypes import TYPE_NAMES

LARGEST_FLATBUFFER = 2**31 - 2**26  # bytes of weights; any more lie behind it

_ALIGNMENT = 16
_ROOM_FOR_TABLES = 256  # bytes for each tensor and its operator, as a guess that saves the buffer from growing


def unfit_ports(graph: Graph) -> Iterator[Unsupported]:
    for value in (*graph.model.graph.inputs, *graph.model.graph.outputs):
        if value.type is None:
            continue
        if not isinstance(value.type, ir.TensorType) or ops.carrier(value.type.dtype) != value.type.dtype.numpy():
            yield Unsupported(f"A TFLite file cannot take or give {value.name!r}, which is {values.describe(value)}")


def build(graph: Graph) -> Translation:
    main = graph.model.graph
    model = _Model(main)
    listed = []
    for key, inputs in signatures(graph).items():
        subgraph = model.add_subgraph(key, main, inputs)
        listed.append(
            tables.Signature(
                inputs=_keyed(inputs, subgraph.inputs),
                outputs=_keyed(main.outputs, subgraph.outputs),
                signature_key=key,
                subgraph_index=subgraph.index,
            )
        )
    return Translation(functools.partial(model.write, listed))


def _keyed(ports: Sequence[ir.Value], tensors: Sequence[int]) -> list[tables.TensorMap]:
    return [tables.TensorMap(name=str(value.name), tensor_index=index) for value, index in zip(ports, tensors)]


class _Model:
    """What the subgraphs share."""

    def __init__(self, main: ir.Graph) -> None:
        self._main = main
        self.subgraphs: list[_Subgraph] = []
        self._codes: dict[tuple[str, int], int] = {}
        self._arrays: list[Array] = []
        self._stored: dict[ir.Value, tuple[int, np.dtype]] = {}

    def new_subgraph(self, name: str) -> _Subgraph:
        self.subgraphs.append(_Subgraph(self, name, len(self.subgraphs)))
        return self.subgraphs[-1]

    def add_subgraph(
        self,
        name: str,
        graph: ir.Graph,
        inputs: Sequence[ir.Value],
        passed_on: Sequence[ir.Value] = (),
        hidden: Sequence[ir.Value] = (),
    ) -> _Subgraph:
        """One that takes `inputs`, and gives the graph's outputs and then the inputs `passed_on`."""
        subgraph = self.new_subgraph(name)
        subgraph.inputs = [subgraph.declare(value) for value in inputs]
        for value in hidden:
            subgraph.hide_shape(value)
        for node in graph:
            subgraph.add_node(node)
        for output in graph.outputs:
            needs_copy = graph is self._main and _may_turn_out_empty(output, inputs)
            subgraph.outputs.append(subgraph.result(output, copied=needs_copy))
        subgraph.outputs += [subgraph.tensor(value) for value in passed_on]
        return subgraph

    def code(self, operator: str, version: int) -> int:
        return self._codes.setdefault((operator, version), len(self._codes))

    def buffer(self, value: ir.Value) -> tuple[int, np.dtype]:
        """The number of the buffer that holds a constant, and the type in which it does."""
        if value not in self._stored:
            assert value.const_value is not None
            array = values.contents(value.const_value).astype(ops.carrier(value.const_value.dtype), copy=False)
            halved = losslessly_halved(array)
            self._arrays.append(array if halved is None else halved)
            self._stored[value] = len(self._arrays), self._arrays[-1].dtype
        return self._stored[value]

    def write(self, listed: Sequence[tables.Signature], path: Path) -> None:
        size = sum(_aligned(array.nbytes) for array in self._arrays)
        with atomic.new_file(path) as file:
            if size <= LARGEST_FLATBUFFER:
                buffers = [tables.Buffer(data=_bytes_of(array)) for array in self._arrays]
                file.write(self._encoded(listed, buffers, size))
                return
            # The offsets take the same room whatever they are, so a draft tells where the weights can begin.
            start = _aligned(len(self._encoded(listed, self._placed(_ALIGNMENT), 0)))
            file.write(self._encoded(listed, self._placed(start), 0))
            for array in progress.track(self._arrays, "Writing weights"):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.write(_bytes_of(array).data)

    def _placed(self, offset: int) -> list[tables.Buffer]:
        buffers = []
        for array in self._arrays:
            buffers.append(tables.Buffer(offset=offset, size=array.nbytes) if array.size else tables.Buffer())
            offset += _aligned(array.nbytes)
        return buffers

    def _encoded(self, listed: Sequence[tables.Signature], buffers: Sequence[tables.Buffer], size: int) -> memoryview:
        model = tables.Model(
            version=tables.VERSION,
            operator_codes=[tables.OperatorCode.builtin(*code) for code in self._codes],
            subgraphs=[subgraph.table() for subgraph in self.subgraphs],
            description="graphport",
            buffers=[tables.Buffer(), *buffers],
            signature_defs=listed,
        )
        room = _ROOM_FOR_TABLES * sum(len(subgraph.tensors) for subgraph in self.subgraphs)
        return flatbuffer.encode(tables.MODEL, model, tables.IDENTIFIER, min(size + room, 2**31 - 1))


class _Subgraph:
    def __init__(self, model: _Model, name: str, index: int) -> None:
        self.index = index
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.tensors: list[tables.Tensor] = []
        self._model = model
        self._name = name
        self._operators: list[tables.Operator] = []
        self._indices: dict[ir.Value, int] = {}

    def table(self) -> tables.Subgraph:
        return tables.Subgraph(self.tensors, self.inputs, self.outputs, self._operators, self._name)

    def declare(self, value: ir.Value) -> int:
        """The tensor for a value that is fed or computed."""
        self._indices[value] = self._add_tensor(value)
        return self._indices[value]

    def tensor(self, value: ir.Value | None) -> int:
        if value is None:
            return tables.ABSENT
        if value not in self._indices:
            self._indices[value] = self._constant(value)
        return self._indices[value]

    def result(self, value: ir.Value, copied: bool = False) -> int:
        """As an output, which an operator must write."""
        index = self.tensor(value)
        if value.producer() is not None and value.const_value is None and not copied:
            return index
        copy = self._add_tensor(value)
        self._add_operator("RESHAPE", [index, self._shape_of(index)], [copy])
        return copy

    def hide_shape(self, value: ir.Value) -> None:
        """Keep LiteRT from working out ahead of a run what follows from this input's shape. A CAST does that."""
        index = self._indices[value]
        if self.tensors[index].shape_signature is not None:
            sizes = self._shape_of(index)
            self.tensors.append(self.tensors[sizes])
            hidden = len(self.tensors) - 1
            self._add_operator("CAST", [sizes], [hidden])
            self._add_operator("RESHAPE", [index, hidden], [self.declare(value)])

    def add_node(self, node: ir.Node) -> None:
        try:
            if node.op_type == "If":
                self._add_if(node)
            elif node.op_type == "Loop":
                self._add_while(node)
            elif node.domain == ops.DOMAIN:
                inputs = [self.tensor(value) for value in node.inputs]
                outputs = [self.declare(value) for value in node.outputs]
                self._add_operator(node.op_type, inputs, outputs, ops.options_of(node), version_of(node))
        except Unsupported as error:
            raise error.at(node.op_type, node.name) from None

    def _add_if(self, node: ir.Node) -> None:
        """LiteRT prepares both branches, and would fail on shapes that suit only the one that is to run."""
        captured = _captured(node)
        options = {}
        for branch in ("then", "else"):
            graph = node.attributes[f"{branch}_branch"].as_graph()
            subgraph = self._model.add_subgraph(f"{node.name}/{branch}", graph, captured, hidden=captured)
            options[f"{branch}_subgraph_index"] = subgraph.index
        inputs = [self.tensor(value) for value in (node.inputs[0], *captured)]
        self._add_operator("IF", inputs, [self.declare(value) for value in node.outputs], options)

    def _add_while(self, node: ir.Node) -> None:
        """The first state is the condition, which is all that the test looks at."""
        graph = node.attributes["body"].as_graph()
        captured = _captured(node)
        carried = [*graph.inputs[1:], *captured]
        # LiteRT would take a state that goes from no rows to one for a state of a fixed shape.
        changing = [state for state, result in zip(graph.inputs[2:], graph.outputs[1:]) if state.shape != result.shape]
        body = self._model.add_subgraph(f"{node.name}/body", graph, carried, passed_on=captured, hidden=changing)
        test = self._model.new_subgraph(f"{node.name}/test")
        test.inputs = [test.declare(value) for value in carried]
        test.outputs = [test.result(carried[0])]
        inputs = [self.tensor(value) for value in (*node.inputs[1:], *captured)]
        outputs = [self._add_tensor(carried[0]), *map(self.declare, node.outputs), *map(self._add_tensor, captured)]
        options = {"cond_subgraph_index": test.index, "body_subgraph_index": body.index}
        self._add_operator("WHILE", inputs, outputs, options)

    def _add_operator(
        self,
        name: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        options: Mapping[str, object] | None = None,
        version: int = 1,
    ) -> None:
        operator = tables.Operator(opcode_index=self._model.code(name, version), inputs=inputs, outputs=outputs)
        operator.set_options(name, options or {})
        self._operators.append(operator)

    def _add_tensor(self, value: ir.Value) -> int:
        shape = values.shape_of(value)
        if shape is None or value.dtype is None:
            raise Unsupported(f"the rank of {value.name!r} is unknown; --shape gives the inputs' shapes")
        signature = [size if isinstance(size, int) else -1 for size in shape]
        self.tensors.append(
            tables.Tensor(
                shape=[abs(size) for size in signature],
                type=TYPE_NAMES[ops.carrier(value.dtype)],
                name=str(value.name),
                quantization=_quantization(levels_of(value)),
                shape_signature=signature if -1 in signature else None,
                has_rank=True,
            )
        )
        return len(self.tensors) - 1

    def _constant(self, value: ir.Value) -> int:
        index = self._add_tensor(value)
        tensor = self.tensors[index]
        wanted = tensor.type
        tensor.buffer, dtype = self._model.buffer(value)
        tensor.type = TYPE_NAMES[dtype]
        if tensor.type == wanted:
            return index
        tensor.name += "/float16"
        widened = self._add_tensor(value)
        self._add_operator("DEQUANTIZE", [index], [widened], version=3)
        return widened

    def _shape_of(self, index: int) -> int:
        tensor = self.tensors[index]
        sizes = values.holding(values.stored(np.array(tensor.shape, np.int32)), f"{tensor.name}/shape")
        if tensor.shape_signature is None:
            return self._constant(sizes)
        computed = self._add_tensor(sizes)
        self._add_operator("SHAPE", [index], [computed], {"out_type": "INT32"})
        return computed


def _may_turn_out_empty(output: ir.Value, inputs: Sequence[ir.Value]) -> bool:
    """LiteRT's Python API cannot read such a result if its operator chose the size while it ran. It can read a copy."""
    fed_sizes = {size for value in inputs for size in values.shape_of(value) or ()}
    sizes = values.shape_of(output) or ()
    return 0 in sizes or any(isinstance(size, str) and size not in fed_sizes for size in sizes)


def _captured(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's subgraphs must be passed. Constants are simply declared again."""
    return [value for value in values.captures(node) if values.known(value) is None]


def _quantization(levels: Levels | None) -> tables.Quantization | None:
    if levels is None:
        return None
    return tables.Quantization(
        scale=np.array(levels.scales, np.float32),
        zero_point=np.array(levels.zero_points, np.int64),
        quantized_dimension=levels.axis,
    )


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
