"""Writes ONNX files that stock onnxruntime is seen to load."""

from __future__ import annotations

import contextlib
import glob
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from graphport import atomic, backend, progress
from graphport.errors import InvalidModel, Unsupported, raise_all
from graphport.exporter import weights
from graphport.exporter.request import Request, Translation
from graphport.ir import Graph, dims, values
from graphport.ir.analysis import analyze
from graphport.ir.proto import Weights, to_proto, without_weights
from graphport.passes import legalize, pipelines
from graphport.passes.complex import complex_ports, split_complex
from graphport.passes.opset import lower_ir_version, set_opset, stranded
from graphport.passes.unnamed import unnamed_in_onnx
from graphport.schemas.onnx_text import to_text
from graphport.schemas.varint import encode_varints

LARGEST_FILE = onnx.checker.MAXIMUM_PROTOBUF - (1 << 24)


@dataclass
class Model:
    """A checked model, ready to be written."""

    proto: onnx.ModelProto
    large: Weights

    @property
    def _large_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.large.values())

    def write(self, path: Path) -> None:
        fits_in_one_file = self.proto.ByteSize() + self._large_bytes <= LARGEST_FILE
        if path.suffix.lower() == ".onnxtxt":
            if not fits_in_one_file:
                raise Unsupported("ONNX's text syntax cannot hold more than 2 GiB; write a .onnx file")
            text = to_text(onnx.ModelProto.FromString(b"".join(self._embedded())))
            with atomic.new_file(path) as file:
                file.write(text.encode())
            return
        data = None if fits_in_one_file else self._write_data(path)
        with atomic.new_file(path) as file:
            file.writelines(self._embedded() if fits_in_one_file else [self.proto.SerializeToString()])
        any_checksum = "[0-9a-f]" * 8
        for stale in path.parent.glob(f"{glob.escape(path.name)}.{any_checksum}.data"):
            if stale != data:
                stale.unlink()

    def _write_data(self, path: Path) -> Path:
        """The data file is named by its checksum, so the old model keeps its own until the new one has replaced it."""
        draft = path.with_name(f".{path.name}.data")
        with atomic.new_file(draft) as file:
            out = weights.Checksummed(file)
            offsets = weights.write_external(out, self.large)
        data = draft.replace(path.with_name(f"{path.name}.{out.checksum:08x}.data"))
        weights.refer(self.proto, self.large, data.name, offsets)
        logging.getLogger("graphport").info(
            "The weights exceed 2 GiB, so they are in %s; keep it beside the model", data
        )
        return data

    def _embedded(self) -> Iterator[bytes | memoryview]:
        """The file's bytes with the weights inside. Protobuf would hold two more copies of them, so we frame them."""
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        names = [tensor.name for tensor in model.graph.initializer]
        heads = [self._head(model.graph, tensor) for tensor in model.graph.initializer]
        model.graph.ClearField("initializer")
        graph = model.graph.SerializeToString()
        model.ClearField("graph")

        yield model.SerializeToString()
        graph_size = len(graph) + sum(map(len, heads)) + self._large_bytes
        yield _field(model, "graph", graph_size) + graph
        for name, head in progress.track(list(zip(names, heads)), "Writing weights"):
            yield head
            if name in self.large:
                yield from weights.chunks(self.large[name])

    def _head(self, graph: onnx.GraphProto, tensor: onnx.TensorProto) -> bytes:
        """An initializer's bytes, up to where a large one's data begins."""
        if tensor.name not in self.large:
            whole = tensor.SerializeToString()
            return _field(graph, "initializer", len(whole)) + whole
        size = self.large[tensor.name].nbytes
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        head = tensor.SerializeToString() + _field(tensor, "raw_data", size)
        return _field(graph, "initializer", len(head) + size) + head


def translate(graph: Graph, request: Request) -> Translation:
    return Translation(_model(graph, request.lower, request.opset).write)


def _model(graph: Graph, lowering: bool, opset: int | None) -> Model:
    """Turn a graph, which is changed, into a model that loads; or raise everything that is in the way."""
    split_complex(graph)
    unnamed = unnamed_in_onnx(graph, lowering)
    if not graph.analyzed and unnamed is None and opset in (None, graph.opset):
        with contextlib.suppress(Unsupported):
            return _copy(graph, opset)
    pipelines.for_onnx_file(graph, opset)
    raise_all([unnamed, *legalize.refusals(graph), *complex_ports(graph), *_rankless(graph)])
    set_opset(graph, opset)
    raise_all(stranded(graph))
    _restore_dimension_names(graph)
    model = _loadable(graph)
    if not graph.verbatim:  # an author's nodes may be onnxruntime's extensions, which ONNX's checker does not know
        _check(model)
    return model


def _copy(graph: Graph, opset: int | None) -> Model:
    """An ONNX file that onnxruntime takes is left as it is, but for declared shapes that its own nodes contradict."""
    if opset is not None:
        lower_ir_version(graph)
    model = _loadable(graph)
    if _shapes_agree(model):
        return model
    corrected = graph.copy()
    try:
        analyze(corrected)
    except InvalidModel:
        return model
    corrected.forget_analysis()
    return _loadable(corrected)


def _loadable(graph: Graph) -> Model:
    model = Model(*to_proto(graph))
    backend.check_loads(model.proto, model.large)
    return model


def _shapes_agree(model: Model) -> bool:
    try:
        onnx.shape_inference.infer_shapes(without_weights(model.proto, model.large), strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        return "existing" not in str(error)  # as in "Inferred shape and existing shape differ"
    return True


def _check(model: Model) -> None:
    try:
        onnx.checker.check_model(without_weights(model.proto, model.large), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        cause = " ".join(str(error).split())[:500]
        raise Unsupported(f"The result would not pass ONNX's checker: {cause}") from None


def _restore_dimension_names(graph: Graph) -> None:
    """The inputs get back the names that analysis told apart."""
    shapes = [values.shape_of(value) or () for value in graph.model.graph.inputs]
    if any(dims.public(dim) not in (dim, None) for shape in shapes for dim in shape):
        graph.forget_analysis()


def _rankless(graph: Graph) -> Iterator[Unsupported]:
    if graph.verbatim:
        return
    for port in (*graph.inputs, *graph.outputs):
        if port.shape is None and port.dtype is not None:
            yield Unsupported(
                f"ONNX needs the rank of {port.name!r}, which is unknown; give the inputs' shapes with --shape"
            )


def _field(message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto, name: str, length: int) -> bytes:
    """What precedes a length-delimited field's bytes."""
    return encode_varints(message.DESCRIPTOR.fields_by_name[name].number << 3 | 2, length)
