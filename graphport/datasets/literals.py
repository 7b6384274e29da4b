"""An input's value as people type it on a command line."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Array, Port, values


def parse_literal(text: str, port: Port) -> Array:
    """Leading axes of size 1 may be left out."""
    array = _strings(text, port) if port.dtype == values.STRING else _numbers(text, port)
    missing_axes = len(port.shape or ()) - array.ndim
    return array.reshape((1,) * missing_axes + array.shape)


def _strings(text: str, port: Port) -> Array:
    """A JSON list of strings, or else one string, which may well start as `[CLS]` does."""
    if not re.match(r"""\s*\[[\s\[]*["'\]]""", text):
        return np.array(text)
    with _parsing(text, port, example='["one", "two"]'):
        return np.array(json.loads(text), object)


def _numbers(text: str, port: Port) -> Array:
    """JSON, but for what people type: no outer brackets, Python's spellings, and "1." or ".5"."""
    with _parsing(text, port, example="[[1, 2], [3, 4]]"):
        bracketed = text.translate(str.maketrans("()", "[]"))
        as_json = re.sub(r"[^\s,\[\]]+", _json_number, bracketed)
        items = json.loads(f"[{as_json}]")
        return np.array(items[0] if len(items) == 1 else items)


def _json_number(match: re.Match[str]) -> str:
    word = match[0].lower()
    if word in ("true", "false"):
        return word
    is_integer = word.lstrip("+-").isdecimal()
    return json.dumps(int(word) if is_integer else float(word))


@contextlib.contextmanager
def _parsing(text: str, port: Port, example: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError):
        raise InvalidInput(
            f"{text[:60]!r}, given for {port.name!r}, is neither a .npy file nor a literal such as {example}"
        ) from None
