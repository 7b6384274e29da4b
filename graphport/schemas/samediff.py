"""The tables of a SameDiff file, as far as graphport reads them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphport.ir import Array
from graphport.schemas.flatbuffer import (
    BOOL,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    TEXT,
    Block,
    Choice,
    ListOf,
    Numbers,
    Table,
    slot,
)


@dataclass
class IntPair:
    """Names a tensor."""

    node: int = slot(INT32)
    output: int = slot(INT32)


@dataclass
class FlatArray:
    shape_buffer: tuple[int, ...] = slot(Numbers(INT64))
    buffer: Array = slot(Block(np.uint8))
    dtype: int = slot(INT8)
    byte_order: str = slot(Choice(("little", "big")))


@dataclass
class FlatVariable:
    id: IntPair | None = slot(Table(IntPair))
    name: str = slot(TEXT)
    dtype: int = slot(INT8)
    shape: tuple[int, ...] | None = slot(Numbers(INT64, default=None))
    array: FlatArray | None = slot(Table(FlatArray))
    kind: str = slot(Choice(("variable", "constant", "array", "placeholder")), 6)
    control_deps: list[str] = slot(ListOf(TEXT))


@dataclass
class FlatProperty:
    """A field of an op's Java class."""

    name: str = slot(TEXT)
    bools: tuple[bool, ...] = slot(Numbers(BOOL), 5)


@dataclass
class FlatNode:
    id: int = slot(INT32)
    name: str = slot(TEXT)
    op_number: int = slot(INT64, 3)
    properties: list[FlatProperty] = slot(ListOf(Table(FlatProperty)))
    inputs: list[IntPair] = slot(ListOf(Table(IntPair)), 6)
    floats: tuple[float, ...] = slot(Numbers(FLOAT64), 8)
    ints: tuple[int, ...] = slot(Numbers(INT64))
    bools: tuple[bool, ...] = slot(Numbers(BOOL))
    dimensions: tuple[int, ...] = slot(Numbers(INT32))
    output_names: list[str] = slot(ListOf(TEXT), 15)
    op_name: str = slot(TEXT)
    output_types: tuple[int, ...] = slot(Numbers(INT8))
    scalar: FlatArray | None = slot(Table(FlatArray))
    control_deps: list[str] = slot(ListOf(TEXT))
    variable_control_deps: list[str] = slot(ListOf(TEXT))


@dataclass
class Heading:
    """The field of a FlatGraph that tells its layout. Early files lack it, and number their nodes' fields otherwise."""

    placeholders: tuple[int, ...] | None = slot(Numbers(INT32, default=None), 5)


@dataclass
class FlatGraph:
    variables: list[FlatVariable] = slot(ListOf(Table(FlatVariable)), 1)
    nodes: list[FlatNode] = slot(ListOf(Table(FlatNode)))
    placeholders: list[str] = slot(ListOf(TEXT), 5)
