"""The run that is recorded: tells what each step needs when the run is played again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from graphport.ir import Array
from graphport.runtime.engines import Engine
from graphport.runtime.kernels import memory
from graphport.runtime.kernels.native_moves import move
from graphport.runtime.kernels.recorder import Block, Recorder, recording
from graphport.runtime.plan import Plan, Step, is_plain
from graphport.runtime.replay.recording import Recording, Scene, Value, View, read_only

_OURS = (Engine.KERNEL, Engine.FUSED, Engine.NUMPY)


class Take:
    def __init__(self, plan: Plan, arrays: Sequence[Array]) -> None:
        self._plan = plan
        self._recorder = Recorder(move)
        self._scenes = [Scene()]
        self._can_be_played = True
        self._inputs: list[Block] = []
        self._live = dict(plan.constants)
        self._outputs: dict[str, Array] = {}
        for name, array in zip(plan.inputs, arrays):
            whole = memory.span(array)  # an owner of its own, even if inputs share memory
            self._inputs.append(self._recorder.add_block(whole, whole.nbytes))
            self._can_be_played &= min(array.strides, default=0) >= 0  # so that it starts where its memory does
            self._live[name] = _laid_out_like(array, whole)
            self._live[name].flags.writeable = array.flags.writeable
        self._note_outputs(plan.passed_through)
        for step in plan.steps:
            self._live.update(zip(step.outputs, self._run(step, [self._live[name] for name in step.inputs])))
            self._note_outputs([name for name in step.outputs if name in plan.outputs])
            for name in step.release:
                del self._live[name]

    def outputs(self) -> Iterator[tuple[str, Array]]:
        while self._outputs:
            name = next(iter(self._outputs))
            yield name, self._outputs.pop(name)

    def recording(self) -> Recording | None:
        if not self._can_be_played:
            return None
        constants = list(self._recorder.constants.values())
        recorded = Recording(self._scenes, self._inputs, constants, self._plan)
        return recorded if max(recorded.sizes) <= memory.POOL_LIMIT else None

    def _run(self, step: Step, arrays: list[Array]) -> Sequence[Array]:
        self._can_be_played &= all(isinstance(array, np.ndarray) for array in arrays)
        if not self._can_be_played:
            return step.run(arrays)
        reads = [self._value(array) for array in arrays]
        varying = [index for index, value in enumerate(reads) if isinstance(value, View)]
        is_repeatable = step.engine in (*_OURS, Engine.ONNXRUNTIME) and not step.is_random
        if is_repeatable and not (varying and step.reads_values):
            return step.run(arrays)
        # Integers may be sizes or indices, unless they are what NumPy makes a view of.
        controls = [index for index in varying if index or step.engine is not Engine.NUMPY]
        if step.engine not in _OURS or any(arrays[index].dtype.kind in "iu" for index in controls):
            return self._left_to_python(step, reads, step.run(arrays))

        recorder = self._recorder
        recorder.is_spoiled = False
        with recording(recorder):
            results = step.run(arrays)
        calls, recorder.calls = recorder.calls, []
        is_all_noted = all(recorder.block_of(result) or recorder.is_constant(result) for result in results)
        if recorder.is_spoiled or not is_all_noted:
            return self._left_to_python(step, reads, results)
        self._scenes[-1].calls += calls
        return results

    def _left_to_python(self, step: Step, reads: list[Value], results: Sequence[Array]) -> Sequence[Array]:
        """Its results are copied to where the calls expect them."""
        if not all(map(is_plain, results)):
            self._can_be_played = False
            return results
        scene = self._scenes[-1]
        scene.step = step
        scene.reads = reads
        copies = []
        for result in results:
            whole = memory.empty(memory.span(result).size, result.dtype)
            self._recorder.allocated(whole)
            copies.append(_laid_out_like(result, whole))
            np.copyto(copies[-1], result)
            view = self._value(copies[-1])
            assert isinstance(view, View)
            scene.writes.append(view)
        self._scenes.append(Scene())
        return copies

    def _note_outputs(self, names: Sequence[str]) -> None:
        for name in names:
            array = self._live[name]
            self._can_be_played &= isinstance(array, np.ndarray)
            if not self._can_be_played:
                self._outputs[name] = self._plan.lent(name, array)
                continue
            value = self._value(array)
            self._outputs[name] = read_only(array) if value is array else self._plan.lent(name, array)
            self._scenes[-1].outputs[name] = value
            if not array.ndim:  # such as a loss, on seeing which the caller may want no more
                self._scenes.append(Scene())

    def _value(self, array: Array) -> Value:
        block = self._recorder.block_of(array)
        if block is None:
            self._recorder.keep(array)
            return array
        offset = array.ctypes.data - block.address if array.size else 0
        return View(block, offset, array.shape, array.strides, array.dtype)


def _laid_out_like(array: Array, whole: Array) -> Array:
    """A view of `whole`, which is as long as the array's span."""
    offset = array.ctypes.data - memory.span(array).ctypes.data
    return np.ndarray(array.shape, array.dtype, whole, offset, array.strides)
