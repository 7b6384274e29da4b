"""Branches, loops and calls; variables and tables. `programs` has made their resources plain inputs and outputs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.dataflow import input_with_default
from graphport.importer.driver import Value, expect
from graphport.importer.program import Program
from graphport.importer.tflite.driver import RULES, Slot, TFLiteDriver
from graphport.importer.tflite.loops import import_loop
from graphport.ir import Array, Tensor, cond, constant
from graphport.ir.rules import Static
from graphport.maths.axes import scalar
from graphport.maths.tables import Entries, lookup


@RULES.on("IF")
def if_(condition: Tensor, *inputs: Value, driver: TFLiteDriver, **branches: Program) -> list[Tensor]:
    then = partial(driver.call_for_tensors, branches["then"], *inputs)
    otherwise = partial(driver.call_for_tensors, branches["else"], *inputs)
    return cond(scalar(condition), then, otherwise)


@RULES.on("STABLEHLO_CASE")
def case(index: Tensor, *inputs: Value, branch: Sequence[Program], driver: TFLiteDriver) -> list[Tensor]:
    """An index out of range takes the last branch."""
    index = scalar(index)

    def among(first: int, end: int) -> list[Tensor]:
        middle = (first + end) // 2
        if middle == first:
            return driver.call_for_tensors(branch[first], *inputs)
        return cond((index >= 0) & (index < middle), partial(among, first, middle), partial(among, middle, end))

    return among(0, len(branch))


@RULES.on("WHILE", "STABLEHLO_WHILE")
def while_(*inputs: Value, cond: Program, body: Program, driver: TFLiteDriver) -> list[Value]:
    return import_loop(driver, cond, body, inputs)


@RULES.on("STABLEHLO_COMPOSITE", "_CALL", ignores=["name", "version", "composite_attributes*"])
def call(*inputs: Value, decomposition: Program, driver: TFLiteDriver) -> list[Value]:
    """A composite's name and attributes only let a runtime use a kernel of its own for the same result."""
    return driver.call(decomposition, *inputs)


@RULES.on("_RESOURCE")
def resource(
    initial: Value, *, name: str, holds: Slot | None, changes: bool, starts_at_zero: bool, driver: TFLiteDriver
) -> Value:
    """What a variable or table holds as a run begins. A variable that changes, or is never set up, is an input."""
    if initial is not None and not changes:
        return initial
    if holds is None or holds.dtype is None:
        raise Unsupported(f"{name!r} is a table or list that is never filled, or that changes as the model runs")
    if initial is not None:
        first = expect(initial, Tensor).known
        if first is None:
            raise Unsupported(f"the first value of the variable {name!r} is computed, not stored")
        return input_with_default(driver.builder, f"{name}_in", first)
    if not starts_at_zero:
        return driver.builder.input(f"{name}_in", holds.dtype, holds.shape)
    zero = 0 if holds.quantization is None else holds.quantization.zero_point
    return input_with_default(driver.builder, f"{name}_in", np.full(holds.shape, zero, holds.dtype))  # type: ignore[arg-type]


@RULES.on("READ_VARIABLE", "ASSIGN_VARIABLE")
def same_contents(x: Tensor) -> Tensor:
    return x


@RULES.on("HASHTABLE_IMPORT")
def table(keys: Static[Array], values: Static[Array]) -> Entries:
    """Of equal keys, the first stays."""
    if keys.shape != values.shape:
        raise InvalidModel(f"it has {keys.size} keys for {values.size} values")
    _, first = np.unique(keys, return_index=True)
    return Entries(keys.ravel()[first], values.ravel()[first])


@RULES.on("HASHTABLE_FIND")
def find(entries: Entries, keys: Tensor, default: Tensor) -> Tensor:
    return lookup(entries, keys, scalar(default))


@RULES.on("HASHTABLE_SIZE")
def size(entries: Entries) -> Tensor:
    return constant([len(entries.keys)], np.int64)
