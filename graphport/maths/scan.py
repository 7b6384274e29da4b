"""The IR's Scan as a Loop."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphport.ir import Iteration, Tensor, loop
from graphport.ir.rewrite import replay


def scan(
    *inputs: Tensor,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    row: Callable[[Tensor, Tensor], Tensor] = operator.getitem,
) -> list[Tensor]:
    """It has the op's signature. `row(x, i)` takes what an iteration sees of a scanned tensor."""
    states = len(inputs) - num_scan_inputs
    scanned = list(inputs[states:])
    for i, axis in enumerate(scan_input_axes):
        scanned[i] = _moved(scanned[i], axis, 0)
    scanned = _directed(scanned, scan_input_directions)

    def step(i: Tensor, *state: Tensor) -> Iteration:
        results = replay(body, [*state, *(row(x, i) for x in scanned)])
        return None, results[:states], results[states:]

    results = loop(step, inputs[:states], trips=scanned[0].dim(0))
    stacked = _directed(results[states:], scan_output_directions)
    for i, axis in enumerate(scan_output_axes):
        stacked[i] = _moved(stacked[i], 0, axis)
    return [*results[:states], *stacked]


def _directed(tensors: list[Tensor], directions: Sequence[int]) -> list[Tensor]:
    if not directions:
        return tensors
    return [x[::-1] if is_backward else x for x, is_backward in zip(tensors, directions)]


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    """`moveaxis`, which needs the rank only if something moves."""
    return x if source == destination else x.moveaxis(source, destination)
