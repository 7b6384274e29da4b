"""The messages in which XLA's ops say what each axis of their operands is for. All of their fields are integers."""

from functools import cache
from typing import cast

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from graphport.errors import InvalidModel
from graphport.schemas.tensorflow.messages import Message

_FIELDS = {
    "Convolution": {
        "kernel_input_feature_dimension": 3,
        "kernel_output_feature_dimension": 4,
        "kernel_spatial_dimensions": 6,
        "input_batch_dimension": 7,
        "input_feature_dimension": 8,
        "output_batch_dimension": 9,
        "output_feature_dimension": 10,
        "input_spatial_dimensions": 11,
        "output_spatial_dimensions": 12,
    },
    "Dot": {
        "lhs_contracting_dimensions": 1,
        "rhs_contracting_dimensions": 2,
        "lhs_batching_dimensions": 3,
        "rhs_batching_dimensions": 4,
    },
    "Gather": {
        "offset_dims": 1,
        "collapsed_slice_dims": 2,
        "start_index_map": 3,
        "index_vector_dim": 4,
        "operand_batching_dims": 5,
        "start_indices_batching_dims": 6,
    },
    "Scatter": {
        "update_window_dims": 1,
        "inserted_window_dims": 2,
        "scattered_dims_to_operand_dims": 3,
        "index_vector_dim": 4,
        "input_batching_dims": 5,
        "scatter_indices_batching_dims": 6,
    },
}


def dimension_numbers(kind: str, data: bytes) -> Message:
    """`kind` is "Convolution", "Dot", "Gather" or "Scatter". The fields are named as in StableHLO's bindings."""
    message_class = message_factory.GetMessageClass(_pool().FindMessageTypeByName(kind))
    try:
        return cast(Message, message_class.FromString(data))
    except DecodeError:
        raise InvalidModel("its dimension_numbers are damaged") from None


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="xla.proto")
    for kind, fields in _FIELDS.items():
        message = file.message_type.add(name=kind)
        for name, number in fields.items():
            is_single = name.endswith(("_dim", "_dimension"))
            label = "LABEL_OPTIONAL" if is_single else "LABEL_REPEATED"
            message.field.add(name=name, number=number, type="TYPE_INT64", label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool
