"""Notes the native calls that kernels make, so that `runtime.replay` can make them again on other memory.

For that, a kernel's Python code takes its arrays from `memory.empty`, and changes them only through `fork` and `moves`.
Any other array of data that it hands to a call spoils the recording of its step, unless it is marked as `constant`.
Tables of offsets must follow from shapes alone.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(eq=False)
class Block:
    """Memory that lies somewhere else in each run."""

    address: int  # while it is recorded
    size: int
    listed: Sequence[Block] = ()  # if it is a table of addresses, the blocks that those lie in


class Pointer(NamedTuple):
    word: int  # of a call
    block: Block


class NativeCall(NamedTuple):
    words: np.ndarray
    pointers: list[Pointer]
    blocks: list[Block]  # all that it reads or writes
    stage: int
    task: int  # tasks of one stage run at the same time


class Recorder:
    def __init__(self, move: Callable[[np.ufunc | None, np.ndarray, np.ndarray], None]) -> None:
        self.move = move  # does in a native call what `moves` is asked to
        self.calls: list[NativeCall] = []
        self.constants: dict[int, np.ndarray] = {}  # by identity
        self.is_spoiled = False
        self._stage = 0
        self._task: int | None = None
        self._blocks: dict[int, tuple[weakref.ref[np.ndarray], Block]] = {}  # by the identity of their owners

    def add_block(self, owner: np.ndarray, size: int) -> Block:
        block = Block(owner.ctypes.data, size)
        self._blocks[id(owner)] = weakref.ref(owner), block
        return block

    def allocated(self, array: np.ndarray) -> None:
        self.add_block(_root(array), array.nbytes)

    def block_of(self, array: np.ndarray) -> Block | None:
        for owner in _owners(array):
            reference, block = self._blocks.get(id(owner), (None, None))
            if reference is not None and reference() is owner:
                return block
        return None

    def join(self, table: np.ndarray, arrays: Iterable[np.ndarray]) -> None:
        """Note that a call which is given this table uses these arrays."""
        block = self.block_of(table)
        assert block is not None
        block.listed = list(filter(None, map(self.block_of, arrays)))

    def keep(self, array: np.ndarray) -> None:
        root = _root(array)
        self.constants[id(root)] = root

    def is_constant(self, array: np.ndarray) -> bool:
        return not array.size or id(_root(array)) in self.constants

    def add_call(self, words: np.ndarray, arguments: Iterable[object]) -> None:
        """`arguments` hold every array whose address is among the words."""
        blocks: dict[int, Block | None] = {}
        for array in arrays_in(arguments):
            block = self.block_of(array)
            if block is None and array.dtype == np.intp:
                self.keep(array)
            is_unknown = block is None and not self.is_constant(array)
            is_ambiguous = blocks.setdefault(array.ctypes.data, block) is not block  # one array was fed twice
            self.is_spoiled |= is_unknown or is_ambiguous
        pointed_at = map(blocks.get, words.tolist())
        pointers = [Pointer(word, block) for word, block in enumerate(pointed_at) if block is not None]
        used = [block for block in blocks.values() if block is not None]
        used += [listed for block in used for listed in block.listed]
        if self._task is None:
            self._stage += 1
        self.calls.append(NativeCall(words, pointers, used, self._stage, self._task or 0))

    def in_parallel(self, count: int) -> Iterator[int]:
        """Numbers of tasks. The calls that are added in the meantime belong to each."""
        self._stage += 1
        try:
            for task in range(count):
                self._task = task
                yield task
        finally:
            self._task = None


_current = ContextVar[Recorder | None]("recorder", default=None)
current = _current.get


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    token = _current.set(recorder)
    try:
        yield
    finally:
        _current.reset(token)


def constant(array: np.ndarray) -> np.ndarray:
    """Mark an array that is the same in every run, and that no call writes to."""
    if recorder := current():
        recorder.keep(array)
    return array


def _owners(array: np.ndarray) -> Iterator[np.ndarray]:
    """The array, the one that it is a view of, and so on."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        yield owner
        owner = getattr(owner.base, "owner", owner.base)  # see `memory.span`


def _root(array: np.ndarray) -> np.ndarray:
    *_, root = _owners(array)
    return root


def arrays_in(arguments: Iterable[object]) -> Iterator[np.ndarray]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from arrays_in(argument)
        elif isinstance(argument, np.ndarray) and argument.size:
            yield argument
