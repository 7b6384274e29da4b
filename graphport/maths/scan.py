"""ONNX's Scan as a Loop."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphport.ir import Tensor, loop
from graphport.ir.rewrite import replay


def scan(
    *inputs: Tensor,
    body: ir.Graph,
    num_scan_inputs: int,
    row: Callable[[Tensor, Tensor], Tensor] = operator.getitem,
    **layout: Sequence[int],
) -> list[Tensor]:
    """It has the op's signature. `row(x, i)` takes what an iteration sees of a scanned tensor."""

    def arranged(kind: str, tensors: Sequence[Tensor]) -> zip[tuple[Tensor, int, int]]:
        usual = [0] * len(tensors)
        return zip(tensors, layout.get(f"scan_{kind}_axes") or usual, layout.get(f"scan_{kind}_directions") or usual)

    count = len(inputs) - num_scan_inputs
    scanned = [_flipped(_moved(x, axis, 0), back) for x, axis, back in arranged("input", inputs[count:])]

    def step(i: Tensor, *state: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        results = replay(body, [*state, *(row(x, i) for x in scanned)])
        return None, results[:count], results[count:]

    last = loop(step, inputs[:count], trips=scanned[0].dim(0))
    return [*last[:count], *(_moved(_flipped(y, back), 0, axis) for y, axis, back in arranged("output", last[count:]))]


def _flipped(x: Tensor, flip: int) -> Tensor:
    return x[::-1] if flip else x


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    """`moveaxis`, which needs the rank only if something moves."""
    return x if source == destination else x.moveaxis(source, destination)
