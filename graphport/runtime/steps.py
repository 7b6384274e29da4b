"""The ways in which a part of a graph can be run. A step maps a list of arrays to a list of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport import backend
from graphport.errors import GraphportError, InvalidInput
from graphport.ir import Graph, Tensor, values
from graphport.ir.own import own
from graphport.ir.proto import to_proto
from graphport.ir.rewrite import attributes_of
from graphport.maths.checks import failed_check
from graphport.runtime import direct, fusion, kernels
from graphport.runtime.feeds import as_text
from graphport.runtime.kernels import Kernel
from graphport.runtime.kernels.strided import contiguous

Run = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass
class Step:
    label: str
    inputs: list[str]
    outputs: list[str]
    run: Run
    release: list[str] = field(default_factory=list)  # what no later step needs


def segment(program: backend.Program, inputs: Sequence[str]) -> Run:
    return lambda arrays: program.run(
        {k: contiguous(x) if isinstance(x, np.ndarray) else x for k, x in zip(inputs, arrays)}
    )


def numpy(node: ir.Node) -> Run:
    function = direct.find(node)
    attributes = attributes_of(node)
    dtype = Tensor(node.outputs[0]).dtype
    assert function is not None

    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        if (results := function(*_with_gaps(node, arrays), **attributes)) is None:
            raise ValueError("an integer is divided by zero")
        return [np.asarray(result, dtype) for result in _listed(results)]

    return _guarded(node, run)


def fused(first: ir.Node, program: fusion.Program) -> Run:
    loop = functools.cache(lambda: Kernel("fused.Loop").run(program))
    return _guarded(first, lambda arrays: loop()(arrays))


def layer(nodes: Sequence[ir.Node]) -> Run:
    """A standard op on its kernel. Takes the node's inputs, then the bias of an Add among the nodes that follow."""
    node = nodes[0]
    found = Kernel(f"layers.{nodes[0].op_type}")
    attributes = attributes_of(node) | ({"relu": True} if nodes[-1].op_type == "Relu" else {})
    return _guarded(node, lambda arrays: [found.run(*arrays, **attributes)])


def kernel(node: ir.Node, wanted: Sequence[bool]) -> Run:
    """An own op on its kernel."""
    declared = own(node)
    found = kernels.find(node.op_type)
    assert declared is not None and found is not None
    attributes = declared.attributes(node) | ({"wanted": wanted} if found.selective else {})

    @functools.lru_cache(maxsize=1024)
    def check(shapes: tuple[tuple[int, ...], ...]) -> None:
        """Kernels do not check bounds, so sizes that were unknown until now go through the op's own checks."""
        given = [
            ir.Value(type=v.type, shape=ir.Shape(s), const_value=v.const_value)
            for v, s in zip(filter(None, node.inputs), shapes)
        ]
        declared.infer(_with_gaps(node, given), node.attributes)

    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        check(tuple(array.shape for array in arrays))
        return _listed(found.run(*_with_gaps(node, arrays), **attributes))

    return _guarded(node, run)


def native(node: ir.Node) -> Run:
    """An op that only its own function computes. It sees strings as bytes, as TensorFlow does."""
    declared = own(node)
    assert declared is not None and declared.compute is not None
    compute = declared.compute
    attributes = declared.attributes(node)

    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        given = [values.as_bytes(array) if array.dtype == object else array for array in arrays]
        results = [np.asarray(result) for result in _listed(compute(*_with_gaps(node, given), **attributes))]
        return [as_text(result) if result.dtype.kind in "OSU" else result for result in results]

    return _guarded(node, run)


def reference(node: ir.Node, alone: Graph) -> Run:
    """ONNX's reference implementation, for a node that onnxruntime has no kernel for."""
    from onnx.reference import ReferenceEvaluator

    inputs = [port.name for port in alone.inputs]
    evaluator = functools.cache(lambda: ReferenceEvaluator(to_proto(alone)[0]))

    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        try:
            with np.errstate(all="ignore"):
                results = evaluator().run(None, dict(zip(inputs, arrays)))
        except Exception as error:  # it raises whatever NumPy does
            cause = error.__cause__ or error
            raise InvalidInput(
                f"ONNX's reference implementation failed: {cause}", op=node.op_type, node=node.name
            ) from None
        return [
            result if port.dtype is None else np.asarray(result, port.dtype)
            for result, port in zip(results, alone.outputs)
        ]

    return run


def branch(then: Run, otherwise: Run) -> Run:
    """Takes the condition, then the outer values that the branches read."""
    return lambda arrays: (then if arrays[0].all() else otherwise)(arrays[1:])


def loop(node: ir.Node, body: Run) -> Run:
    """Takes the node's inputs, then the outer values that the body reads."""
    count = sum(value is not None for value in node.inputs)
    states = len(node.inputs) - 2

    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        trips, going, *state = _with_gaps(node, arrays[:count])
        going = np.array(True) if going is None else going
        rows = list[Sequence[Any]]()
        while going.all() and (trips is None or len(rows) < trips.item()):
            going, *results = body([np.array(len(rows), np.int64), going, *state, *arrays[count:]])
            state = results[:states]
            rows.append(results[states:])
        if not rows:
            return [*state, *map(_nothing_stacked, node.outputs[states:])]
        return [*state, *map(np.stack, zip(*rows))]

    return run


def _guarded(node: ir.Node, run: Run) -> Run:
    """Overflow is no fault, and what NumPy or a kernel refuses is the fault of the inputs."""
    quietly = np.errstate(all="ignore")(run)

    def guarded(arrays: Sequence[Any]) -> Sequence[Any]:
        try:
            return quietly(arrays)
        except (ValueError, IndexError, np.linalg.LinAlgError) as error:
            message = f"The model cannot run on these inputs: {error}"
            raise failed_check(node.name) or InvalidInput(message, op=node.op_type, node=node.name) from None
        except GraphportError as error:
            raise error.at(node.op_type, node.name) from None

    return guarded


def _nothing_stacked(value: ir.Value) -> Any:
    shape = [dim if isinstance(dim, int) else 0 for dim in (values.shape_of(value) or ())[1:]]
    return np.empty([0, *shape], value.dtype and value.dtype.numpy())


def _with_gaps(node: ir.Node, given: Sequence[Any]) -> Sequence[Any]:
    """Put None back where the node leaves an input out."""
    if len(given) == len(node.inputs):
        return given
    remaining = iter(given)
    return [value and next(remaining) for value in node.inputs]


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else [results]
