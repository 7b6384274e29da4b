"""Seeded random inputs that a model is likely to accept."""

from __future__ import annotations

import contextlib
import logging
import math
import textwrap
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from graphport.errors import InvalidInput
from graphport.ir import Array, Graph, Port, values
from graphport.ir.rules import op_set

MOST_ELEMENTS = 1 << 27

_PASSING = op_set("Cast Flatten Identity Reshape Squeeze Transpose Unsqueeze check")  # they keep indices as they are
_WORDS = np.array(["the", "quick", "brown fox", "Jumps", "over", "lazy dogs!"], object)


def fill_in(
    graph: Graph, given: Mapping[str, Array], seed: int = 0, twins: Mapping[str, Port] | None = None
) -> dict[str, Array]:
    """`given`, with random data for the inputs that it lacks. Named dimensions keep the sizes that `given` has.

    `twins` are another model's inputs, by this one's names, which the data should fit too.
    """
    rng = np.random.default_rng(seed)
    feeds = dict(given)
    sizes: dict[object, int] = {}
    ports = {port.name: _fitting(port, (twins or {}).get(port.name)) for port in graph.inputs}
    for port in ports.values():
        sizes.update(zip(port.shape or (), np.shape(given.get(port.name, 0))))
    sizes.pop(None, None)
    for value in graph.model.graph.inputs:
        if not (value.is_initializer() or value.name in given or str(value.name).removesuffix(":0") in given):
            port = ports[str(value.name)]
            feeds[port.name] = _sample(rng, port, _shape(port, sizes), _table_size(value))
    return feeds


@contextlib.contextmanager
def owning_up(given: Collection[str], feeds: Collection[str]) -> Iterator[None]:
    """If the model turns the feeds down, say that some were made up."""
    try:
        yield
    except InvalidInput:
        if made := [name for name in feeds if name not in given]:
            listed = textwrap.shorten(", ".join(made), 200, placeholder=" ...")
            logging.getLogger("graphport").info("Random data may not suit %s; give real data with -i", listed)
        raise


def _fitting(port: Port, twin: Port | None) -> Port:
    """The port with what its twin knows besides: a size rather than a name, and a name rather than nothing."""
    if twin is None or twin.shape is None or (port.shape is not None and len(port.shape) != len(twin.shape)):
        return port
    shape = tuple(max(pair, key=_detail) for pair in zip(port.shape or twin.shape, twin.shape))
    return Port(port.name, port.dtype, shape)


def _detail(dim: int | str | None) -> int:
    return [type(None), str, int].index(type(dim))


def _shape(port: Port, sizes: dict[object, int]) -> list[int]:
    if port.shape is None or port.dtype is None:
        raise InvalidInput(f"No random data can be made for {port}; give it with -i, or its shape with --shape")
    usual = 32 if len(port.shape) > 3 else 8  # an image must survive its strides
    shape = [_size(dim, 2, sizes) for dim in port.shape[:1]]  # two rows, so that mixing them up shows
    shape += [_size(dim, usual, sizes) for dim in port.shape[1:]]
    if math.prod(shape) > MOST_ELEMENTS:
        raise InvalidInput(f"The input {port} is too large to fill with random data (over {MOST_ELEMENTS:,} elements)")
    return shape


def _size(dim: int | str | None, usual: int, sizes: dict[object, int]) -> int:
    """A name may be a formula, such as the "past_length + 1" of a model with a key/value cache."""
    if not isinstance(dim, str):
        return usual if dim is None or dim < 0 else dim
    if dim in sizes:
        return sizes[dim]
    terms = [_factors(term) for term in dim.split("+")]
    if not all(factor.isidentifier() or factor.isdecimal() for term in terms for factor in term):
        return sizes.setdefault(dim, usual)

    def value(factor: str) -> int:
        return int(factor) if factor.isdecimal() else sizes.setdefault(factor, usual)

    return sum(math.prod(map(value, term)) for term in terms)


def _factors(product: str) -> list[str]:
    return [factor.strip() for factor in product.split("*")]


def _sample(rng: np.random.Generator, port: Port, shape: list[int], table_size: int | None) -> Array:
    assert port.dtype is not None
    if port.dtype == values.STRING:
        return np.asarray(rng.choice(_WORDS, shape), object)
    if "mask" in port.name.lower():
        return _padding_mask(rng, shape).astype(port.dtype)
    if table_size is not None:  # Keras takes ids as floats too
        largest = np.iinfo(port.dtype).max if port.dtype.kind in "iu" else table_size
        return rng.integers(min(table_size, largest + 1), size=shape).astype(port.dtype)
    if port.dtype.kind == "c":
        return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), port.dtype)
    if values.is_float(port.dtype):
        return rng.standard_normal(shape, np.float32).astype(port.dtype)
    if port.dtype in (np.int8, np.uint8):  # pixels, or a quantized model's steps
        return rng.integers(256, size=shape).astype(port.dtype)
    return rng.integers(2, size=shape).astype(port.dtype)  # only 0 and 1 are likely to be valid


def _padding_mask(rng: np.random.Generator, shape: list[int]) -> Array:
    """Ones and then zeros along the last axis. All ones would pass a model that ignores its mask."""
    if not shape or shape[-1] < 2:
        return np.ones(shape, bool)
    lengths = rng.integers(shape[-1] // 2, shape[-1], size=(*shape[:-1], 1))
    if lengths.size > 1:
        lengths.flat[0] = shape[-1]  # as in a batch that is padded to its longest row
    return np.arange(shape[-1]) < lengths


def _table_size(value: ir.Value) -> int | None:
    """How many rows the tables have that an input indexes, if it indexes any."""
    sizes = []
    pending = [value]
    while pending:
        for node, position in pending.pop().uses():
            if node.op_type in _PASSING and position == 0:
                pending.append(node.outputs[0])
            elif node.op_type == "Gather" and position == 1 and node.inputs[0] is not None:
                shape = values.shape_of(node.inputs[0])
                sizes += [shape[node.attributes.get_int("axis", 0)]] if shape else []
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)
