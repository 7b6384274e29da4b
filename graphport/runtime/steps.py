"""How each engine runs its nodes. The result is always a function from a list of arrays to a list of arrays."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from graphport import backend
from graphport.errors import GraphportError, InvalidInput
from graphport.ir import Array, Graph, Tensor, values
from graphport.ir.own import OWN_OPS
from graphport.ir.proto import to_proto
from graphport.ir.rewrite import attributes_of
from graphport.maths.checks import failed_check
from graphport.runtime import direct, fusion
from graphport.runtime.binary import escaped, unescaped
from graphport.runtime.kernels import KERNELS, Kernel
from graphport.runtime.kernels.strided import contiguous
from graphport.runtime.schedule import ceiling_of

Arrays = Sequence[Array]
Run = Callable[[Arrays], Arrays]

_Item = TypeVar("_Item")
_UNWANTED = np.empty(0, np.float32)
_FUSED_LOOP = Kernel("fused.Loop")

_shape_checks = weakref.WeakValueDictionary[Hashable, Callable[..., None]]()


def segment(program: backend.Program, inputs: Sequence[str]) -> Run:
    def run(arrays: Arrays) -> Arrays:
        ordered = [contiguous(x) if isinstance(x, np.ndarray) else x for x in arrays]
        return program.run(dict(zip(inputs, ordered)))

    return run


def numpy(node: ir.Node) -> Run:
    function = direct.find(node) or direct.for_strings(node)
    attributes = attributes_of(node)
    dtype = Tensor(node.outputs[0]).dtype

    def run(arrays: Arrays) -> Arrays:
        results = function(*_with_gaps(node, arrays), **attributes)
        if results is None:
            raise ValueError("an integer is divided by zero")
        return [np.asarray(result, dtype) for result in _listed(results)]

    return _guarded(node, run)


def fused(first: ir.Node, program: fusion.Program) -> Run:
    loop = functools.cache(lambda: _FUSED_LOOP.run(program))  # so that Numba loads only once this step runs
    return _guarded(first, lambda arrays: loop()(arrays))


def standard_kernel(nodes: Sequence[ir.Node]) -> Run:
    """A node and those that its kernel absorbs. Takes the node's inputs, then an Add's bias or a Clip's bounds."""
    node = nodes[0]
    kernel = KERNELS[node.op_type]
    attributes = attributes_of(node)
    last = nodes[-1]
    if last.op_type in ("Relu", "Clip"):
        attributes["relu"] = True
    if last.op_type != "Clip":
        return _guarded(node, lambda arrays: [kernel.run(*arrays, **attributes)])
    attributes["ceiling"] = ceiling_of(last)
    return _guarded(node, lambda arrays: [kernel.run(*arrays[:-2], **attributes)])


def own_kernel(node: ir.Node, wanted: Sequence[bool]) -> Run:
    declared = OWN_OPS[node.op_type]
    kernel = KERNELS[node.op_type]
    attributes = declared.attributes(node)
    if kernel.selective:
        attributes["wanted"] = wanted
    check = _shape_check(node)

    def run(arrays: Arrays) -> Arrays:
        check(*[array.shape for array in arrays])
        results = _listed(kernel.run(*_with_gaps(node, arrays), **attributes))
        return [_UNWANTED if result is None else result for result in results]

    return _guarded(node, run)


def _shape_check(node: ir.Node) -> Callable[..., None]:
    """Kernels do not check bounds, so sizes that were unknown until now go through the op's own checks.

    That takes milliseconds, so the layers of a model that are alike share one check.
    """
    declared = OWN_OPS[node.op_type]
    dtypes = tuple(None if value is None else value.dtype for value in node.inputs)
    attributes = dict(node.attributes)

    @functools.lru_cache(maxsize=1024)
    def check(*shapes: tuple[int, ...]) -> None:
        remaining = map(ir.Shape, shapes)
        sized = [None if each is None else ir.Value(type=ir.TensorType(each), shape=next(remaining)) for each in dtypes]
        declared.infer(sized, attributes)

    return _shape_checks.setdefault((node.op_type, dtypes, repr(declared.attributes(node))), check)


def own_function(node: ir.Node) -> Run:
    """The function sees strings as bytes, as TensorFlow does."""
    declared = OWN_OPS[node.op_type]
    compute = declared.on_arrays
    assert compute is not None
    attributes = declared.attributes(node)

    def run(arrays: Arrays) -> Arrays:
        given = [unescaped(array) if array.dtype == values.STRING else array for array in arrays]
        results = map(np.asarray, _listed(compute(*_with_gaps(node, given), **attributes)))
        return [escaped(result) if result.dtype.kind in "OSU" else result for result in results]

    return _guarded(node, run)


def reference(node: ir.Node, alone: Graph) -> Run:
    """`alone` is a graph of this one node."""
    from onnx.reference import ReferenceEvaluator

    inputs = [port.name for port in alone.inputs]
    dtypes = [port.dtype for port in alone.outputs]
    evaluator = functools.cache(lambda: ReferenceEvaluator(to_proto(alone)[0]))

    def run(arrays: Arrays) -> Arrays:
        try:
            with np.errstate(all="ignore"):
                results: Arrays = evaluator().run(None, dict(zip(inputs, arrays)))  # type: ignore[assignment]
        except Exception as error:  # it raises whatever NumPy does
            message = f"ONNX's reference implementation failed: {error.__cause__ or error}"
            raise InvalidInput(message, op=node.op_type, node=node.name) from None
        return [result if dtype is None else np.asarray(result, dtype) for result, dtype in zip(results, dtypes)]

    return run


def branch(then: Run, otherwise: Run) -> Run:
    """Takes the condition, then the outer values that the branches read."""

    def run(arrays: Arrays) -> Arrays:
        condition, *outer = arrays
        return then(outer) if condition.all() else otherwise(outer)

    return run


def loop(node: ir.Node, body: Run) -> Run:
    """Takes the node's inputs, then the outer values that the body reads."""
    own_inputs = sum(value is not None for value in node.inputs)
    carried = len(node.inputs) - 2

    def run(arrays: Arrays) -> Arrays:
        trips, condition = _with_gaps(node, arrays[:own_inputs])[:2]
        state = arrays[own_inputs - carried : own_inputs]
        outer = arrays[own_inputs:]
        going = np.array(True) if condition is None else condition
        rows: list[Arrays] = []  # each iteration's part of the outputs that are stacked
        while going.all() and (trips is None or len(rows) < trips.item()):
            iteration = np.array(len(rows), np.int64)
            going, *results = body([iteration, going, *state, *outer])
            state = results[:carried]
            rows.append(results[carried:])
        if not rows:
            return [*state, *map(_nothing_stacked, node.outputs[carried:])]
        return [*state, *map(np.stack, zip(*rows))]

    return run


def _guarded(node: ir.Node, run: Run) -> Run:
    """Overflow is no fault, and what NumPy or a kernel refuses is the fault of the inputs."""
    quietly = np.errstate(all="ignore")(run)

    def guarded(arrays: Arrays) -> Arrays:
        try:
            return quietly(arrays)
        except (ValueError, IndexError, np.linalg.LinAlgError) as error:
            message = f"The model cannot run on these inputs: {error}"
            raise failed_check(node.name) or InvalidInput(message, op=node.op_type, node=node.name) from None
        except GraphportError as error:
            raise error.at(node.op_type, node.name) from None

    return guarded


def _nothing_stacked(value: ir.Value) -> Array:
    row = (values.shape_of(value) or ())[1:]
    sizes = [dim if isinstance(dim, int) else 0 for dim in row]
    dtype = None if value.dtype is None else value.dtype.numpy()
    return np.empty([0, *sizes], dtype)


def _with_gaps(node: ir.Node, given: Sequence[_Item]) -> Sequence[_Item | None]:
    """Put None back where the node leaves an input out."""
    if len(given) == len(node.inputs):
        return given
    remaining = iter(given)
    return [None if value is None else next(remaining) for value in node.inputs]


def _listed(results: Array | Arrays) -> Arrays:
    return results if isinstance(results, tuple | list) else [results]  # type: ignore[list-item]
