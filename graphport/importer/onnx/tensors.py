"""Checks that every tensor has the data that its shape declares, and brings in external and sparse ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
import onnx_ir as ir

from graphport.errors import GraphportError, InvalidModel
from graphport.importer.onnx.files import Data
from graphport.ir import values
from graphport.ir.proto import bodies_of, graph_protos

MOST_DENSIFIED = 1 << 27  # elements, for all of a model's sparse tensors together


def faults(model: onnx.ModelProto, data: Data | None) -> Iterator[GraphportError]:
    seen: set[str] = set()
    for tensor in _dense(model):
        try:
            _check(tensor, data)
        except InvalidModel as error:
            cause = error.problems[0].message
            if cause not in seen:  # one missing file would otherwise fail every tensor
                seen.add(cause)
                yield InvalidModel(f"The tensor {tensor.name!r} {cause}")
    if sum(math.prod(sparse.dims) for sparse in _sparse(model)) > MOST_DENSIFIED:
        yield InvalidModel(f"The sparse tensors declare more than {MOST_DENSIFIED:,} elements")


def attach(model: ir.Model, data: Data) -> None:
    """Put mapped arrays in place of references to files, so that the model outlives a change to those."""
    for graph in values.graphs_of(model):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _mapped(value.const_value, data)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, _mapped(attribute.value, data))


def densify(model: onnx.ModelProto) -> None:
    """`onnx_ir` has no sparse tensors; onnxruntime makes them dense too."""
    for graph in _graphs(model):
        if isinstance(graph, onnx.GraphProto):
            graph.initializer.extend(_densified(sparse) for sparse in graph.sparse_initializer)
            del graph.sparse_initializer[:]
        constants = [node for node in graph.node if node.op_type == "Constant"]
        for attribute in _attributes(constants):
            if attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", _densified(attribute.sparse_tensor)))


def _check(tensor: onnx.TensorProto, data: Data | None) -> None:
    if tensor.data_type not in set(ir.DataType) - {ir.DataType.UNDEFINED} or min(tensor.dims, default=0) < 0:
        raise InvalidModel(
            f"has the type code {tensor.data_type} and the shape {list(tensor.dims)}, which is not valid"
        )
    dtype = ir.DataType(tensor.data_type)
    size = math.prod(tensor.dims)
    needed = size if dtype == ir.DataType.STRING else -(-size * dtype.bitwidth // 8)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        offset = entries.get("offset", "0")
        length = entries.get("length", str(needed))
        if data is None:
            raise InvalidModel("has external data, which a ModelProto cannot lead to; give the model's path")
        if not (isinstance(entries.get("location"), str) and offset.isdigit() and length.isdigit()):
            raise InvalidModel(f"has a malformed reference to external data: {entries}")
        found = int(length)
        unit = "bytes"
        if found == needed:
            data.read(entries["location"], int(offset), needed)
    elif tensor.HasField("raw_data") and dtype != ir.DataType.STRING:
        found = len(tensor.raw_data)
        unit = "bytes"
    else:
        found = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
        unit = "values"
        is_packed = dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4)  # each value then holds one byte
        if dtype.numpy().kind == "c":
            needed = 2 * size
        elif not is_packed:
            needed = size
    if found != needed:
        kind = f"{values.dtype_name(dtype.numpy())}{list(tensor.dims)}"
        raise InvalidModel(f"is declared as {kind}, which takes {needed:,} {unit}, but its data has {found:,}")


def _mapped(tensor: ir.ExternalTensor, data: Data) -> ir.TensorProtocol:
    raw = data.read(str(tensor.location), tensor.offset or 0, tensor.nbytes)
    notes = {"name": tensor.name, "doc_string": tensor.doc_string, "metadata_props": tensor.metadata_props}
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(raw, tensor.dtype, shape=tensor.shape, **notes)  # type: ignore[arg-type]
    return ir.Tensor(raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()), **notes)  # type: ignore[arg-type]


def _densified(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    try:
        if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
            raise ValueError("its data is external")
        elements = onnx.numpy_helper.to_array(sparse.values)
        indices = onnx.numpy_helper.to_array(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), elements.dtype)
        if indices.ndim != 1:  # a row of coordinates for each element
            indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.flat[indices] = elements
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidModel(f"The sparse tensor {sparse.values.name!r} is malformed: {error}") from None
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    return (graph for root in bodies_of(model) for graph in graph_protos(root))


def _attributes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.AttributeProto]:
    for node in nodes:
        yield from node.attribute


def _dense(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in _graphs(model):
        yield from getattr(graph, "initializer", ())
        for attribute in _attributes(graph.node):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _sparse(model: onnx.ModelProto) -> Iterator[onnx.SparseTensorProto]:
    for graph in _graphs(model):
        yield from getattr(graph, "sparse_initializer", ())
        for attribute in _attributes(graph.node):
            if attribute.HasField("sparse_tensor"):
                yield attribute.sparse_tensor
