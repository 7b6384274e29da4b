"""ND4J's ops. On NumPy arrays each computes at once; on the tensors of a `GraphBuilder` it adds a node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Array, Graph, GraphBuilder, Tensor
from graphport.ir.own import OWN_OPS, OwnOp, check_call, own
from graphport.ir.rewrite import as_list
from graphport.ir.tensor import builder_of, constant
from graphport.runtime import kernels
from graphport.runtime.schedule import has_own_kernel
from graphport.runtime.session import Session
from graphport.schemas import nd4j

_Spec = tuple[np.dtype[Any], tuple[int, ...]] | None


def _eager(symbolic: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(symbolic, updated=())
    def call(*inputs: Any, **attributes: Any) -> Any:
        if Tensor in map(type, inputs):
            check_call(symbolic, inputs, attributes)
            with builder_of(inputs):
                tensors = (x if x is None or isinstance(x, Tensor) else constant(x) for x in inputs)
                return symbolic(*tensors, **attributes)
        arrays = [None if x is None else np.asarray(x) for x in inputs]
        specs = tuple(None if x is None else (x.dtype, x.shape) for x in arrays)
        return _checked(symbolic, specs, tuple((k, _hashable(v)) for k, v in attributes.items()))(*arrays)

    return call


@functools.lru_cache(maxsize=32)
def _checked(
    symbolic: Callable[..., Any], specs: tuple[_Spec, ...], attributes: tuple[tuple[str, Any], ...]
) -> Callable[..., Any]:
    """The function that computes an op on arrays of these types, once its checks have passed on them."""
    check_call(symbolic, specs, dict(attributes))
    with GraphBuilder() as builder:
        inputs = [spec and builder.input(f"input {i}", *spec) for i, spec in enumerate(specs)]
        results = symbolic(*inputs, **dict(attributes))
    graph = builder.build({f"output {i}": tensor for i, tensor in enumerate(as_list(results))})
    if direct := _direct_kernel(graph):
        return direct
    session = Session(graph)

    def run(*arrays: Array | None) -> Any:
        outputs = session.run({f"input {i}": x for i, x in enumerate(arrays) if x is not None}).values()
        return next(iter(outputs)) if isinstance(results, Tensor) else tuple(outputs)

    return run


def _direct_kernel(graph: Graph) -> Callable[..., Any] | None:
    """A one-pass kernel can be quicker than a `Session`'s bookkeeping, so it is called without one."""
    node = graph.model.graph[0]
    declared = own(node)
    kernel = kernels.find(node.op_type)
    if declared is None or kernel is None or not (kernel.standalone and has_own_kernel(node)):
        return None
    attributes = declared.attributes(node)
    shapes = [port.shape for port in graph.inputs]
    return functools.partial(kernel.run, **attributes) if kernel.worthwhile(*shapes, **attributes) else None


def _hashable(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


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


def cubederivative(*inputs: Any, out: Array | None = None) -> Any:
    """3x², the derivative of `cube`. The result goes into `out` if that is given, which may be `x` itself."""
    if out is None or len(inputs) != 1:
        return _cubederivative(*inputs)
    (x,) = inputs
    if not (isinstance(x, np.ndarray) and isinstance(out, np.ndarray) and out.flags.writeable):
        raise InvalidInput("out= needs x to be an array, and out one that can be written to")
    if (out.dtype, out.shape) != (x.dtype, x.shape):
        raise InvalidInput(f"out must be {x.dtype}{list(x.shape)} like x, not {out.dtype}{list(out.shape)}")
    kernel = kernels.find("cubederivative")
    if kernel is not None and x.dtype in (np.float32, np.float64) and kernel.worthwhile(x.shape):
        return kernel.run(x, out=out)
    out[...] = _cubederivative(x)
    return out


def __getattr__(name: str) -> Callable[..., Any]:
    """The rest of the backprop family."""
    declared = OWN_OPS.get(name)
    if not (isinstance(declared, OwnOp) and declared.backprop):
        raise AttributeError(f"graphport.ops has no op {name!r}")
    return _eager(declared)
