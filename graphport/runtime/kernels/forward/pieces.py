"""Cuts a layer's result into pieces that fit in a core's cache, and that threads can share evenly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from graphport.runtime.kernels.matmul import Sizes

Box = tuple[slice, ...]  # with a start and a stop on every axis

CACHE = 384 << 10  # the bytes that a piece may fill, of a level-2 cache that holds weights too
RESIDENT = 256 << 10  # the bytes of weights that stay in that cache from one piece to the next
_WORTH_SHARING = 48 << 10  # bytes that a layer touches
_UNEVEN = 1.15  # the most that one thread gets, over its fair share


@dataclass(frozen=True)
class Appetite:
    """What a piece of a layer takes, with the layers that it pulls from. A row is all of the last axis."""

    row_bytes: float
    granules: Sizes  # for each axis but the last: pieces should start at multiples of it
    weight_bytes: int = 0
    least_rows: int = 1  # that repay what is done once for each piece, such as reading weights from memory
    column_granule: int | None = None  # if rows may be cut too
    overlaps: bool = False  # whether neighboring pieces pull some of the same inputs


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def sizes_of(box: Box) -> Sizes:
    return tuple(part.stop - part.start for part in box)


def pieces(shape: Sizes, appetite: Appetite, threads: int) -> list[Box]:
    *outer, width = shape
    rows = math.prod(outer)
    size = rows * appetite.row_bytes
    if size + appetite.weight_bytes < _WORTH_SHARING:
        return [whole(shape)]
    most = max(rows // appetite.least_rows, 1)
    count = min(math.ceil(size / CACHE), most)
    granule = appetite.column_granule
    # With few rows and many weights, it is better that each thread reads all rows than all weights.
    sharers = threads
    while granule is not None and (sharers > most or threads % sharers) and width // granule > threads // sharers:
        sharers -= 1
    count = math.ceil(count / sharers) * sharers
    columns = _even_parts(width, granule or width, math.ceil(threads / sharers))
    return [(*box, part) for box in _boxes(outer, appetite.granules, count, sharers) for part in columns]


def _boxes(shape: Sequence[int], granules: Sizes, count: int, threads: int) -> list[Box]:
    """About this many, cut along the outermost axes that allow it."""
    if count == 1 or not shape:
        return [whole(shape)]
    units = math.ceil(shape[0] / granules[0])
    is_even = math.ceil(units / threads) * threads <= _UNEVEN * units
    if len(shape) == 1 or (units >= count and is_even):
        return [(part, *whole(shape[1:])) for part in _even_parts(shape[0], granules[0], count)]
    inner_threads = 1 if is_even else threads // math.gcd(units, threads)
    inner_count = math.ceil(count / units / inner_threads) * inner_threads
    inner = _boxes(shape[1:], granules[1:], inner_count, inner_threads)
    return [(part, *box) for part in _even_parts(shape[0], granules[0], units) for box in inner]


def _even_parts(size: int, granule: int, most: int) -> list[slice]:
    units = math.ceil(size / granule)
    count = min(most, units)
    edges = [min(math.ceil(units * part / count) * granule, size) for part in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]
