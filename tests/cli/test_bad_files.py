"""A bad file gets exit status 1 and its cause from every command, and nothing is written."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import graphport as gp
from tests.models import model, perceptron, saved

GOOD = perceptron().SerializeToString()
SIGNATURE = "g (float[2] x) => (float[2] y)"


def graph(body, **options):
    return model(f"{SIGNATURE} {{ {body} }}", **options).SerializeToString()


def with_tensor(**fields):
    proto = model(f"{SIGNATURE} {{ y = Add(x, w) }}")
    proto.graph.initializer.add(name="w", **{"data_type": TensorProto.FLOAT, "dims": [2], **fields})
    return proto.SerializeToString()


def external(location, **fields):
    entries = [onnx.StringStringEntryProto(key="location", value=location)]
    return with_tensor(data_location=TensorProto.EXTERNAL, external_data=entries, **fields)


def functions(count, calls, last):
    """f0 calls f1 so many times, and so on."""
    bodies = [" ".join(f"v{k + 1} = local.f{i + 1}(v{k})" for k in range(calls)) for i in range(count)]
    bodies.append(f"v{calls} = {last}(v0)")
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    texts = [f"{header} f{i} (v0) => (v{calls}) {{ {body} }}" for i, body in enumerate(bodies)]
    return model("\n".join([f"{SIGNATURE} {{ y = local.f0(x) }}", *texts]), domains=["local"]).SerializeToString()


def nested(depth):
    proto = model(f"{SIGNATURE} {{ y = Neg(x) }}")
    inner = proto.graph
    for _ in range(depth):
        inner = inner.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    return proto.SerializeToString()


CASES = {
    "empty.onnx": (b"", "is empty"),
    "empty.pb": (b"", "is empty"),
    "truncated.onnx": (GOOD[: len(GOOD) // 2], "truncated"),
    "noise.onnx": (bytes(range(256)), "not an ONNX model"),
    "noise.pb": (bytes(range(256)), "GraphDef"),
    "noise.gport": (GOOD, "not a .gport file"),
    "noise.onnxtxt": (b"hello {", "text syntax"),
    "pointer.onnx": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    "page.pb": (b"\n<!DOCTYPE html><html></html>", "web page"),
    "model.pt": (b"PK\x03\x04", "torch.onnx.export"),
    "model.bin": (GOOD, "--from"),
    "cycle.onnx": (graph("[p] a = Add(x, y) [q] y = Neg(a)"), "cycle"),
    "dangling.onnx": (graph("[p] y = Add(x, ghost)"), "'ghost' is dangling"),
    "no_output.onnx": (graph("a = Neg(x)"), "output 'y' is dangling"),
    "twice.onnx": (graph("y = Neg(x) y = Abs(x)"), "already defined"),
    "clash.onnx": (graph("[p] y = Add(x, w)", w=np.int64([1, 2])), "Add cannot take (float32[2], int64[2])"),
    "old_clash.onnx": (graph("[p] y = Add(x, w)", opset=11, w=np.int64([1, 2])), "Add cannot take"),
    "forbidden.onnx": (graph("s = Sqrt(w) y = Cast <to = 1> (s)", w=np.int64([1, 2])), "types clash"),
    "declared.onnx": (graph("y = Shape(x)"), "declared as float32[2]"),
    "shapes.onnx": (graph("y = Add(x, w)", w=np.ones(3, "f")), "(float32[2], float32[3])"),
    "arity.onnx": (graph("y = Add(x)"), "Add"),
    "attribute.onnx": (graph("y = Neg <color = 3> (x)"), "color"),
    "future.onnx": (graph("y = Neg(x)", opset=999), "999"),
    "short.onnx": (with_tensor(raw_data=bytes(4)), "takes 8 bytes, but its data has 4"),
    "few.onnx": (with_tensor(float_data=[1]), "takes 2 values"),
    "terabytes.onnx": (with_tensor(dims=[2**20, 2**20], raw_data=bytes(8)), "4,398,046,511,104 bytes"),
    "negative.onnx": (with_tensor(dims=[-2]), "not valid"),
    "missing_data.onnx": (external("gone.data"), "missing"),
    "short_data.onnx": (external("short.data"), "truncated"),
    "parent.onnx": (external("../outside.data"), "outside the model's folder"),
    "absolute.onnx": (external(__file__), "outside the model's folder"),
    "link.onnx": (external("link.data"), "outside the model's folder"),
    "recursive.onnx": (functions(2, 1, "local.f0"), "recursive"),
    "deep_calls.onnx": (functions(100, 1, "Neg"), "nested more than 64"),
    "doubling.onnx": (functions(40, 2, "Neg"), "expand to more than"),
    "nested.onnx": (nested(200), "nested too deeply"),
    "nested.onnxtxt": (b"g () => () {" + b"y = If(c) <then_branch = g () => () {" * 50_000, "nested more than"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_cause_is_named(name, run, tmp_path):
    (contents, cause), folder = CASES[name], tmp_path / "model"
    folder.mkdir()
    (folder / name).write_bytes(contents)
    (folder / "short.data").write_bytes(bytes(4))
    (tmp_path / "outside.data").write_bytes(bytes(8))
    (folder / "link.data").symlink_to(tmp_path / "outside.data")
    for command in ["convert", folder / name, "out.onnx"], ["execute", folder / name, "--random"]:
        message = run(*command, status=1).stderr
        assert message.startswith(("InvalidModel: ", "Unsupported: ")), message
        assert cause in message
        assert name in message
    assert cause in run("validate", folder / name, status=1).stdout
    assert not Path("out.onnx").exists()


def test_validate_lists_problems_of_every_kind_at_once(run):
    body = "[odd] a = Frobnicate(x) [lost] b = Neg(ghost) [clash] c = Add(x, w) [odder] y = Frobnicate(a)"
    Path("m.onnx").write_bytes(graph(body, w=np.int64([1, 2])))
    report = json.loads(run("validate", "m.onnx", "--json", status=1).stdout)
    assert not report["ok"]
    assert [(p["code"], p["op"], p["node"]) for p in report["problems"]] == [
        ("NoOpNameFound", "Frobnicate", "odd"),
        ("NoOpNameFound", "Frobnicate", "odder"),
        ("InvalidModel", "Neg", "lost"),
        ("InvalidModel", "Add", "clash"),
    ]
    assert "Frobnicate  2" in run("inspect", "m.onnx").stdout


@pytest.mark.parametrize(("position", "cause"), [(8, "format version"), (5000, "checksum"), (-3, "checksum")])
def test_damage_to_a_gport_file_is_noticed(position, cause, run):
    gp.save(gp.load(perceptron()), "m.gport")
    data = bytearray(Path("m.gport").read_bytes())
    data[position] ^= 0x40
    Path("m.gport").write_bytes(data)
    assert cause in run("execute", "m.gport", "--random", status=1).stderr


def test_names_cannot_steer_the_terminal(run):
    proto = perceptron(4, 1)
    proto.graph.node[0].op_type = "\x1b[2J"
    assert "\x1b" not in run("inspect", saved(proto, "m.onnx")).output + run("validate", "m.onnx", status=1).output


def test_terabytes_computed_from_a_few_bytes_end_in_a_message_under_a_memory_cap(tmp_path):
    body = "big = ConstantOfShape(w) more = Add(big, s) total = ReduceSum <keepdims = 0> (more) y = Add(x, total)"
    (tmp_path / "m.onnx").write_bytes(graph(body, w=np.int64([2**20, 2**20]), s=np.float32(1)))
    result = subprocess.run(
        [sys.executable, "-m", "graphport", "execute", tmp_path / "m.onnx", "--random", "--threads", "1"],
        capture_output=True, text=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30)),
    )  # fmt: skip
    assert result.returncode == 1
    assert "ConstantOfShape" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("seed", range(4))
def test_no_damage_to_an_onnx_file_makes_validate_raise(seed, tmp_path):
    rng, verdicts = np.random.default_rng(seed), set()
    branch = "t () => (float[2] p) { p = Mul(r, w) }"
    body = "c = Constant <value = bool {1}> () r = Reshape(x, s) "
    body += f"y = If (c) <then_branch = {branch}, else_branch = {branch}>"
    original = graph(body, opset=13 + 4 * (seed % 3), s=np.int64([-1]), w=np.float32([1, 2]))
    for _ in range(150):
        data = bytearray(original)
        data[rng.integers(len(data))] = rng.choice([rng.integers(256), rng.integers(32)])
        (tmp_path / "m.onnx").write_bytes(data)
        verdicts.add(gp.validate(tmp_path / "m.onnx", "onnx" if seed % 2 else None).ok)
    assert verdicts == {True, False}
