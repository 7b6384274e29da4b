"""Loops, branches, assertions, and the tensor arrays that TensorFlow's graphs bring."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.driver import Value, as_tensors, expect
from graphport.importer.program import Program
from graphport.importer.samediff.driver import RULES, SameDiffDriver
from graphport.ir import Tensor, concat, cond, constant, loop, op, stack, vector, zeros, zeros_like
from graphport.ir.rules import Static
from graphport.maths import indexing, reshaping
from graphport.maths.axes import index, scalar
from graphport.maths.checks import checked, non_negative
from graphport.schemas import nd4j

_MOST_ITEMS = 1 << 16


@dataclass(frozen=True)
class TensorArray:
    """While all indices are constants its items are kept apart, and may differ in shape. Then they are stacked."""

    size: Tensor  # as it was declared; it may have grown
    items: Mapping[int, Tensor] = field(default_factory=dict)
    stacked: Tensor | None = None

    @property
    def is_blank(self) -> bool:
        return self.stacked is None and not self.items

    def rows(self) -> Tensor:
        if self.stacked is not None:
            return self.stacked
        if not self.items:
            raise InvalidModel("it reads a tensor array to which nothing was written")
        gap = zeros_like(next(iter(self.items.values())))
        return stack([self.items.get(position, gap) for position in range(max(self.items) + 1)])

    def with_rows(self, positions: Tensor, rows: Tensor) -> TensorArray:
        positions = non_negative(positions.astype(np.int64), "a tensor array's indices")
        old = rows[:0] if self.is_blank else self.rows()
        length = op.Max(index(self.size), old.dim(0), concat([positions + 1, vector(0)]).max())
        # An array that a loop has yet to write to knows only its items' rank.
        old = old.reshape(old.dim(0), rows.dims(1))
        grown = concat([old, zeros([length - old.dim(0), rows.dims(1)], rows.dtype)])
        return TensorArray(self.size, stacked=indexing.scatter_rows(grown, positions, rows))


@RULES.on("identity", "_copy", "loop_cond", "next_iteration")
def identity(x: Value) -> Value:
    return x


@RULES.on("identity_n")
def identity_n(*tensors: Value) -> list[Value]:
    return list(tensors)


@RULES.on("stop_gradient")
def stop_gradient(x: Tensor) -> Tensor:
    return nd4j.stop_gradient(x)


@RULES.on("noop", "tensorarrayclosev3")
def nothing(*inputs: Value) -> Tensor:
    return constant(True)


@RULES.on("Assert", ignores=["ints"])
def assertion(ok: Tensor, *shown: Value) -> Tensor:
    return checked(constant(True), ok.astype(bool), "an assertion must hold")


@RULES.on("_if")
def conditional(predicate: Tensor, *values: Value, then: Program, otherwise: Program, driver: SameDiffDriver) -> Value:
    is_true = scalar(predicate).astype(bool)
    if is_true.const is not None:
        return driver.call(then if is_true.const else otherwise, *values)

    def branch(program: Program) -> list[Tensor]:
        results = driver.call(program, *values)
        if any(isinstance(result, TensorArray) for result in results):
            raise Unsupported("graphport cannot take a tensor array out of a branch")
        return as_tensors(results)

    return cond(is_true, lambda: branch(then), lambda: branch(otherwise))


@RULES.on("_while")
def while_loop(*values: Value, condition: Program, body: Program, driver: SameDiffDriver) -> list[Value]:
    first = values[: len(body.outputs)]
    captured = values[len(body.outputs) :]

    def goes_on(state: Sequence[Value]) -> Tensor:
        return scalar(driver.call_for_tensors(condition, *state, *captured)[0]).astype(bool)

    def as_values(tensors: Sequence[Tensor]) -> list[Value]:
        pairs = zip(first, tensors)
        return [TensorArray(old.size, stacked=new) if isinstance(old, TensorArray) else new for old, new in pairs]

    def iteration(i: Tensor, *state: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        following = driver.call(body, *as_values(state), *captured)
        return goes_on(following), [_as_tensor(value) for value in following], []

    start = list(first)
    blanks = [position for position, value in enumerate(first) if isinstance(value, TensorArray) and value.is_blank]
    if blanks:
        # Only a write tells what an array holds, so one iteration is traced for its types, and then dropped.
        written = driver.call(body, *values)
        for position in blanks:
            start[position] = _without_rows(_as_tensor(written[position]))
    return as_values(loop(iteration, [_as_tensor(value) for value in start], condition=goes_on(first)))


def _as_tensor(value: Value) -> Tensor:
    return value.rows() if isinstance(value, TensorArray) else expect(value, Tensor)


def _without_rows(like: Tensor) -> Tensor:
    return zeros([0, *(size if isinstance(size, int) else 0 for size in like.shape[1:])], like.dtype)


# The array itself travels as TensorFlow's "flow". The handle and ND4J's copies of constant indices are not needed.


@RULES.on("tensorarrayv3", ignores=["ints"])
def new_array(size: Tensor) -> list[TensorArray]:
    return [TensorArray(scalar(size))] * 2


@RULES.on("tensorarraywritev3", ignores=["ints"])
def write(handle: Value, position: Tensor, item: Tensor, array: TensorArray) -> TensorArray:
    if array.stacked is None and position.const is not None and 0 <= position.const.item() < _MOST_ITEMS:
        return replace(array, items={**array.items, position.const.item(): item})
    return array.with_rows(vector(position), item[None])


@RULES.on("tensorarrayreadv3", ignores=["ints"])
def read(handle: Value, position: Tensor, array: TensorArray) -> Tensor:
    if position.const is not None and position.const.item() in array.items:
        return array.items[position.const.item()]
    return indexing.gather(array.rows(), scalar(position))


@RULES.on("tensorarrayscatterv3", ignores=["ints"])
def scatter(handle: Value, positions: Tensor, rows: Tensor, array: TensorArray) -> TensorArray:
    return array.with_rows(positions, rows)


@RULES.on("tensorarraygatherv3", ignores=["ints"])
def gather(handle: Value, positions: Tensor, array: TensorArray) -> Tensor:
    return indexing.gather(array.rows(), positions)


@RULES.on("tensorarraysplitv3", ignores=["ints"])
def split(handle: Value, x: Tensor, lengths: Static[list[int]], array: TensorArray) -> TensorArray:
    parts = reshaping.split(x, vector(lengths), len(lengths), 0)
    return TensorArray(array.size, dict(enumerate(parts)))


@RULES.on("tensorarrayconcatv3", ignores=["ints"])
def concatenate(handle: Value, array: TensorArray) -> list[Tensor]:
    """The items joined along their first axis, and the length of each."""
    if array.stacked is None:
        items = [array.items[position] for position in range(len(array.items))]
        return [concat(items), vector([item.dim(0) for item in items])]
    rows = array.stacked
    return [rows.reshape(rows.dim(0) * rows.dim(1), rows.dims(2)), rows.dim(1).expand(rows.dim(0))]


@RULES.on("tensorarraysizev3")
def size(handle: Value, array: TensorArray) -> Tensor:
    written = constant(max(array.items, default=-1) + 1) if array.stacked is None else array.stacked.dim(0)
    return op.Max(index(array.size), written).astype(np.int32)
