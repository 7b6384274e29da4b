"""Tensors, attributes and checkpoints, against TensorFlow's own readers and writers."""

import struct

import google_crc32c
import ml_dtypes
import numpy as np
import pytest
from google.protobuf.message import DecodeError

from graphport.errors import GraphportError, InvalidModel
from graphport.schemas.tensorflow import messages, table
from graphport.schemas.tensorflow.attributes import FunctionRef, decode_attribute, encode_attribute
from graphport.schemas.tensorflow.bundle import Bundle, write_bundle
from graphport.schemas.tensorflow.opdefs import find_op
from graphport.schemas.tensorflow.tensors import decode_tensor, encode_shape, encode_tensor
from graphport.schemas.varint import encode_varints

NUMERIC = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
ARRAYS = {name: np.arange(6).reshape(2, 3).astype(name) for name in NUMERIC.split()} | {
    "bfloat16": np.array([1.5, -2], ml_dtypes.bfloat16),
    "scalar": np.array(-3.5, np.float32),
    "complex scalar": np.array(1 - 2j, np.complex64),
    "empty": np.zeros((0, 3), np.int32),
    "strings": np.array([[b"", b"a\0"], ["é".encode(), b"x" * 300]], object),
    "string": np.array(b"one", object),
    "mapped": np.arange(100_000, dtype=np.float32),
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
}


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def assert_same(got, want):
    got, want = (np.asarray(x, object if isinstance(x, bytes) else None) for x in (got, want))
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", ARRAYS)
def test_tensors_cross_both_ways(tf, name):
    array = ARRAYS[name]
    for theirs in tf.make_tensor_proto(array).SerializeToString(), tf.io.serialize_tensor(array).numpy():
        assert_same(decode_tensor(messages.TensorProto.FromString(theirs)), array)
    assert_same(tf.io.parse_tensor(encode_tensor(array).SerializeToString(), array.dtype).numpy(), array)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "DT_FLOAT"},
        {"dtype": "DT_FLOAT", "float_val": [7]},
        {"dtype": "DT_INT8", "int_val": [1, -2]},
        {"dtype": "DT_INT32", "int_val": [1, 2, 3, 4, 5]},
        {"dtype": "DT_HALF", "half_val": [15360, 49152]},
        {"dtype": "DT_BFLOAT16", "half_val": [16256]},
        {"dtype": "DT_COMPLEX64", "scomplex_val": [1, 2, 3, 4]},
        {"dtype": "DT_STRING"},
        {"dtype": "DT_STRING", "string_val": [b"a", b"bc"]},
    ],
    ids=str,
)
def test_typed_values_fill_the_shape(tf, fields):
    proto = messages.TensorProto(tensor_shape=encode_shape([4]), **fields)
    assert_same(decode_tensor(proto), tf.io.parse_tensor(proto.SerializeToString(), proto.dtype).numpy())


@pytest.mark.parametrize(
    ("shape", "content", "message"),
    [
        ([3], b"1234", "needs 12 bytes, but holds 4"),
        ([10**6, 10**6], b"", "declares 4,000,000,000,000 bytes"),
        ([-1], b"", "unknown shape"),
        ([0, 2**40, 2**40], b"", "impossible shape"),
        ([1] * 100, b"", "100 dimensions"),
    ],
)
def test_bad_tensors_are_refused(shape, content, message):
    with pytest.raises(InvalidModel, match=message):
        decode_tensor(messages.TensorProto(dtype="DT_FLOAT", tensor_shape=encode_shape(shape), tensor_content=content))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("string", "caf\udce9"),
        ("int", 0),
        ("bool", False),
        ("type", np.dtype("float16")),
        ("shape", None),
        ("shape", ()),
        ("list(shape)", [(None, 2), None]),
        ("list(int)", []),
        ("list(float)", [0.5]),
        ("func", FunctionRef("f")),
    ],
)
def test_attributes_round_trip(kind, value):
    data = encode_attribute(value, kind).SerializeToString()
    assert decode_attribute(messages.AttrValue.FromString(data), kind) == value


def test_opdefs_give_defaults_and_lengths():
    assert find_op("MatMul").defaults()["transpose_a"] is False
    assert find_op("Unpack").outputs[0].dtypes({"num": 2, "T": np.dtype("int8")}) == [np.int8, np.int8]
    assert find_op("lrn_bp") is None


def test_bundles_cross_both_ways(tf, tmp_path):
    many = ARRAYS | {f"layer/{i}/kernel": np.array(i) for i in range(1500)}  # more than one block
    write_bundle(tmp_path / "ours", many.items())
    theirs = tf.train.load_checkpoint(str(tmp_path / "ours"))
    tensors = [tf.constant(array) for array in many.values()]
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "theirs"), tensor_names=list(many), shape_and_slices=[""] * len(many), tensors=tensors
    )
    ours = Bundle(tmp_path / "theirs")
    assert list(ours) == sorted(many)
    for key, array in many.items():
        assert_same(theirs.get_tensor(key), array)
        assert_same(ours[key], array)


def test_slices_are_joined_across_shards(tf, tmp_path):
    array = np.arange(20_000 * 2, dtype=np.int32).reshape(-1, 2)
    cuts = [(0, 63), (63, 100), (100, 9000), (9000, 20_000)]  # starts of one, two and three bytes
    parts = [str(tmp_path / f"part{i}") for i in range(len(cuts))]
    for part, (start, stop) in zip(parts, cuts):
        spec = f"20000 2 {start},{stop - start}:-"
        tf.raw_ops.SaveV2(prefix=part, tensor_names=["w"], shape_and_slices=[spec], tensors=[array[start:stop]])
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(tmp_path / "all"))
    assert list(Bundle(tmp_path / "all")) == ["w"]
    assert_same(Bundle(tmp_path / "all")["w"], array)


def index_of(block, compression=0):
    """An index file around one data block, with valid checksums."""

    def sealed(content, kind):
        content += bytes([kind])
        return content + struct.pack("<I", table.mask_crc(google_crc32c.value(content)))

    handle = encode_varints(0, len(block))
    top = encode_varints(0, 1, len(handle)) + b"\xff" + handle + struct.pack("<2I", 0, 1)
    footer = encode_varints(0, 0, len(block) + 5, len(top)).ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)
    return sealed(block, compression) + sealed(top, 0) + footer


def test_snappy_blocks_are_read():
    literal = bytes([5 << 2, 0, 1, 70]) + b"kab"
    copies = bytes([1 | (8 - 4) << 2, 2]) + bytes([2 | 59 << 2, 4, 0])  # 8 bytes from 2 back, then 60 from 4 back
    restarts = bytes([7 << 2]) + struct.pack("<2I", 0, 1)
    assert table.read_table(index_of(bytes([82]) + literal + copies + restarts, 1)) == {b"k": b"ab" * 35}


DATA = "v.data-00000-of-00001"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("v.index", None, "v.index is missing"),
        ("v.index", lambda data: data[:-9], "truncated"),
        ("v.index", lambda data: b"\1" + data[1:], "checksum"),
        (DATA, None, f"{DATA} is missing"),
        (DATA, lambda data: data[:100], "truncated to 100"),
        (DATA, lambda data: data[:-1] + b"\1", "'w' cannot be read: it fails its checksum"),
        (DATA, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_bundles_name_the_cause(tmp_path, file, damage, message):
    write_bundle(tmp_path / "v", [("w", ARRAYS["mapped"])])
    path = tmp_path / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(InvalidModel, match=message):
        Bundle(tmp_path / "v")["w"]


def mutated(rng, data):
    data = bytearray(data)
    for position in rng.integers(len(data), size=rng.integers(1, 4)):
        data[position] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.integers(256)])
    return bytes(data)


def test_fuzzed_indexes_are_read_or_refused(rng, tmp_path):
    write_bundle(tmp_path / "v", [(name, ARRAYS[name]) for name in ("strings", "float32", "empty", "bool")])
    entries = table.read_table((tmp_path / "v.index").read_bytes())
    sliced = messages.BundleEntryProto(dtype=1, shape=encode_shape([2, 3]), slices=[{"extent": [{"length": 2}, {}]}])
    entries |= {b"s": sliced.SerializeToString(), b"\0s\0\1\1\2\x80\x82\x80\x7f": entries[b"float32"]}
    block = b"".join(encode_varints(0, len(k), len(v)) + k + v for k, v in entries.items()) + struct.pack("<2I", 0, 1)
    packed = encode_varints(len(block)) + bytes([61 << 2]) + struct.pack("<H", len(block) - 1) + block
    refused = 0
    for trial in range(1500):
        # Checksums are made good again, or they would shield the parser.
        index = index_of(mutated(rng, block)) if trial % 4 else index_of(mutated(rng, packed), 1)
        (tmp_path / "v.index").write_bytes(index)
        try:
            dict(Bundle(tmp_path / "v"))
        except GraphportError:
            refused += 1
    assert 500 < refused < 1500


def test_fuzzed_tensors_are_read_or_refused(rng):
    seeds = [encode_tensor(array) for name, array in ARRAYS.items() if name != "mapped"] + [
        messages.TensorProto(dtype="DT_STRING", tensor_shape=encode_shape([2]), tensor_content=b"\1\2abc"),
        messages.TensorProto(dtype="DT_COMPLEX64", tensor_shape=encode_shape([3]), scomplex_val=[1, 2, 3, 4]),
        messages.TensorProto(dtype="DT_HALF", tensor_shape=encode_shape([3]), half_val=[1, 2]),
    ]
    read = 0
    for seed in seeds * 150:
        try:
            proto = messages.TensorProto.FromString(mutated(rng, seed.SerializeToString()))
            array = decode_tensor(proto)
        except (DecodeError, GraphportError):
            continue
        assert array.shape == tuple(dim.size for dim in proto.tensor_shape.dim)
        read += 1
    assert read > 500
