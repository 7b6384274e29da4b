"""Runs a part of a graph on tapes, one for each shape of its inputs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Graph, Tensor, garbage, values
from graphport.runtime.inference import background
from graphport.runtime.inference.race import Untrusted
from graphport.runtime.inference.traced import Operand, Traced
from graphport.runtime.inference.units import Live, units_of
from graphport.runtime.kernels.forward.tape import Arena, Layouts, Tape, lasting

_LONGEST_CHAIN = 8  # of layers that pull from each other


class _Recording(NamedTuple):
    tape: Tape
    inputs: list[Array | None]  # where to put each one's data
    outputs: list[Array]


@dataclass
class _Desk:
    """What one caller at a time works with."""

    arena: Arena
    recordings: dict[Hashable, _Recording] = field(default_factory=dict)


class Office:
    """What the segments of one plan share. They run one after another, so they can work in the same memory."""

    def __init__(self, thread_count: int) -> None:
        self.layouts = Layouts()
        self._threads = thread_count
        self._idle: list[_Desk] = []

    @contextmanager
    def desk(self) -> Iterator[_Desk]:
        try:
            desk = self._idle.pop()
        except IndexError:
            desk = _Desk(Arena(self._threads))
        try:
            yield desk
        finally:
            self._idle.append(desk)


class Segment:
    def __init__(self, graph: Graph, settled: Container[str], office: Office) -> None:
        """The `settled` values follow from the shapes of the model's inputs, so a tape is made for their contents."""
        main = graph.model.graph
        self._main = main
        self._is_settled = [value.name in settled for value in main.inputs]
        self._dtypes = [Tensor(value).dtype for value in main.outputs]
        self._constants = {value: values.known(value) for value in main.initializers.values()}
        self._units = units_of(main, settled)
        self._office = office
        self._collector = garbage.collector_for(graph.stored_tensors())  # last, so that it is dropped last

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        given = [(x.shape, x.tobytes()) if settled else x.shape for x, settled in zip(arrays, self._is_settled)]
        key = (id(self), *given)
        with self._office.desk() as desk:
            if key not in desk.recordings:
                desk.recordings[key] = self._record(Tape(desk.arena, self._office.layouts), arrays)
            return self._play(desk.recordings[key], arrays)

    def _play(self, recording: _Recording, arrays: Sequence[Array]) -> list[Array]:
        for place, array in zip(recording.inputs, arrays):
            if place is not None:
                np.copyto(place, array)
        if not recording.tape.play() or any(math.isnan(result.max(initial=0)) for result in recording.outputs):
            raise Untrusted
        return [result.astype(dtype) for result, dtype in zip(recording.outputs, self._dtypes)]

    def _record(self, tape: Tape, arrays: Sequence[Array]) -> _Recording:
        live: Live = dict(self._constants)
        places: list[Array | None] = []
        for value, array, settled in zip(self._main.inputs, arrays, self._is_settled):
            live[value] = array.copy() if settled else Traced.of(tape.tensor(array.shape))
            places.append(None if settled else lasting(live[value].array(tape)))
        try:
            self._record_units(tape, live)
        except ValueError as error:  # sizes that onnxruntime may be more lenient with
            raise Untrusted from error
        results = [live[value] for value in self._main.outputs]
        _require_elements(results)
        held = [x.contiguous(tape) if isinstance(x, Traced) else x for x in results]
        tape.finish()
        return _Recording(tape, places, [x if x is result else lasting(x) for x, result in zip(held, results)])

    def _record_units(self, tape: Tape, live: Live) -> None:
        """A value is dropped after its last reader, which frees its memory for later ones."""
        readers = Counter(value for unit in self._units for value in unit.inputs)
        readers.update(self._main.outputs)
        chains = Counter[ir.Value]()  # how many layers that are not stored end in each value
        for unit in self._units:
            background.stop_if_asked()
            if not unit.skips_empty_inputs:
                _require_elements([live[value] for value in unit.inputs])
            live.update(zip(unit.outputs, unit.record(tape, live)))
            chain = 1 + max((chains[value] for value in unit.inputs), default=0)
            for value in unit.outputs:
                if not isinstance(live.get(value), Traced) or live[value].is_stored:
                    continue
                _require_elements([live[value]])
                if value in unit.shared or chain > _LONGEST_CHAIN:
                    live[value] = live[value].stored(tape)
                else:
                    chains[value] = chain
            readers.subtract(unit.inputs)
            for value in unit.inputs:
                if not readers[value]:
                    del live[value]


def _require_elements(operands: Sequence[Operand]) -> None:
    """Layers are never empty."""
    if any(isinstance(operand, Traced) and min(operand.shape, default=1) < 1 for operand in operands):
        raise Untrusted
