"""Regenerate the two data files in graphport/schemas/tensorflow from the installed TensorFlow.

- messages.pb.zlib: the descriptors of its file formats' messages.
- opdefs.pb.zlib: the signatures of its ops.
"""

import zlib
from pathlib import Path

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import Message
from tensorflow.core.example import example_pb2
from tensorflow.core.framework import op_def_pb2, variable_pb2
from tensorflow.core.protobuf import saved_model_pb2, tensor_bundle_pb2, trackable_object_graph_pb2
from tensorflow.python.client import pywrap_tf_session as c_api

FOLDER = Path(__file__).parents[1] / "graphport/schemas/tensorflow"
MODULES = (example_pb2, saved_model_pb2, tensor_bundle_pb2, trackable_object_graph_pb2, variable_pb2)

# Not TensorFlow's, and never written: see mapped.py.
CONTENT_SPAN = FieldDescriptorProto(name="content_span", number=1000, type="TYPE_UINT64", label="LABEL_REPEATED")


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
    return FileDescriptorSet(file=found.values())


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
