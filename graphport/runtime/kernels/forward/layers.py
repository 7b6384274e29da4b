"""`Layer`, and the layers that only move data or work on one element at a time."""

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphport.runtime.fusion import Program
from graphport.runtime.kernels.forward import pointwise
from graphport.runtime.kernels.forward.pieces import CACHE, RESIDENT, Appetite, Box, pieces, sizes_of, whole
from graphport.runtime.kernels.forward.routines import LANES
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.matmul import Sizes
from graphport.runtime.kernels.memory import round_up

FLOAT = 4  # bytes


class Layer(abc.ABC):
    """A tensor that has not been computed yet. Vectors run along its last axis, which holds an image's channels."""

    @property
    @abc.abstractmethod
    def shape(self) -> Sizes: ...

    @property
    @abc.abstractmethod
    def appetite(self) -> Appetite: ...

    @abc.abstractmethod
    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        """Record the calls that compute one box, as part of a job. The elements of a row of `out` are adjacent."""

    def read(self, tape: Tape, box: Box) -> np.ndarray:
        *outer, width = sizes_of(box)
        pitch = round_up(width, LANES) if width > LANES else width  # a vector that straddles cache lines is slow
        out = tape.scratch([*outer, pitch])[..., :width]
        self.write(tape, box, out)
        return out

    def write_narrow(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        """For a kernel that needs a whole vector of columns: take some from whole rows."""
        pointwise.copy(tape, self.read(tape, row_box(box, self))[..., box[-1]], out)

    def store(self, tape: Tape, out: np.ndarray) -> None:
        """Record the stages that compute all of it."""
        boxes = pieces(self.shape, self.appetite, tape.threads)
        tape.share([functools.partial(self.write, tape, box, out[box]) for box in boxes])

    def stored(self, tape: Tape) -> "Stored":
        out = tape.tensor(self.shape)
        self.store(tape, out)
        return Stored(out)

    def as_source(self, tape: Tape, weight_bytes: int = 0) -> "Layer":
        """What a layer with these weights should pull from: this one, unless their weights would crowd the cache."""
        return self if not weight_bytes or self.appetite.weight_bytes + weight_bytes <= RESIDENT else self.stored(tape)


@dataclass(frozen=True, eq=False)
class Stored(Layer):
    """Any view of a tensor or a constant, without negative strides."""

    array: np.ndarray

    @property
    def shape(self) -> Sizes:
        return self.array.shape

    @property
    def appetite(self) -> Appetite:
        return Appetite(FLOAT * self.shape[-1], (1,) * (len(self.shape) - 1), column_granule=CACHE // 16)

    @property
    def has_rows(self) -> bool:
        return self.shape[-1] == 1 or self.array.strides[-1] == FLOAT

    def with_rows(self, tape: Tape) -> "Stored":
        return self if self.has_rows else super().stored(tape)

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        pointwise.copy(tape, self.array[box], out)

    def read(self, tape: Tape, box: Box) -> np.ndarray:
        return self.array[box] if self.has_rows else super().read(tape, box)

    def stored(self, tape: Tape) -> "Stored":
        return self


def row_box(box: Box, source: Layer) -> Box:
    """The same rows of a source, whole."""
    return (*box[:-1], slice(0, source.shape[-1]))


@dataclass(frozen=True, eq=False)
class Mapped(Layer):
    """An elementwise program. The operands have one shape, and at most one of them is not stored."""

    program: Program
    operands: Sequence[Layer]

    @property
    def shape(self) -> Sizes:
        return self.operands[0].shape

    @property
    def appetite(self) -> Appetite:
        leader = min(self.operands, key=lambda operand: isinstance(operand, Stored)).appetite
        return replace(leader, row_bytes=leader.row_bytes + FLOAT * self.shape[-1] * (len(self.operands) > 1))

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        arrays = []
        for operand in self.operands:
            if not isinstance(operand, Stored):
                operand.write(tape, box, out)
                arrays.append(out)
            elif operand.array.strides[-1] == 0:
                arrays.append(operand.array[box])
            else:
                arrays.append(operand.read(tape, box))
        pointwise.apply(tape, self.program, arrays, out)


@dataclass(frozen=True, eq=False)
class Framed(Layer):
    """A box of its source that may reach beyond it, where it holds `fill`."""

    source: Layer
    frame: Box
    fill: float = 0

    @property
    def shape(self) -> Sizes:
        return sizes_of(self.frame)

    @property
    def appetite(self) -> Appetite:
        return replace(self.source.appetite, column_granule=None)

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        wanted = _shifted(box, [part.start for part in self.frame])
        inside = _common(wanted, whole(self.source.shape))
        if 0 in sizes_of(inside):
            pointwise.fill(tape, self.fill, out)
            return
        for axis, part in enumerate(_shifted(inside, [-part.start for part in wanted])):
            earlier = (slice(None),) * axis
            pointwise.fill(tape, self.fill, out[*earlier, : part.start])
            pointwise.fill(tape, self.fill, out[*earlier, part.stop :])
            out = out[*earlier, part]
        self.source.write(tape, inside, out)

    def read(self, tape: Tape, box: Box) -> np.ndarray:
        wanted = _shifted(box, [part.start for part in self.frame])
        is_inside = wanted == _common(wanted, whole(self.source.shape))
        return self.source.read(tape, wanted) if is_inside else super().read(tape, box)


@dataclass(frozen=True, eq=False)
class Joined(Layer):
    """Its parts side by side. Each is computed where it belongs."""

    parts: Sequence[Layer]
    axis: int

    @functools.cached_property
    def shape(self) -> Sizes:
        shape = list(self.parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in self.parts)
        return tuple(shape)

    @property
    def appetite(self) -> Appetite:
        """That of stored parts, which are the only ones that another layer pulls from."""
        return Appetite(FLOAT * self.shape[-1], (1,) * (len(self.shape) - 1))

    def as_source(self, tape: Tape, weight_bytes: int = 0) -> Layer:
        return self if all(isinstance(part, Stored) for part in self.parts) else self.stored(tape)

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        for part, place in zip(self.parts, self._places()):
            shared = _common(box, place)
            if math.prod(sizes_of(shared)):
                own_box = _shifted(shared, [-side.start for side in place])
                part.write(tape, own_box, out[_shifted(shared, [-side.start for side in box])])

    def store(self, tape: Tape, out: np.ndarray) -> None:
        for part, place in zip(self.parts, self._places()):
            part.store(tape, out[place])

    def _places(self) -> list[Box]:
        places = []
        corner = [0] * len(self.shape)
        for part in self.parts:
            places.append(_shifted(whole(part.shape), corner))
            corner[self.axis] += part.shape[self.axis]
        return places


def _shifted(box: Box, distances: Sequence[int]) -> Box:
    return tuple(slice(part.start + distance, part.stop + distance) for part, distance in zip(box, distances))


def _common(first: Box, second: Box) -> Box:
    starts = [max(a.start, b.start) for a, b in zip(first, second)]
    return tuple(slice(start, max(min(a.stop, b.stop), start)) for start, a, b in zip(starts, first, second))
