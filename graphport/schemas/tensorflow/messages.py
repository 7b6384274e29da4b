"""The messages of TensorFlow's files, as attributes of this module: `messages.GraphDef()`.

They live in a private descriptor pool, so they never clash with an imported TensorFlow. They are not
TensorFlow's classes: exchange bytes with it. tools/make_tensorflow_schema.py writes their descriptors.
"""

import zlib
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory


class Message(message.Message):
    """What a type checker knows of these classes. They are made at run time, so it cannot see their fields."""

    def __getattr__(self, field: str) -> Any: ...

    def __setattr__(self, field: str, value: object) -> None: ...


@cache
def pool() -> descriptor_pool.DescriptorPool:
    data = zlib.decompress(Path(__file__).with_name("messages.pb.zlib").read_bytes())
    private = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        private.AddSerializedFile(file.SerializeToString())
    return private


def __getattr__(name: str) -> Any:
    if not name[0].isupper():
        raise AttributeError(name)
    return message_factory.GetMessageClass(pool().FindMessageTypeByName(f"tensorflow.{name}"))
