"""Puts together a message that TensorFlow split into chunks to pass protobuf's limit of 2 GiB, as in a `.cpb` file.

The chunks are the records of a Riegeli file. Its last record says which field each of the others belongs in.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphport.errors import InvalidModel
from graphport.schemas.tensorflow import messages, riegeli
from graphport.schemas.tensorflow.messages import Message
from graphport.sources import Contents


def merge_chunked(file: Contents, message: Message) -> None:
    try:
        *chunks, last = riegeli.records(file)
        unused = dict(enumerate(chunks))  # each may be used once, so the message is no larger than they are
        _merge(messages.ChunkMetadata.FromString(last).message, unused, message)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InvalidModel(f"its chunks do not fit together ({error!r})") from None


def _merge(plan: Message, chunks: dict[int, bytes], message: Message) -> None:
    if plan.HasField("chunk_index"):
        message.MergeFromString(chunks.pop(plan.chunk_index))
    for part in sorted(plan.chunked_fields, key=_order):
        _merge_part(part.field_tag, part.message, chunks, message)


def _order(part: Message) -> tuple[list[int], int]:
    """A field before what is inside it, items by their index, and the pieces of one field as they were written."""
    return [step.field or step.index for step in part.field_tag], part.message.chunk_index


def _merge_part(path: Sequence[Message], plan: Message, chunks: dict[int, bytes], target: Any) -> None:
    """On the way down, `target` is a message, a list or a map."""
    for step in path:
        if step.HasField("field"):
            field = target.DESCRIPTOR.fields_by_number[step.field]
            if field.type == field.TYPE_BYTES:
                setattr(target, field.name, chunks.pop(plan.chunk_index))
                return
            target = getattr(target, field.name)
        elif step.HasField("map_key"):
            target = target[step.map_key.s]
        else:
            if step.index == len(target):
                target.add()
            target = target[step.index]
    _merge(plan, chunks, target)
