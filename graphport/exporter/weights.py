"""Streams a model's large weights to a file, one at a time and without copies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c
import numpy as np
import onnx
import onnx_ir as ir

from graphport import progress
from graphport.ir.proto import Weights

_ALIGNMENT = 4096  # so that a runtime can map each tensor
_CHUNK = 1 << 20


class Checksummed:
    """Writes to a file, keeping a CRC-32C of what it wrote."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.checksum = 0

    def write(self, data: bytes) -> None:
        self.checksum = google_crc32c.extend(self.checksum, data)
        self.file.write(data)


def chunks(tensor: ir.TensorProtocol) -> Iterator[memoryview]:
    if tensor.dtype.bitwidth < 8:
        yield memoryview(tensor.tobytes())
        return
    data = np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)
    for start in range(0, data.size, _CHUNK):
        yield data[start : start + _CHUNK].data


def write_external(out: Checksummed, weights: Weights) -> dict[str, int]:
    """Write the tensors, each aligned, and return their offsets."""
    offsets = {}
    for name, tensor in progress.track(weights.items(), "Writing weights"):
        out.write(bytes(-out.file.tell() % _ALIGNMENT))
        offsets[name] = out.file.tell()
        for chunk in chunks(tensor):
            out.write(bytes(chunk))  # the checksum takes nothing else
    return offsets


def refer(proto: onnx.ModelProto, weights: Weights, location: str, offsets: dict[str, int]) -> None:
    """Point the model's hollow initializers at their data."""
    for tensor in proto.graph.initializer:
        if tensor.name in weights:
            del tensor.external_data[:]
            entries = {"location": location, "offset": offsets[tensor.name], "length": weights[tensor.name].nbytes}
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
