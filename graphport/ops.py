"""Everyday ops and ND4J's. On NumPy arrays each computes at once; on a `GraphBuilder`'s tensors it adds a node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphport.errors import InvalidInput
from graphport.ir import Array, Graph, GraphBuilder, Tensor
from graphport.ir.own import OWN_OPS, OwnOp, check_call
from graphport.ir.rewrite import as_list
from graphport.ir.tensor import builder_of, constant
from graphport.maths import activations, everyday
from graphport.runtime.engines import own_kernel
from graphport.runtime.kernels import KERNELS
from graphport.runtime.session import Session
from graphport.schemas import nd4j

Op = Callable[..., Any]  # gives tensors for tensors and arrays for arrays, one or a tuple of them
_Operand = Tensor | ArrayLike | None
_ArrayType = tuple[np.dtype, tuple[int, ...]]
_Attributes = tuple[tuple[str, Hashable], ...]


def _eager(symbolic: Op) -> Op:
    @functools.wraps(symbolic, updated=())
    def call(*inputs: _Operand, **attributes: object) -> object:
        if Tensor in map(type, inputs):
            return _add_node(symbolic, inputs, attributes)
        arrays = [None if x is None else np.asarray(x) for x in inputs]
        types = tuple([None if x is None else (x.dtype, x.shape) for x in arrays])
        frozen = tuple(zip(attributes, map(_hashable, attributes.values())))
        return _specialized(symbolic, types, frozen)(*arrays)

    return call


def _add_node(symbolic: Op, inputs: Sequence[_Operand], attributes: dict[str, object]) -> object:
    check_call(symbolic, inputs, attributes)
    with builder_of(inputs):
        tensors = [x if x is None or isinstance(x, Tensor) else constant(x) for x in inputs]
        return symbolic(*tensors, **attributes)


@functools.lru_cache(maxsize=32)
def _specialized(symbolic: Op, types: tuple[_ArrayType | None, ...], attributes: _Attributes) -> Op:
    """The function that computes an op on arrays of these types, once its checks have passed on them."""
    check_call(symbolic, types, dict(attributes))
    with GraphBuilder() as builder:
        inputs = [None if type is None else builder.input(f"input {i}", *type) for i, type in enumerate(types)]
        results = symbolic(*inputs, **dict(attributes))
    graph = builder.build({f"output {i}": tensor for i, tensor in enumerate(as_list(results))})
    return _bare_kernel(graph) or _through_session(graph, has_one_output=isinstance(results, Tensor))


def _bare_kernel(graph: Graph) -> Op | None:
    """A one-pass kernel can be quicker than a `Session`'s bookkeeping, so it is called without one."""
    node = graph.model.graph[0]
    kernel = own_kernel(node)
    if kernel is None or not kernel.standalone:
        return None
    attributes = OWN_OPS[node.op_type].attributes(node)
    shapes = [port.shape for port in graph.inputs]
    if not kernel.worthwhile(*shapes, **attributes):
        return None
    return functools.partial(kernel.run, **attributes)


def _through_session(graph: Graph, has_one_output: bool) -> Op:
    session = Session(graph)

    def run(*arrays: Array | None) -> Array | tuple[Array, ...]:
        feeds = {f"input {i}": array for i, array in enumerate(arrays) if array is not None}
        outputs = tuple(session.run(feeds).values())
        return outputs[0] if has_one_output else outputs

    return run


def _hashable(value: object) -> Hashable:
    if type(value) in (int, float, str, bool):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value


relu = _eager(everyday.relu)
relu6 = _eager(activations.relu6)
leaky_relu = _eager(everyday.leaky_relu)
gelu = _eager(everyday.gelu)
silu = _eager(activations.swish)
sigmoid = _eager(everyday.sigmoid)
tanh = _eager(everyday.tanh)
softmax = _eager(everyday.softmax)
log_softmax = _eager(everyday.log_softmax)
argmax = _eager(everyday.argmax)
_concat = _eager(everyday.concat)
_resize = _eager(everyday.resize)

lrn = _eager(nd4j.lrn)
lrn_bp = _eager(nd4j.lrn_bp)
conv3dnew = _eager(nd4j.conv3dnew)
conv3dnew_bp = _eager(nd4j.conv3dnew_bp)
squaredsubtract = _eager(nd4j.squaredsubtract)
squaredsubtract_bp = _eager(nd4j.squaredsubtract_bp)
cube = _eager(nd4j.cube)
cube_bp = _eager(nd4j.cube_bp)
gradientbackwards = _eager(nd4j.gradientbackwards)
_cubederivative = _eager(nd4j.cubederivative)


def concat(parts: Sequence[_Operand], axis: int = 0) -> Any:
    return _concat(*parts, axis=axis)


def resize(x: _Operand, size: Sequence[int], mode: str = "linear", *, channels_last: bool = False) -> Any:
    """A batch of images at another size. `mode` is "nearest", "linear" or "cubic"."""
    return _resize(x, size=size, mode=mode, channels_last=channels_last)


def cubederivative(*inputs: _Operand, out: Array | None = None) -> Any:
    """3x², the derivative of `cube`. The result goes into `out` if that is given, which may be `x` itself."""
    if out is None or len(inputs) != 1:
        return _cubederivative(*inputs)
    (x,) = inputs
    if not (isinstance(x, np.ndarray) and isinstance(out, np.ndarray) and out.flags.writeable):
        raise InvalidInput("out= needs x to be an array, and out one that can be written to")
    if out.dtype != x.dtype or out.shape != x.shape:
        raise InvalidInput(f"out must be {x.dtype}{list(x.shape)} like x, not {out.dtype}{list(out.shape)}")
    kernel = KERNELS["cubederivative"]
    if x.dtype in (np.float32, np.float64) and kernel.worthwhile(x.shape):
        return kernel.run(x, out=out)
    out[...] = _cubederivative(x)
    return out


def __getattr__(name: str) -> Op:
    """The rest of the backprop family."""
    declared = OWN_OPS.get(name)
    if not (isinstance(declared, OwnOp) and declared.backprop):
        raise AttributeError(f"graphport.ops has no op {name!r}")
    return _eager(declared)
