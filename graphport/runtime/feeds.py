"""Checks a caller's arrays against a graph's inputs, and converts them where no value changes its meaning."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from graphport.errors import GraphportError, InvalidInput, raise_all
from graphport.ir import Array, Graph, Port, Shape, dims, values
from graphport.ir.names import resolve

_REMEMBERED = 1024  # signatures

# The names, dtypes and shapes of some arrays, in one flat tuple. Whether they fit depends on nothing else.
_Signature = tuple[object, ...]


class _Binding(NamedTuple):
    """The size that a named dimension has, and the input that gave it."""

    size: int
    input: str


class Feeds:
    def __init__(self, graph: Graph, optional: Collection[str] = (), *, fills_defaults: bool = False) -> None:
        inputs = graph.model.graph.inputs
        self._ports = {str(value.name): graph.port(value) for value in inputs}
        self._required = [port.name for port in graph.inputs if port.name not in optional]
        self._defaults: dict[str, Array] = {}
        if fills_defaults:
            defaults = {str(v.name): values.contents(v.const_value) for v in inputs if v.const_value is not None}
            self._defaults = {name: cast(array, self._ports[name]) for name, array in defaults.items()}
        self._named_shapes: dict[str, Shape] = {}
        if graph.analyzed:  # then its rewrites rely on equal names meaning equal sizes
            self._named_shapes = {str(value.name): values.shape_of(value) or () for value in inputs}
        self._fitting: set[_Signature] = set()  # those that need no conversion

    def conform(self, given: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The arrays under their inputs' exact names. Every misfit is reported at once."""
        signature = _signature(given)
        if signature in self._fitting:
            return {**self._defaults, **given}  # type: ignore[dict-item]  # the signature shows that they are arrays
        feeds = self._converted(given)
        is_untouched = all(map(operator.is_, given.values(), feeds.values())) and given.keys() == feeds.keys()
        if signature is not None and is_untouched:
            if len(self._fitting) >= _REMEMBERED:
                self._fitting.clear()
            self._fitting.add(signature)
        return self._defaults | feeds

    def _converted(self, given: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if not isinstance(given, Mapping):
            raise InvalidInput(f"Inputs are given as a dict from names to arrays, not as {type(given).__name__}")
        feeds: dict[str, Array] = {}
        seen: set[str] = set()
        faults: list[GraphportError] = []
        bindings: dict[str, _Binding] = {}
        for name, data in given.items():
            try:
                port = self._ports.get(name) or self._ports[resolve(name, self._ports, "input")]
                if port.name in seen:
                    raise InvalidInput(f"The input {port.name!r} is given twice")
                seen.add(port.name)
                feeds[port.name] = self._fitted(data, port, bindings)
            except InvalidInput as error:
                faults.append(error)
        missing = [str(self._ports[name]) for name in self._required if name not in seen]
        if missing:
            faults.append(InvalidInput(f"No data was given for {'; '.join(missing)}"))
        if faults:
            raise_all(faults)
        return feeds

    def _fitted(self, data: ArrayLike, port: Port, bindings: dict[str, _Binding]) -> Array:
        if port.dtype is None:
            return data  # type: ignore[return-value]  # a sequence, a map or an optional, which onnxruntime checks
        array = cast(data, port)
        _require_shape(array, port)
        _bind_names(array, port, self._named_shapes.get(port.name, ()), bindings)
        return array


def _signature(given: Mapping[str, ArrayLike]) -> _Signature | None:
    """None unless this is a dict of plain arrays."""
    if type(given) is not dict:
        return None
    parts: list[object] = []
    for name, array in given.items():
        if type(array) is not np.ndarray:
            return None
        parts += name, array.dtype, array.shape
    return tuple(parts)


def _require_shape(array: Array, port: Port) -> None:
    if port.shape is None or port.shape == array.shape:
        return
    differs = any(isinstance(dim, int) and 0 <= dim != size for dim, size in zip(port.shape, array.shape))
    if differs or len(port.shape) != array.ndim:
        expected = dims.show(port.shape)
        raise InvalidInput(f"The input {port.name!r} must have the shape {expected}, not {list(array.shape)}")


def _bind_names(array: Array, port: Port, shape: Shape, bindings: dict[str, _Binding]) -> None:
    for dim, size in zip(shape, array.shape):
        if not isinstance(dim, str):
            continue
        first = bindings.setdefault(dim, _Binding(size, port.name))
        if first.size != size:
            raise InvalidInput(f"The dimension {dim!r} is {first.size} in {first.input!r}, but {size} in {port.name!r}")


def cast(data: ArrayLike, port: Port) -> Array:
    """Floats may round to a narrower float; any other change of value is refused."""
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise InvalidInput(f"The input {port.name!r} is not an array: {error}") from None
    dtype = port.dtype
    assert dtype is not None
    if dtype == values.STRING:
        return _text(array, port)
    if array.dtype == dtype:
        return array
    is_number = array.dtype.kind not in "OSUMm" and not array.dtype.fields
    loses_imaginary_part = array.dtype.kind == "c" and dtype.kind != "c"
    if not is_number or loses_imaginary_part:
        raise InvalidInput(f"The input {port.name!r} must hold {dtype}, not {values.dtype_name(array.dtype)}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if _is_inexact(array.dtype) and _is_inexact(dtype) and np.isfinite(result).all():
            return result
        changed = array[_changes(array, result)]
    if changed.size:
        raise InvalidInput(f"The input {port.name!r} must hold {dtype}; a cast would change the value {changed[0]}")
    return result


def _changes(before: Array, after: Array) -> Array:
    """Where a cast has done more than round one float to another."""
    if _is_inexact(before.dtype) and _is_inexact(after.dtype):
        return np.isfinite(before) & ~np.isfinite(after)
    has_wrapped = (after.real < 0) != (before < 0)
    return has_wrapped | (after.real.astype(before.dtype) != before)


def _is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind == "c" or values.is_float(dtype)


def _text(array: Array, port: Port) -> Array:
    try:
        return as_text(array)
    except (AttributeError, UnicodeDecodeError):
        raise InvalidInput(f"The input {port.name!r} must hold strings (UTF-8, if given as bytes)") from None


def as_text(array: Array) -> Array:
    """onnxruntime takes and gives strings as `str` objects."""
    texts = [str(item) if isinstance(item, str) else item.decode() for item in array.flat]
    return np.array(texts, object).reshape(array.shape)
