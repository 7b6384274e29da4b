"""Checks a caller's arrays against a graph's inputs, and converts them where no value changes its meaning."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from graphport.errors import GraphportError, InvalidInput, raise_all
from graphport.ir import Array, Graph, Port, dims, values
from graphport.ir.names import resolve


class Feeds:
    def __init__(self, graph: Graph, optional: Collection[str] = ()) -> None:
        self._ports = {str(value.name): graph.port(value) for value in graph.model.graph.inputs}
        self._required = [port.name for port in graph.inputs if port.name not in optional]
        # The rewrites of an analyzed graph rely on equal names meaning equal sizes.
        inputs = graph.model.graph.inputs if graph.analyzed else ()
        self._binding = {str(value.name): values.shape_of(value) or () for value in inputs}

    def conform(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The arrays under their inputs' exact names. Every misfit is reported at once."""
        if not isinstance(given, Mapping):
            raise InvalidInput(f"Inputs are given as a dict from names to arrays, not as {type(given).__name__}")
        feeds: dict[str, Any] = {}
        faults: list[GraphportError] = []
        sizes: dict[str, tuple[int, str]] = {}
        for typed, data in given.items():
            try:
                port = self._ports.get(typed) or self._ports[resolve(typed, self._ports, "input")]
                if port.name in feeds:
                    raise InvalidInput(f"The input {port.name!r} is given twice")
                feeds[port.name] = data
                if port.dtype is not None:
                    feeds[port.name] = array = cast(data, port)
                    self._check_shape(array, port, sizes)
            except InvalidInput as error:
                faults.append(error)
        if missing := [str(self._ports[name]) for name in self._required if name not in feeds]:
            faults.append(InvalidInput(f"No data was given for {'; '.join(missing)}"))
        if faults:
            raise_all(faults)
        return feeds

    def _check_shape(self, array: Array, port: Port, sizes: dict[str, tuple[int, str]]) -> None:
        if port.shape is None or port.shape == array.shape:
            return
        pairs = list(zip(port.shape, array.shape))
        if len(port.shape) != array.ndim or any(isinstance(dim, int) and 0 <= dim != size for dim, size in pairs):
            raise InvalidInput(
                f"The input {port.name!r} must have the shape {dims.show(port.shape)}, not {list(array.shape)}"
            )
        for dim, size in zip(self._binding.get(port.name, ()), array.shape):
            if isinstance(dim, str) and (first := sizes.setdefault(dim, (size, port.name)))[0] != size:
                raise InvalidInput(f"The dimension {dim!r} is {first[0]} in {first[1]!r}, but {size} in {port.name!r}")


def cast(data: Any, port: Port) -> Array:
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
    if array.dtype.kind in "OSUMm" or array.dtype.fields or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise InvalidInput(f"The input {port.name!r} must hold {dtype}, not {values.dtype_name(array.dtype)}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if array.dtype.kind == "c" or (values.is_float(array.dtype) and (values.is_float(dtype) or dtype.kind == "c")):
            changed = np.isfinite(array) & ~np.isfinite(result)
        else:
            changed = (result.real.astype(array.dtype) != array) | ((result.real < 0) != (array < 0))
    if changed.any():
        raise InvalidInput(
            f"The input {port.name!r} must hold {dtype}; a cast would change the value {array[changed].flat[0]}"
        )
    return result


def _text(array: Array, port: Port) -> Array:
    try:
        return as_text(array)
    except (AttributeError, UnicodeDecodeError):
        raise InvalidInput(f"The input {port.name!r} must hold strings (UTF-8, if given as bytes)") from None


def as_text(array: Array) -> Array:
    """onnxruntime takes and gives strings as `str` objects."""
    texts = [str(item) if isinstance(item, str) else item.decode() for item in array.flat]
    return np.array(texts, object).reshape(array.shape)
