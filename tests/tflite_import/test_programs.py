"""Control flow, variables, tables, signatures and the choice of a part."""

import numpy as np
import pytest

import graphport as gp
from graphport.schemas.tflite import tables
from tests.tflite_import.files import Net, check, const, load, out, state

F, I32, B = np.float32, np.int32, np.bool_
X = F([[1, -2, 3], [0.5, 0, -1]])


def inner(parent, *like):
    """A subgraph, and its inputs."""
    net = Net(parent)
    inputs = [net.tensor(np.zeros((), F) if isinstance(x, str) else np.asarray(x)) for x in like]
    for number, x in zip(inputs, like):
        if isinstance(x, str):
            net.subgraph.tensors[number].type = x
    return net, *inputs


def variable(net, name="total"):
    return net.op("VAR_HANDLE", [], ["RESOURCE"], shared_name=name)


def initialize(net, **values):
    setup = Net(net)
    for name, value in values.items():
        setup.op("ASSIGN_VARIABLE", [variable(setup, name), const(value)], [])
    net.op("CALL_ONCE", [], [], init_subgraph_index=setup.index)


def add_to(net, handle, x):
    net.op("ASSIGN_VARIABLE", [handle, net.op("ADD", [net.op("READ_VARIABLE", [handle]), x])], [])


def below(parent, limit, *like):
    condition, count, *_ = inner(parent, *like)
    return condition.returning(condition.op("LESS", [count, limit], [B]))


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_branch_may_write_a_variable(is_taken):
    net = Net()
    initialize(net, total=X)
    then, x = inner(net, X)
    add_to(then, variable(then), x)
    then.returning(then.op("NEG", [x]))
    otherwise, x = inner(net, X)
    otherwise.returning(otherwise.op("ABS", [x]))
    y = net.op("IF", [np.array([is_taken]), X], then_subgraph_index=then.index, else_subgraph_index=otherwise.index)
    check(net.returning(y, net.op("READ_VARIABLE", [variable(net)])), runs=3)


def test_a_loop_may_be_handed_a_variable():
    net = Net()
    initialize(net, total=X, step=X * 2)
    body, count, handle = inner(net, I32(0), "RESOURCE")
    add_to(body, handle, body.op("READ_VARIABLE", [variable(body, "step")]))
    body.returning(body.op("ADD", [count, 1], [I32]), handle)
    indices = {"cond_subgraph_index": below(net, 4, I32(0), "RESOURCE").index, "body_subgraph_index": body.index}
    last, handle = net.op("WHILE", [I32(1)[...], variable(net)], [I32, "RESOURCE"], **indices)
    net.returning(last, net.op("READ_VARIABLE", [handle]))
    check(net, runs=2)
    assert [value.name for value in load(net.bytes()).model.graph.inputs][1:] == ["total_in"]


@pytest.mark.parametrize("limit", [0, 2, 4])
def test_an_array_may_be_filled_in_part(limit):
    """As the converter lowers a TensorArray."""
    rows = np.arange(12, dtype=F).reshape(4, 3)
    like = (I32(0), I32(0), rows, X[0])
    net = Net()
    condition, count, end, *_ = inner(net, *like)
    condition.returning(condition.op("LESS", [count, end], [B]))
    body, count, end, array, x = inner(net, *like)
    following = body.op("ADD", [count, 1], [I32])
    doubled = body.op("MUL", [x, 2.0])

    def corner(first, rest):
        return body.op("CONCATENATION", [body.op("RESHAPE", [first, [1]], [I32]), [rest]], [I32])

    before = body.op("SLICE", [array, [0, 0], corner(count, -1)])
    after = body.op("SLICE", [array, corner(following, 0), [-1, -1]])
    row = body.op("RESHAPE", [doubled, [1, 3]], [out(shape=(1, 3))])
    body.returning(following, end, body.op("CONCATENATION", [before, row, after]), doubled)
    indices = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
    net.returning(net.op("WHILE", [0, I32(limit)[...], rows, X[0]], [I32, I32, F, F], **indices))
    check(net)
    (loop,) = (node for node in load(net.bytes()).nodes() if node.op_type == "Loop")
    assert [node.op_type for node in loop.attributes["body"].value if node.op_type in ("Slice", "Concat")] == []


@pytest.mark.parametrize("index", [-1, 0, 1, 2, 7])
def test_a_case_out_of_range_takes_the_last_branch(index):
    net = Net()
    branches = []
    for name in ("NEG", "ABS", "SIN"):
        branch, x = inner(net, X)
        branches.append(branch.returning(branch.op(name, [x])).index)
    check(net.returning(net.op("STABLEHLO_CASE", [I32(index)[...], X], branch_subgraph_indices=branches)))


def test_a_table_is_filled_once():
    def table(net):
        return net.op("HASHTABLE", [], ["RESOURCE"], table_id=7, key_dtype="INT64", value_dtype="STRING")

    net = Net()
    setup = Net(net)
    setup.op("HASHTABLE_IMPORT", [table(setup), const(np.int64([4, 9, 4])), [b"four", b"nine", b"again"]], [])
    net.op("CALL_ONCE", [], [], init_subgraph_index=setup.index)
    handle = table(net)
    found = net.op("HASHTABLE_FIND", [handle, np.int64([9, 1, 4]), [b"?"]], [object])
    check(net.returning(found, net.op("HASHTABLE_SIZE", [handle], [np.int64])))


def test_recurrent_state_starts_at_zero_and_is_announced(caplog):
    net = Net()
    net.returning(net.op("RNN", [X, const(np.eye(3, dtype=F)), const(np.eye(3, dtype=F)), [0.0] * 3, state((2, 3))]))
    graph = load(net.bytes())
    assert ([port.name for port in graph.inputs], graph.outputs[1].name) == (["t0"], "state_out")
    assert "feed its NAME_out to the next as NAME_in" in caplog.text
    np.testing.assert_array_equal(gp.Session(graph).run(net.feeds)["state_out"], X)


def test_state_leaves_the_names_of_ports_alone():
    net = Net()
    initialize(net, t=X)
    add_to(net, variable(net, "t"), X)
    y = net.op("NEG", [X])
    net.subgraph.tensors[y].name = "t_out"
    check(net.returning(y))
    assert [port.name for port in load(net.bytes()).outputs] == ["t_out", "t_1_out"]


def two_signatures():
    net = Net()
    other = Net(net)
    net.returning(net.op("NEG", [X]))
    other.returning(other.op("ABS", [other.op("MyOp", [X])]))
    net.model.signature_defs = [
        tables.Signature(
            [tables.TensorMap("x", 0)], [tables.TensorMap(key[0], part.subgraph.outputs[0])], key, part.index
        )
        for key, part in (("negate", net), ("other", other))
    ]
    return net


def test_one_of_several_signatures_must_be_chosen(tmp_path):
    data = two_signatures().bytes()
    with pytest.raises(gp.InvalidInput, match="--signature can be negate, other"):
        load(data)
    assert [str(port) for port in load(data, signature="negate").outputs] == ["n: float32[2, 3]"]
    (tmp_path / "unnamed.bin").write_bytes(data)
    summary = gp.inspect(tmp_path / "unnamed.bin")
    assert (summary.format, list(summary.signatures), summary.ops["MyOp"]) == ("tflite", ["negate", "other"], 1)


def test_an_unknown_operator_can_be_cut_off():
    data = two_signatures().bytes()
    with pytest.raises(gp.NoOpNameFound, match="MyOp"):
        load(data, signature="other")
    graph = load(data, signature="other", inputs=["t1"], shapes={"t1": []})
    assert gp.Session(graph).run({"t1": F(-3)})["o"] == 3


def test_one_error_names_the_unknown_operators_inside_a_branch_too():
    net = Net()
    branch, x = inner(net, X)
    branch.returning(branch.op("Inner", [x]))
    indices = {"then_subgraph_index": branch.index, "else_subgraph_index": branch.index}
    net.returning(net.op("IF", [np.array(True), net.op("Outer", [X])], **indices))
    with pytest.raises(gp.NoOpNameFound) as refusal:
        load(net.bytes())
    assert list(refusal.value.ops) == ["Inner", "Outer"]


def test_sizes_that_may_vary_do():
    net = Net()
    net.returning(net.op("FULLY_CONNECTED", [X[:1], const(X), None]))
    net.subgraph.tensors[0].shape_signature = [-1, 3]
    (y,) = gp.Session(load(net.bytes())).run({"t0": X}).values()
    np.testing.assert_allclose(y, X @ X.T)


def test_small_weights_that_share_a_buffer_stay_apart():
    net = Net()
    net.returning(net.op("MUL", [net.op("ADD", [X, const(X)]), const(X)]))
    net.subgraph.tensors[3].buffer = net.subgraph.tensors[1].buffer
    assert list(load(net.bytes()).weights) == ["t1", "t3"]
