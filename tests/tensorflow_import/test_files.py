"""Odd and damaged graph files. These need no TensorFlow."""

import mmap

import numpy as np
import pytest
from google.protobuf import text_format

import graphport as gp
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.tensors import encode_tensor

FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'


def node(name, op, *inputs, attrs=FLOAT, field="node"):
    listed = " ".join(f'input: "{text}"' for text in inputs)
    return f'{field} {{ name: "{name}" op: "{op}" {listed} {attrs} }}\n'


def placeholder(name, dtype="DT_FLOAT"):
    shape = 'attr { key: "shape" value { shape { dim { size: 2 } } } }'
    return node(name, "Placeholder", attrs=f'attr {{ key: "dtype" value {{ type: {dtype} }} }} {shape}')


def const(name, shape, values):
    dims = " ".join(f"dim {{ size: {size} }}" for size in shape)
    tensor = f'attr {{ key: "value" value {{ tensor {{ dtype: DT_FLOAT tensor_shape {{ {dims} }} {values} }} }} }}'
    return node(name, "Const", attrs=f'attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} {tensor}')


def chain_of_calls(count, calls, last="Neg"):
    """Each function calls the next `calls` times, and the last one runs the op `last`."""
    functions = ""
    for k in range(count):
        op, output = (f"f{k + 1}" if k + 1 < count else last), "y"
        sources = ["x", *(f"n{i}:{output}:0" for i in range(calls))]
        body = "".join(node(f"n{i}", op, sources[i], field="node_def") for i in range(calls))
        signature = f'name: "f{k}" input_arg {{ name: "x" type: DT_FLOAT }} output_arg {{ name: "y" type: DT_FLOAT }}'
        functions += f'function {{ signature {{ {signature} }} {body} ret {{ key: "y" value: "{sources[-1]}" }} }}\n'
    return X + node("y", "f0", "x") + f"library {{ {functions} }}"


def binary(text):
    return text_format.Parse(text, messages.GraphDef()).SerializeToString()


X = placeholder("x")
NEGATE = X + node("y", "Neg", "x")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("MODEL.PB", binary(NEGATE)),
        ("windows.pbtxt", b"\xef\xbb\xbf" + NEGATE.replace("\n", "\r\n").encode()),
        ("powershell.pbtxt", NEGATE.encode("utf-16")),
        ("text.pb", NEGATE.encode()),
        ("binary.pbtxt", binary(NEGATE)),
        ("newer.pbtxt", f"{NEGATE} debug_info {{ files: 'a.py' }}".encode()),
        ("backwards.pbtxt", (node("y", "Neg", "x:0") + X).encode()),
        ("calls.pbtxt", chain_of_calls(30, 1).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ordinary_files_load(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    outputs = gp.Session(gp.load(tmp_path / name)).run({"x": np.float32([1, -2])})
    assert {key: value.tolist() for key, value in outputs.items()} == {"y:0": [-1, 2]}


BAD = {
    "truncated": (binary(NEGATE)[:-5], gp.InvalidModel, "truncated"),
    "syntax": ("node { name: }", gp.InvalidModel, "1:14"),
    "no nodes": ("versions { producer: 1 }", gp.InvalidModel, "no TensorFlow nodes"),
    "deep text": ("node { " + 'attr { key: "a" value { func { ' * 2000, gp.InvalidModel, "nested too deeply"),
    "twins": (X + X, gp.InvalidModel, "two nodes named 'x'"),
    "cycle": (X + node("a", "AddV2", "x", "b") + node("b", "Neg", "a"), gp.InvalidModel, "cycle"),
    "dangling": (node("y", "Neg", "ghost"), gp.InvalidModel, "'ghost:0' does not exist"),
    "dangling output": (X + node("y", "Neg", "x:3"), gp.InvalidModel, "'x:3' does not exist"),
    "dangling control": (X + node("y", "Neg", "x", "^ghost"), gp.InvalidModel, r"'\^ghost' does not exist"),
    "arity": (X + node("y", "AddV2", "x"), gp.InvalidModel, "takes 2 inputs, but has 1"),
    "type clash": (X + placeholder("i", "DT_INT32") + node("y", "AddV2", "x", "i"), gp.InvalidModel, "but is int32"),
    "shape clash": (X + const("c", [3], "") + node("y", "AddV2", "x", "c"), gp.InvalidModel, r"float32\[3\]"),
    "no attribute": (X + node("y", "Neg", "x", attrs=""), gp.InvalidModel, "'T' is missing"),
    "short tensor": (const("c", [2], 'tensor_content: "abcd"'), gp.InvalidModel, "needs 8 bytes, but holds 4"),
    "terabytes": (const("c", [10**6, 10**6], "float_val: 1"), gp.InvalidModel, "4,000,000,000,000 bytes"),
    "padding": (const("c", [10**4, 10**4], "float_val: [1, 2]"), gp.InvalidModel, "only 2 values"),
    "recursion": (chain_of_calls(2, 1, last="f0"), gp.Unsupported, "f0 -> f1 -> f0"),
    "deep calls": (chain_of_calls(500, 1), gp.InvalidModel, "nested more than 48 deep"),
    "doubling calls": (chain_of_calls(40, 2), gp.Unsupported, "more than the limit"),
    "half a loop": (
        X + node("e", "Enter", "x") + node("y", "Exit", "e") + node("z", "Neg", "y"),
        gp.InvalidModel,
        "0 LoopCond",
    ),
    "stray merge": (X + node("y", "Merge", "x", "x"), gp.Unsupported, "sides of one Switch"),
    "backprop op": (X + node("y", "lrn_bp", "x"), gp.NoOpNameFound, "No tensorflow op name found for lrn_bp"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_refused_with_the_cause(tmp_path, name):
    content, error, message = BAD[name]
    (tmp_path / "model.pb").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(error, match=message):
        gp.load(tmp_path / "model.pb")


def test_one_error_lists_everything(tmp_path):
    nodes = [node("a", "Odd", "x"), node("b", "Odd", "a"), node("c", "Neg", "ghost"), node("y", "Odder", "b", "c")]
    (tmp_path / "model.pbtxt").write_text(X + "".join(nodes))
    with pytest.raises(gp.NoOpNameFound) as raised:
        gp.load(tmp_path / "model.pbtxt")
    assert raised.value.ops == {"Odd": ["a", "b"], "Odder": ["y"]}
    assert [p.node for p in raised.value.problems if p.code == "InvalidModel"] == ["c"]


def test_large_constants_stay_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("graphport.sources.MAPPED_FROM", 1)
    table = np.arange(40_000, dtype=np.float32).reshape(-1, 2)
    graph = messages.GraphDef.FromString(binary(X + const("c", [], "") + node("y", "AddV2", "c", "x")))
    graph.node[1].attr["value"].tensor.CopyFrom(encode_tensor(table))
    (tmp_path / "model.pb").write_bytes(graph.SerializeToString())
    loaded = gp.load(tmp_path / "model.pb")
    assert isinstance(loaded.weights["c"].base, mmap.mmap)
    np.testing.assert_array_equal(gp.Session(loaded).run({"x": np.float32([1, 2])})["y:0"], np.add(table, [1, 2]))


def test_long_chains_need_no_recursion(tmp_path):
    graph = messages.GraphDef.FromString(binary(placeholder("n0")))
    for k in range(3000):
        graph.node.add(name=f"n{k + 1}", op="Identity" if k % 3 else "Neg", input=[f"n{k}"]).attr["T"].type = 1
    (tmp_path / "model.pb").write_bytes(graph.SerializeToString())
    assert sum(node.op_type == "Neg" for node in gp.load(tmp_path / "model.pb").nodes()) == 1000


@pytest.mark.parametrize("case", ["tf1_frozen_rnn_loop/model.pb", "module_while_decode/saved_model/saved_model.pb"])
def test_fuzzed_graphs_are_read_or_refused(rng, tmp_path, shared, case):
    """Rewires, retypes and strips nodes, since random bytes seldom get past protobuf."""
    source = shared / "cases/models" / case
    is_saved_model = source.name == "saved_model.pb"
    if is_saved_model:
        (tmp_path / "variables").symlink_to(source.with_name("variables"))
    refused = 0
    for _ in range(40):
        model = (messages.SavedModel if is_saved_model else messages.GraphDef).FromString(source.read_bytes())
        graph = model.meta_graphs[0].graph_def if is_saved_model else model
        nodes = [*graph.node, *(n for function in graph.library.function for n in function.node_def)]
        for victim, other in rng.integers(len(nodes), size=(2, 2)):
            mutate(rng, nodes[victim], nodes[other])
        (tmp_path / source.name).write_bytes(model.SerializeToString())
        try:
            gp.load(tmp_path / source.name)
        except gp.GraphportError:
            refused += 1
    assert refused > 10


def mutate(rng, victim, other):
    kind = rng.integers(5)
    if kind == 0:
        victim.op = other.op
    elif kind == 1 and victim.input:
        victim.input[rng.integers(len(victim.input))] = other.input[0] if other.input else other.name
    elif kind == 2 and victim.input:
        victim.input.pop()
    elif kind == 3 and victim.attr:
        del victim.attr[rng.choice(sorted(victim.attr))]
    else:
        for key in other.attr if victim is not other else ():
            victim.attr[key].CopyFrom(other.attr[key])
