"""How tensors are stored, and what becomes of files that are damaged or hostile."""

import numpy as np
import pytest

import graphport as gp
from graphport.schemas import flatbuffer
from graphport.schemas.flatbuffer import Member
from graphport.schemas.tflite import tables
from tests.tflite_import import test_operators, test_quantized
from tests.tflite_import.files import Net, check, const, fed, load, one_op
from tests.tflite_import.test_programs import X, inner, two_signatures

F = np.float32


def adding(weights=X):
    return one_op("ADD", [np.ones(weights.shape, F), const(weights)])


@pytest.mark.parametrize("offset", [1001, (1 << 31) + 4])
def test_a_buffer_may_lie_after_the_tables(offset, tmp_path):
    net = adding()
    net.model.buffers[1] = tables.Buffer(offset=offset, size=X.nbytes)
    with (tmp_path / "model.tflite").open("wb") as file:
        file.write(net.bytes())
        file.seek(offset)  # which leaves a hole, and takes no space
        file.write(X.tobytes())
    (y,) = gp.Session(gp.load(tmp_path / "model.tflite")).run(net.feeds).values()
    np.testing.assert_array_equal(y, X + 1)


def sparse(dense, block):
    """In blocks of rows by columns, of which each row of blocks lists those that are not all zeros."""
    rows, columns = (size // step for size, step in zip(dense.shape, block))
    blocks = dense.reshape(rows, block[0], columns, block[1]).swapaxes(1, 2)
    is_kept = blocks.any((2, 3))
    segments = Member(1, {"values": np.cumsum([0, *is_kept.sum(1)])})
    indices = Member(3, {"values": np.nonzero(is_kept)[1]})
    levels = [tables.SparseDimension("DENSE", rows), tables.SparseDimension("SPARSE_CSR", 0, segments, indices)]
    levels += [tables.SparseDimension("DENSE", size) for size in block]
    net = Net()
    net.returning(net.op("NEG", [net.op("DENSIFY", [const(blocks[is_kept])])]))
    net.subgraph.tensors[0].shape = dense.shape
    net.subgraph.tensors[0].sparsity = tables.Sparsity([0, 1, 2, 3], [0, 1], levels)
    return net


@pytest.mark.parametrize("block", [(1, 1), (1, 4), (2, 2)])
def test_a_sparse_tensor_is_made_dense(block, rng):
    check(sparse((rng.normal(size=(6, 8)) * (rng.random((6, 8)) < 0.2)).astype(F), block))


def test_half_precision_weights_are_stored_in_single():
    graph = load(one_op("DEQUANTIZE", [const(X.astype(np.float16))]).bytes())
    assert [array.dtype for array in graph.weights.values()] == [F]


def changed(net, part, **fields):
    """The file, with these fields of one of its tables set."""
    stored = next(tensor for tensor in net.subgraph.tensors if tensor.buffer)
    parts = {"model": net.model, "operator": net.subgraph.operators[0], "tensor": stored}
    vars(parts[part]).update(fields)
    return net.bytes()


def calling_itself():
    net = Net()
    return net.returning(net.op("STABLEHLO_COMPOSITE", [X], decomposition_subgraph_index=0)).bytes()


def doubling_calls(depth=40):
    nets = [Net()]
    nets += [Net(nets[0]) for _ in range(depth)]
    for net in nets[:-1]:
        once = net.op("STABLEHLO_COMPOSITE", [X], decomposition_subgraph_index=net.index + 1)
        net.returning(net.op("STABLEHLO_COMPOSITE", [once], decomposition_subgraph_index=net.index + 1))
    nets[-1].returning(nets[-1].op("NEG", [X]))
    return nets[0].bytes()


def with_a_later_option():
    """ADD's options, with a third field."""
    later = flatbuffer.Record(a=flatbuffer.INT8, b=flatbuffer.BOOL, c=flatbuffer.INT32)
    (union,) = (field.kind for field in tables.MODEL.fields if field.name == "subgraphs")
    (operators,) = (field.kind for field in union.item.fields if field.name == "operators")
    (options,) = (field.kind for field in operators.item.fields if field.name == "builtin_options")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(options.members, 11, later)
        return changed(adding(), "operator", builtin_options=Member(11, {"c": 5}))


BAD = {
    "lacks the mark TFL3": lambda: adding().bytes().replace(b"TFL3", b"ABCD"),
    "truncated or damaged": lambda: adding().bytes()[:200],
    "version 2 of TFLite's schema": lambda: changed(adding(), "model", version=2),
    "refers to 24 at offset 1,000,000": lambda: changed(
        adding(), "model", buffers=[tables.Buffer(offset=10**6, size=24)]
    ),
    "refers to subgraph 0": lambda: changed(adding(), "model", subgraphs=[]),
    "refers to buffer 9": lambda: changed(adding(), "tensor", buffer=9),
    "refers to tensor 50": lambda: changed(adding(), "operator", inputs=[0, 50]),
    "refers to operator code 3": lambda: changed(adding(), "operator", opcode_index=3),
    "needs 60 elements, but has 6": lambda: changed(adding(), "tensor", shape=[20, 3]),
    "cannot have the shape": lambda: changed(adding(), "tensor", shape=[1 << 30, 1 << 30]),
    "stored in another file": lambda: changed(adding(), "tensor", external_buffer=1),
    "strings of the tensor 't1' are damaged": lambda: changed(adding(), "tensor", type="STRING"),
    "part of a cycle": lambda: changed(adding(), "operator", inputs=[0, 2]),
    "does not implement field_2": with_a_later_option,
    "times the file's size": lambda: changed(sparse(np.eye(2, dtype=F), (1, 1)), "tensor", shape=[1 << 15, 1 << 15]),
    "its segments do not fit": lambda: changed(sparse(np.eye(2, dtype=F), (1, 1)), "tensor", shape=[3, 2]),
    "scales, which fit none of its axes": lambda: one_op("DEQUANTIZE", [const(np.int8([1, 2]), [1, 2, 3])]).bytes(),
    "out of range for int8": lambda: one_op("DEQUANTIZE", [fed(np.int8([1]), 1, 200)]).bytes(),
    "fused activation TANH": lambda: one_op("ADD", [X, X], fused_activation_function="TANH").bytes(),
    "computes float32, but its output 't1' is int32": lambda: one_op("ABS", [X], [np.int32]).bytes(),
    "subgraph 0 calls itself": calling_itself,
    "subgraphs expand to more than": doubling_calls,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_by_its_cause(cause):
    with pytest.raises(gp.GraphportError, match=cause):
        load(BAD[cause]())


def test_a_custom_operator_cannot_pass_for_a_builtin():
    net = one_op("Mine", [X])
    net.model.operator_codes[0].custom_code = "ABS"
    with pytest.raises(gp.NoOpNameFound, match="CUSTOM ABS"):
        load(net.bytes())


def sound_files():
    nets = [one_op(*row.values[:3], **row.values[3]) for row in test_operators.ROWS]
    nets += [one_op(*row[:3], **row[3]) for row in test_quantized.INTEGER_ROWS]
    nets += [test_quantized.blockwise_net()[0], sparse(np.eye(4, dtype=F), (2, 2)), two_signatures()]
    branching = Net()
    branch, x = inner(branching, X)
    branch.returning(branch.op("NEG", [x]))
    branching.returning(branching.op("IF", [np.array(True), X], then_subgraph_index=1, else_subgraph_index=1))
    return [net.bytes() for net in (*nets, branching)]


def damaged(data, rng):
    """Most fields are aligned words, and small or extreme numbers reach the most checks."""
    words = np.frombuffer(data[: len(data) // 4 * 4], np.int32).copy()
    for position in rng.integers(2, len(words), rng.integers(1, 4)):
        nearby = int(words[position]) + int(rng.integers(-4, 5))
        words[position] = np.int64(rng.choice([0, 1, 2, -1, 7, 1 << 16, (1 << 31) - 1, -(1 << 31), nearby])).astype(
            np.int32
        )
    return words.tobytes()


@pytest.mark.parametrize("rounds", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_a_damaged_file_is_read_or_refused(rounds, rng, tmp_path):
    path = tmp_path / "model.tflite"
    refused = 0
    for data in sound_files() * rounds:
        path.write_bytes(damaged(data, rng))
        try:
            gp.inspect(path)
            gp.load(path)
        except gp.GraphportError:
            refused += 1
    assert refused > 100 * rounds
