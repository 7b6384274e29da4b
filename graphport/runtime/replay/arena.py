"""Finds room for the blocks of a recorded run, so that those which are never needed at once share memory."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels.memory import ALIGNMENT, round_up
from graphport.runtime.kernels.recorder import Block


class Moment(NamedTuple):
    """When a call is made. Calls are numbered in order, and only the tasks of one stage run at the same time."""

    number: int
    stage: int
    task: int


class Lifetime(NamedTuple):
    first: Moment
    last: Moment


@dataclass(frozen=True)
class Layout:
    """Offsets in two pieces of memory, counted as if the second followed the first. The caller keeps the first."""

    offsets: dict[Block, int]
    kept_bytes: int
    scratch_bytes: int


def lay_out(lifetimes: Mapping[Block, Lifetime], kept: Collection[Block]) -> Layout:
    """The `kept` blocks last beyond the run, but others may use their room before they begin."""
    others = sorted((block for block in lifetimes if block not in kept), key=lambda block: -block.size)
    blocks = [*kept, *others]
    sizes = np.array([round_up(block.size, ALIGNMENT) for block in blocks], np.int64)
    starts = np.cumsum(sizes) - sizes
    kept_bytes = int(sizes[: len(kept)].sum())

    moments = np.array([lifetimes[block] for block in blocks], np.int64).reshape(-1, 2, 3)
    moments[: len(kept), 1] = np.iinfo(np.int64).max
    numbers, stages, tasks = moments.transpose(2, 1, 0)  # each has the blocks' first calls, and then their last
    is_in_one_task = (stages[0] == stages[1]) & (tasks[0] == tasks[1])
    for new in range(len(kept), len(blocks)):
        meets = (stages[0, :new] <= stages[1, new]) & (stages[0, new] <= stages[1, :new])
        if is_in_one_task[new]:
            takes_turns = (numbers[1, :new] < numbers[0, new]) | (numbers[1, new] < numbers[0, :new])
            meets &= ~(is_in_one_task[:new] & (tasks[0, :new] == tasks[0, new]) & takes_turns)
        starts[new] = _first_gap(starts[:new][meets], sizes[:new][meets], sizes[new], border=kept_bytes)
    end = int((starts + sizes).max(initial=0))
    return Layout(dict(zip(blocks, starts.tolist())), kept_bytes, end - kept_bytes)


def _first_gap(starts: np.ndarray, sizes: np.ndarray, size: int, border: int) -> int:
    """The lowest offset at which this size fits between others, without crossing the border."""
    starts = np.append(starts, border)
    order = np.argsort(starts)
    ends = np.maximum.accumulate((starts + np.append(sizes, 0))[order])
    candidates = np.append(0, ends)
    fits = np.append(starts[order] - candidates[:-1] >= size, True)
    return int(candidates[fits.argmax()])
