"""Flex operators, which hold a TensorFlow node."""

import math

import numpy as np
import pytest
from flatbuffers import flexbuffers

import graphport as gp
from graphport.schemas.tensorflow import messages
from tests.tflite_import.files import Net, load, results

F, I32 = np.float32, np.int32
FLOAT = {"type": 1}
X = F([[0.5, -1, 2], [3, 0, 1]])


def flex(net, op, inputs, outputs=(F,), serialized=None, **attributes):
    builder = flexbuffers.Builder()
    with builder.Vector():
        builder.String(op)
        builder.Blob(serialized or messages.NodeDef(op=op, attr=attributes).SerializeToString())
    return net.op(f"Flex{op}", inputs, outputs, custom=builder.Finish())


def test_a_node_goes_through_tensorflow_s_rules():
    net = Net()
    product = flex(net, "Cumprod", [X, 1], T=FLOAT, reverse={"b": True})
    (y,) = results(net.returning(flex(net, "Erf", [product], T=FLOAT)))
    np.testing.assert_allclose(y, np.vectorize(math.erf)(np.cumprod(X[:, ::-1], 1)[:, ::-1]), atol=1e-6)


def list_of_two(net, *items, element_shape=(-1,), **options):
    elements = flex(net, "TensorListReserve", [element_shape, 2], ["VARIANT"], element_dtype=FLOAT)
    for place, item in items:
        elements = flex(net, "TensorListSetItem", [elements, place, item], ["VARIANT"], **options)
    return elements


def test_a_list_takes_the_shape_of_what_is_written_to_it():
    net = Net()
    elements = flex(net, "TensorListPushBack", [list_of_two(net, (1, X[0])), X[1]], ["VARIANT"])
    length = flex(net, "TensorListLength", [elements], [I32])
    item = flex(net, "TensorListGetItem", [elements, 1, [-1]])
    stacked, count, second = results(net.returning(flex(net, "TensorListStack", [elements, [-1]]), length, item))
    np.testing.assert_array_equal(stacked, [[0, 0, 0], *X])
    assert (count, second.tolist()) == (3, X[0].tolist())


def test_a_list_of_unknown_rank_may_grow():
    net = Net()
    elements = list_of_two(net, (2, X), element_shape=-1, resize_if_index_out_of_bounds={"b": True})
    joined, lengths = results(net.returning(flex(net, "TensorListConcatV2", [elements, -1, [0]], [F, np.int64])))
    np.testing.assert_array_equal(joined, np.vstack([0 * X, 0 * X, X]))
    assert lengths.tolist() == [2, 2, 2]


def with_table(initializer):
    def table(net):
        return flex(net, "HashTableV2", [], ["RESOURCE"], shared_name={"s": b"vocabulary"})

    net = Net()
    setup = Net(net)
    flex(setup, initializer, [table(setup), [b"red", b"blue"], [0.5, 2.0]], [])
    net.op("CALL_ONCE", [], [], init_subgraph_index=setup.index)
    return net.returning(flex(net, "LookupTableFindV2", [table(net), np.array([b"blue", b"pink"], object), -1.0]))


def test_a_table_is_filled_by_the_initializer():
    assert results(with_table("LookupTableImportV2"))[0].tolist() == [2, -1]


def test_an_unknown_change_to_a_table_is_refused():
    with pytest.raises(gp.Unsupported, match=r"FlexLookupTableInsertV2.*what it does to the variable or table"):
        results(with_table("LookupTableInsertV2"))


def test_a_list_whose_elements_differ_in_shape_fails():
    net = Net()
    net.returning(flex(net, "TensorListGetItem", [list_of_two(net, (0, X[0, :2]), (1, X[1])), 0, [-1]]))
    with pytest.raises(gp.GraphportError, match="must all have the same shape"):
        results(net)


@pytest.mark.parametrize(
    ("op", "arguments", "cause"),
    [
        ("Mystery", {}, r"No tflite op name found for FlexMystery \(node 't1'\)"),
        ("Erf", {"serialized": b"\xff\xff"}, "its TensorFlow node is damaged"),
        ("Erf", {"T": {"type": 2}}, r"node 't1' \(FlexErf\): its input 'x' must be float64"),
    ],
)
def test_a_bad_node_is_refused(op, arguments, cause):
    net = Net()
    with pytest.raises(gp.GraphportError, match=cause):
        load(net.returning(flex(net, op, [X], **arguments)).bytes())
