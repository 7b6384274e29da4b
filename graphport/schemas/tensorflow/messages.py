"""The messages of `tensorflow.proto`, as attributes of this module: `messages.GraphDef()`.

They live in a private descriptor pool, so they never clash with an imported TensorFlow. They are not
TensorFlow's classes: exchange bytes with it.
"""

from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message: TypeAlias = Any  # the classes are made at run time, so a type checker cannot see their fields


@cache
def _classes() -> dict[str, Any]:
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("tensorflow.desc").read_bytes()).file
    types = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(descriptor) for name, descriptor in types.items()}


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name not in _classes():
        raise AttributeError(f"tensorflow.proto has no message {name!r}")
    return _classes()[name]
