"""Strings that hold data rather than text: raw numbers, base64, and the first bytes that tell a file's format.

ONNX can read bytes only one at a time (see `spelling`), so a Session runs these ops' shortcuts instead.
"""

from __future__ import annotations

import base64
import re
import string

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Array, Tensor, constant, op, vector, where
from graphport.ir.own import own_op
from graphport.maths.bits import bitcast
from graphport.maths.checks import checked
from graphport.maths.rows import Rows, positions
from graphport.maths.text.spelling import Bytes

_ALPHABET = string.ascii_uppercase + string.ascii_lowercase + string.digits + "-_"
_BASE64 = r"(?:[\w-]{4})*(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?"
_NOT_BASE64 = "each string must be web-safe base64, with - and _ for + and /"
_UNEVEN = "all strings must hold the same whole number of elements"


def _raw_numbers(x: Array, *, element: str, little_endian: bool) -> Array:
    dtype = np.dtype(element)
    lengths = set(map(len, x.flat)) or {0}
    if len(lengths) > 1 or max(lengths) % dtype.itemsize:
        raise InvalidInput(f"The model rejects these inputs: {_UNEVEN}")
    codes = np.frombuffer(b"".join(x.flat), np.uint8)
    numbers = codes != 0 if dtype == np.bool_ else codes.view(dtype)
    numbers = numbers.copy() if little_endian else numbers.byteswap()
    return numbers.reshape(*x.shape, max(lengths) // dtype.itemsize)


@own_op(tensorflow="DecodeRaw", shortcut=_raw_numbers)
def decode_raw(x: Tensor, *, element: str, little_endian: bool = True) -> Tensor:
    """The numbers that each string's bytes spell, along a new last axis."""
    dtype = np.dtype(element)
    text = Bytes.of(x.reshape(-1))
    length = text.rows.widest
    is_even = text.rows.lengths.eq(length) & (length % dtype.itemsize).eq(0)
    numbers = _numbers(checked(text.codes, is_even, _UNEVEN), dtype, little_endian)
    return numbers.reshape(x.dims(), length / dtype.itemsize)


def _numbers(codes: Tensor, dtype: np.dtype, little_endian: bool) -> Tensor:
    if dtype == np.bool_:
        return codes > 0
    codes = codes.astype(np.uint8)
    if not little_endian:
        width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
        codes = codes.reshape(-1, width)[:, ::-1]
    return bitcast(codes.reshape(-1, dtype.itemsize), dtype)


def _resized(x: Array, length: Array, *, pads: bool) -> Array:
    size = length.item()
    items = [item[:size].ljust(size if pads else 0, b"\0") for item in x.flat]
    return np.array(items, object).reshape(x.shape)


@own_op(shortcut=_resized)
def first_bytes(x: Tensor, length: Tensor, *, pads: bool = False) -> Tensor:
    """Each string cut to this length. With `pads`, a shorter one is filled up with zeros."""
    text = Bytes.of(x.reshape(-1))
    old = text.rows
    length = length.astype(np.int64)
    new = Rows(length.expand(old.count) if pads else op.Min(old.lengths, length))
    places = where(new.columns < old.lengths[new.ids], new.counting_from(old.starts), -1)
    return Bytes(vector(text.codes, 0)[places], new).strings().reshape(x.dims())


def _from_base64(x: Array) -> Array:
    if not all(re.fullmatch(_BASE64.encode(), item) for item in x.flat):
        raise InvalidInput(f"The model rejects these inputs: {_NOT_BASE64}")
    items = [base64.urlsafe_b64decode(item + b"==") for item in x.flat]
    return np.array(items, object).reshape(x.shape)


@own_op(tensorflow="DecodeBase64", shortcut=_from_base64)
def decode_base64(x: Tensor) -> Tensor:
    """The web-safe alphabet, with or without padding."""
    flat = x.reshape(-1)
    text = Bytes.of(checked(flat, op.RegexFullMatch(flat, pattern=_BASE64), _NOT_BASE64))
    is_digit = ~text.among(b"=")
    digits = Rows(text.rows.sums(is_digit))
    table = constant([_ALPHABET.find(chr(code)) for code in range(256)])
    sextets = table[text.codes[positions(is_digit)]]
    octets = Rows(digits.lengths * 6 / 8)
    # Each byte lies within two neighboring digits, 0, 2 or 4 bits from their start.
    first = digits.starts[octets.ids] + octets.columns * 8 / 6
    pairs = sextets[first] * 64 + sextets[first + 1]
    codes = pairs / constant([16, 4, 1])[octets.columns % 3] % 256
    return Bytes(codes, octets).strings().reshape(x.dims())
