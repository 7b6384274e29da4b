"""Regenerate the two data files in graphport/schemas/tensorflow from the installed TensorFlow.

- messages.pb.zlib: the descriptors of its file formats' messages.
- opdefs.pb.zlib: the signatures of its ops.
"""

import zlib
from pathlib import Path

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import Message
from tensorflow.core.example import example_pb2
from tensorflow.core.framework import op_def_pb2, variable_pb2
from tensorflow.core.protobuf import saved_model_pb2, tensor_bundle_pb2, trackable_object_graph_pb2
from tensorflow.python.client import pywrap_tf_session as c_api

FOLDER = Path(__file__).parents[1] / "graphport/schemas/tensorflow"
MODULES = (example_pb2, saved_model_pb2, tensor_bundle_pb2, trackable_object_graph_pb2, variable_pb2)


def field(name: str, number: int, kind: str, label: str = "LABEL_OPTIONAL") -> FieldDescriptorProto:
    if kind.startswith("TYPE_"):
        return FieldDescriptorProto(name=name, number=number, type=kind, label=label)
    return FieldDescriptorProto(
        name=name, number=number, type="TYPE_MESSAGE", type_name=f".tensorflow.{kind}", label=label
    )


# Not TensorFlow's, and never written: see mapped.py.
CONTENT_SPAN = field("content_span", 1000, "TYPE_UINT64", "LABEL_REPEATED")

# What chunked.py needs of the proto splitter's messages, which TensorFlow's wheels leave out.
CHUNK_MESSAGES = {
    "ChunkMetadata": [field("message", 3, "ChunkedMessage")],
    "ChunkedMessage": [
        field("chunk_index", 1, "TYPE_UINT64"),
        field("chunked_fields", 2, "ChunkedField", "LABEL_REPEATED"),
    ],
    "ChunkedField": [field("field_tag", 1, "FieldIndex", "LABEL_REPEATED"), field("message", 3, "ChunkedMessage")],
    "FieldIndex": [field("field", 1, "TYPE_UINT32"), field("map_key", 2, "MapKey"), field("index", 3, "TYPE_UINT64")],
    "MapKey": [field("s", 1, "TYPE_STRING")],
}


def collect(file: FileDescriptor, found: dict[str, FileDescriptorProto]) -> None:
    """Each file comes after those that it imports."""
    if file.name not in found:
        for dependency in file.dependencies:
            collect(dependency, found)
        found[file.name] = FileDescriptorProto.FromString(file.serialized_pb)


def descriptors() -> FileDescriptorSet:
    found: dict[str, FileDescriptorProto] = {}
    for module in MODULES:
        collect(module.DESCRIPTOR, found)
    for file in found.values():
        file.ClearField("options")
        for message in file.message_type:
            if message.name == "TensorProto":
                message.field.append(CONTENT_SPAN)
    chunks = [DescriptorProto(name=name, field=fields) for name, fields in CHUNK_MESSAGES.items()]
    return FileDescriptorSet(
        file=[*found.values(), FileDescriptorProto(name="chunk.proto", package="tensorflow", message_type=chunks)]
    )


def signatures() -> op_def_pb2.OpList:
    registered = op_def_pb2.OpList.FromString(c_api.TF_GetBuffer(c_api.TF_GetAllOpList()))
    for op in registered.op:
        op.ClearField("summary")
        op.ClearField("deprecation")
        for described in (op, *op.input_arg, *op.output_arg, *op.attr):
            described.ClearField("description")
    return op_def_pb2.OpList(op=sorted(registered.op, key=lambda op: op.name))


def write(name: str, message: Message) -> None:
    (FOLDER / name).write_bytes(zlib.compress(message.SerializeToString(deterministic=True), 9))


if __name__ == "__main__":
    write("messages.pb.zlib", descriptors())
    write("opdefs.pb.zlib", signatures())
