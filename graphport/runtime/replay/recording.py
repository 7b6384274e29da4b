"""A recorded run, and how it is played on other memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphport.ir import Array
from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.forking import RESULT
from graphport.runtime.kernels.recorder import Block, NativeCall
from graphport.runtime.kernels.stages import Stages
from graphport.runtime.plan import Plan, Step
from graphport.runtime.replay.arena import Lifetime, Moment, lay_out

_KEPT, _SCRATCH, _FIRST_INPUT = range(3)  # the regions of memory in a run


class _NotFinite(Exception):
    """A kernel has met numbers for which it takes another path."""


class _OtherShape(Exception):
    """A step's sizes depend on the data."""


class View(NamedTuple):
    """An array in a block."""

    block: Block
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


Value = View | Array  # an array is a constant


class _Place(NamedTuple):
    region: int
    offset: int


@dataclass
class Scene:
    """Native calls, the outputs that are ready after them, and then perhaps a step in Python."""

    calls: list[NativeCall] = field(default_factory=list)
    step: Step | None = None
    reads: list[Value] = field(default_factory=list)
    writes: list[View] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class _Calls:
    """Those of a scene, ready to be played on any memory."""

    def __init__(self, calls: Sequence[NativeCall], places: dict[Block, _Place]) -> None:
        count = threads.count()
        tasks: dict[int, list[list[np.ndarray]]] = {call.stage: [[] for _ in range(count)] for call in calls}
        pointers = []
        regions = []
        results = []
        start = 0
        for call in calls:
            tasks[call.stage][call.task].append(call.words)
            for word, block in call.pointers:
                call.words[word] += places[block].offset - block.address
                pointers.append(start + word)
                regions.append(places[block].region)
            results.append(start + RESULT)
            start += len(call.words)
        self._stages = Stages([task for stage in tasks.values() for task in stage], count)
        self._pointers = np.array(pointers, np.intp)
        self._regions = np.array(regions, np.intp)
        self._results = np.array(results, np.intp)

    def play(self, addresses: np.ndarray) -> None:
        words = self._stages.words.copy()
        words[self._pointers] += addresses[self._regions]
        self._stages.play(words)
        if words[self._results].view(np.float64).any():
            raise _NotFinite


class Recording:
    def __init__(self, scenes: list[Scene], inputs: list[Block], constants: list[Array], plan: Plan) -> None:
        self._scenes = scenes
        self._constants = constants  # that the calls point to
        self._plan = plan
        self._fits = True  # until a step gives another shape
        lifetimes = _lifetimes(scenes)
        for block in inputs:
            lifetimes.pop(block, None)
        outputs = [value for scene in scenes for value in scene.outputs.values()]
        kept = {value.block: None for value in outputs if isinstance(value, View) and value.block in lifetimes}
        layout = lay_out(lifetimes, kept)
        self.sizes = layout.kept_bytes, layout.scratch_bytes
        self._places = {block: _Place(region, 0) for region, block in enumerate(inputs, _FIRST_INPUT)}
        for block, offset in layout.offsets.items():
            is_scratch = block not in kept and offset >= layout.kept_bytes
            self._places[block] = _Place(_SCRATCH, offset - layout.kept_bytes) if is_scratch else _Place(_KEPT, offset)
        self._calls = [_Calls(scene.calls, self._places) if scene.calls else None for scene in scenes]
        for scene in scenes:
            scene.calls = []

    def stream(self, arrays: Sequence[Array]) -> Iterator[tuple[str, Array]]:
        """As the plan's, which takes over if this run turns out to differ from the recorded one."""
        given = set()
        if self._fits:
            try:
                for name, array in self.play(arrays):
                    given.add(name)
                    yield name, array
                return
            except _NotFinite:
                pass
            except _OtherShape:
                self._fits = False
        yield from ((name, array) for name, array in self._plan.step_by_step(arrays) if name not in given)

    def play(self, arrays: Sequence[Array]) -> Iterator[tuple[str, Array]]:
        kept_bytes, scratch_bytes = self.sizes
        scratch = memory.workspace(scratch_bytes, np.uint8)
        regions = [memory.workspace(kept_bytes, np.uint8), scratch, *arrays]
        addresses = np.array([region.ctypes.data for region in regions], np.intp)

        def array_of(value: Value) -> Array:
            if not isinstance(value, View):
                return value
            region, start = self._places[value.block]
            whole = regions[region] if region < _FIRST_INPUT else memory.span(regions[region])
            return np.ndarray(value.shape, value.dtype, whole, start + value.offset, value.strides)

        for scene, calls in zip(self._scenes, self._calls):
            if calls is not None:
                calls.play(addresses)
            for name, value in scene.outputs.items():
                is_own = isinstance(value, View) and name not in self._plan.shared
                yield name, array_of(value) if is_own else read_only(array_of(value))
            if scene.step is not None:
                for target, result in zip(scene.writes, scene.step.run(list(map(array_of, scene.reads)))):
                    if result.shape != target.shape:
                        raise _OtherShape
                    np.copyto(array_of(target), result)


def _lifetimes(scenes: Sequence[Scene]) -> dict[Block, Lifetime]:
    lifetimes: dict[Block, Lifetime] = {}
    moment = Moment(0, 0, 0)

    def note(blocks: Sequence[Block]) -> None:
        for block in blocks:
            first = lifetimes[block].first if block in lifetimes else moment
            lifetimes[block] = Lifetime(first, moment)

    for scene in scenes:
        stage = None
        for call in scene.calls:
            moment = Moment(moment.number + 1, moment.stage + (call.stage != stage), call.task)
            stage = call.stage
            note(call.blocks)
        moment = Moment(moment.number + 1, moment.stage + 1, 0)
        values = *scene.outputs.values(), *scene.reads, *scene.writes
        note([value.block for value in values if isinstance(value, View)])
    return lifetimes
