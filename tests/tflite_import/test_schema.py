"""The FlatBuffer layer and TFLite's declarations, against the code that LiteRT generates from its schema."""

import inspect
import re
import struct
from dataclasses import dataclass

import numpy as np
import pytest
from flatbuffers import flexbuffers

from graphport.errors import InvalidModel
from graphport.schemas import flatbuffer as fb
from graphport.schemas.tflite import tables
from graphport.schemas.tflite.dtypes import TENSOR_TYPE
from graphport.schemas.tflite.operators import BUILTINS
from graphport.schemas.tflite.options import OPTIONS

generated = pytest.importorskip("ai_edge_litert.schema_py_generated")


def enum_names(enum):
    return [name for name in vars(enum) if not name.startswith("_")]


def camel_case(name):
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def test_the_enums_are_litert_s():
    assert list(BUILTINS) == enum_names(generated.BuiltinOperator)
    assert TENSOR_TYPE.names == enum_names(generated.TensorType)


def unusual(kind, number):
    """A value that is not the default, and that LiteRT's reader should see."""
    if isinstance(kind, fb.Choice):
        return kind.names[-1], len(kind.names) - 1
    if isinstance(kind, fb.Scalar):
        value = (not kind.default) if isinstance(kind.default, bool) else type(kind.default)(70_000 + number)
        value = 5 if kind is fb.INT8 else value
        return value, value
    if kind is fb.TEXT:
        return f"text{number}", f"text{number}".encode()
    return (1, 0, 1), [1, 0, 1]


def options_as_litert_reads(name, options):
    operator = tables.Operator()
    operator.set_options(name, options)
    data = bytes(fb.encode(fb.Table(tables.Operator), operator))
    theirs = generated.OperatorT.InitFromPackedBuf(data)
    return theirs.builtinOptions or theirs.builtinOptions2


@pytest.mark.parametrize("name", OPTIONS)
def test_options_are_written_as_litert_reads_them(name):
    fields = [field for field in OPTIONS[name].record.fields if field.name not in ("new_height", "new_width")]
    values = {field.name: unusual(field.kind, field.number) for field in fields}
    theirs = options_as_litert_reads(name, {key: ours for key, (ours, _) in values.items()})
    defaults = options_as_litert_reads(name, {})
    assert list(inspect.signature(type(theirs)).parameters) == [camel_case(field.name) for field in fields]
    for field in fields:
        np.testing.assert_array_equal(getattr(theirs, camel_case(field.name)), values[field.name][1])
        if isinstance(field.kind, fb.Scalar):
            assert getattr(defaults, camel_case(field.name)) == field.kind.write(None, field.kind.default)


@dataclass
class Layer:
    name: str = fb.slot(fb.TEXT)
    sizes: tuple = fb.slot(fb.Numbers(fb.INT64), 3)
    weights: np.ndarray = fb.slot(fb.Block(np.float32, alignment=16))
    tags: list = fb.slot(fb.ListOf(fb.TEXT))


def test_a_table_comes_back_with_its_blocks_aligned_and_not_copied():
    data = bytes(fb.encode(fb.Table(Layer), Layer("dense", (2, 1 << 40), np.arange(3), ["a", "ü"])))
    layer = fb.decode(fb.Table(Layer), data)
    assert (layer.name, layer.sizes, layer.tags) == ("dense", (2, 1 << 40), ["a", "ü"])
    assert np.shares_memory(layer.weights, np.frombuffer(data, np.uint8))
    assert data.index(np.arange(3, dtype=np.float32).tobytes()) % 16 == 0


def test_a_record_shows_the_fields_of_a_later_schema():
    data = fb.encode(fb.Record(axis=fb.INT32, newer=fb.BOOL), {"axis": 2, "newer": True})
    assert fb.decode(fb.Record(axis=fb.INT32), data) == {"axis": 2, "field_1": True}


def test_offsets_that_repeat_one_long_vector_are_refused():
    count = 2000
    rows = fb.ListOf(fb.Numbers(fb.INT32))
    offsets = [4 * (count - index) for index in range(count)]
    data = struct.pack(f"<II{count}II", 4, count, *offsets, count) + bytes(4 * count)
    with pytest.raises(InvalidModel, match="more tables and lists than it has room for"):
        fb.decode(rows, data)


def test_a_flexbuffer_is_read_or_refused(rng):
    value = {"classes": 90, "scale": 0.5, "names": [b"a", 2], "regular": True}
    data = bytes(flexbuffers.Dumps({**value, "names": ["a", 2]}))
    assert fb.decode_flexible(data) == value
    refused = 0
    for _ in range(500):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        try:
            fb.decode_flexible(bytes(damaged))
        except InvalidModel:
            refused += 1
    assert refused > 50
