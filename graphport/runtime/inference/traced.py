"""A graph's tensor while its tape is being recorded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.ir import Array
from graphport.runtime.kernels.forward.layers import Layer, Stored
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.matmul import Sizes
from graphport.runtime.kernels.strided import inverse


@dataclass(frozen=True)
class Traced:
    """A layer whose axis i is the tensor's axis `order[i]`. So a transpose changes nothing but the order."""

    layer: Layer
    order: Sizes

    @classmethod
    def of(cls, tensor: Operand) -> Traced:
        """An array's axes are taken in the order in which they lie in memory."""
        if isinstance(tensor, Traced):
            return tensor
        if tensor.dtype != np.float32 or not tensor.flags.aligned or min(tensor.strides, default=0) < 0:
            tensor = tensor.astype(np.float32, order="C")

        def outer_first(axis: int) -> tuple[bool, int]:
            moves = tensor.shape[axis] > 1 and tensor.strides[axis] > 0
            return moves, -tensor.strides[axis] * moves

        order = tuple(sorted(range(tensor.ndim), key=outer_first))
        return cls(Stored(tensor.transpose(order)), order)

    @property
    def shape(self) -> Sizes:
        shape = self.layer.shape
        return tuple(shape[axis] for axis in inverse(self.order))

    @property
    def ndim(self) -> int:
        return len(self.order)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.layer, Stored)

    def stored(self, tape: Tape) -> Traced:
        return Traced(self.layer.stored(tape), self.order)

    def array(self, tape: Tape) -> Array:
        """Its memory, which holds nothing until the tape plays."""
        return self.layer.stored(tape).array.transpose(inverse(self.order))

    def in_order(self, tape: Tape, order: Sequence[int]) -> Layer:
        return self.layer if tuple(order) == self.order else Stored(self.array(tape).transpose(order))

    def with_last(self, tape: Tape, axis: int) -> Traced:
        """With this axis as the layer's last."""
        axis %= self.ndim
        order = (*(other for other in self.order if other != axis), axis)
        return Traced(self.in_order(tape, order), order)

    def contiguous(self, tape: Tape) -> Array:
        """A new array in C order."""
        out = tape.tensor(self.shape)
        if self.ndim == 0:
            Stored(self.array(tape).reshape(1)).store(tape, out.reshape(1))
        elif self.order[-1] == self.ndim - 1:
            self.layer.store(tape, out.transpose(self.order))
        else:
            Stored(self.array(tape)).store(tape, out)
        return out


Operand = Traced | np.ndarray  # an array is one that is known while recording
