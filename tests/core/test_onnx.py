"""ONNX files lose nothing on their way through graphport."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import graphport as gp
from graphport.ir import op
from graphport.schemas.nd4j import stop_gradient
from tests.models import model, perceptron, saved, stock

RICH = """
g (float[n, 128] x, bool c) => (float[n, 128] y) {
    [call] a = local.scaled <factor = 2.0> (x)
    [contrib] b = com.microsoft.Gelu(a)
    [quantized] d = DequantizeLinear(q, step)
    [branch] y = If (c) <then_branch = t () => (float[n, 128] p) { p = MatMul(b, d) },
                         else_branch = e () => (float[n, 128] r) { r = Neg(b) }>
}
<domain: "local", opset_import: ["" : 17]>
scaled <factor> (v) => (w) { k = Constant <value_float: float = @factor> () w = Mul(v, k) }
"""


def rich(rng):
    q = rng.integers(-128, 127, (128, 128), "int8")
    proto = model(RICH, 17, ["local", "com.microsoft"], q=q, step=np.float32(0.01))
    proto.doc_string, proto.model_version, proto.graph.node[0].doc_string = "About", 7, "A call"
    proto.graph.initializer[0].doc_string = "Quantized"
    helper.set_model_props(proto, {"author": "the tests"})
    return proto


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("via", ["m.onnx", "m.gport"])
def test_everything_comes_back(via, external, rng, tmp_path):
    source = saved(rich(np.random.default_rng(1)), tmp_path / "source.onnx", save_as_external_data=external)
    gp.save(gp.load(source), tmp_path / via)
    gp.save(gp.load(tmp_path / via), tmp_path / "back.onnx")
    before, after = rich(np.random.default_rng(1)), onnx.load(tmp_path / "back.onnx")
    del after.graph.value_info[:]  # the weights' types, spelled out
    assert onnx.printer.to_text(after) == onnx.printer.to_text(before)
    assert (after.graph.node[0].doc_string, after.graph.initializer[0].doc_string) == ("A call", "Quantized")
    feeds = {"x": rng.normal(size=(2, 128)).astype("f"), "c": np.array(True)}
    np.testing.assert_array_equal(gp.Session(gp.load(tmp_path / via)).run(feeds)["y"], stock(before, feeds)["y"])


def test_text_syntax_round_trips_with_a_byte_order_mark(rng, tmp_path):
    path, feeds = tmp_path / "m.onnxtxt", {"x": rng.normal(size=(2, 128)).astype("f")}
    gp.save(gp.load(perceptron()), path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(gp.Session(gp.load(path)).run(feeds)["y"], stock(perceptron(), feeds)["y"])


def test_maps_and_sparse_weights(tmp_path):
    sparse = helper.make_sparse_tensor(*map(onnx.numpy_helper.from_array, [np.float32([5]), np.int64([1])]), [1, 2])
    sparse.values.name = "s"
    maps = helper.make_sequence_type_proto(
        helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    )
    proto = model(
        "g (float[1, 2] x) => (y) { a = Add(x, s) y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 4]> (a) }",
        domains=["ai.onnx.ml"],
    )
    proto.graph.output[0].type.CopyFrom(maps)
    proto.graph.sparse_initializer.append(sparse)
    gp.save(gp.load(proto), tmp_path / "m.gport")
    gp.save(gp.load(tmp_path / "m.gport"), tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").graph.output[0].type == maps
    assert gp.Session(gp.load(tmp_path / "m.onnx")).run({"x": [[1, 2]]}) == {"y": [{3: 1, 4: 7}]}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_types_beyond_numpys_go_in_and_out(dtype, rng, tmp_path):
    w, kind = rng.integers(-8, 8, 40_001).astype(dtype), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    name = TensorProto.DataType.Name(kind).lower()
    proto = model(
        f"g ({name}[3] x) => (float[40001] y, {name}[3] z) {{ y = Cast <to = 1> (w)"
        f" f = Cast <to = 1> (x) z = Cast <to = {kind}> (f) }}",
        w=w,
    )
    gp.save(gp.load(proto), tmp_path / "m.gport")
    results = gp.Session(gp.load(tmp_path / "m.gport")).run({"x": w[:3]})
    np.testing.assert_array_equal(results["y"], w.astype("f"))
    np.testing.assert_array_equal(results["z"], w[:3], strict=True)


def test_nodes_out_of_order_are_sorted():
    proto = model("g (float[1] x) => (float[1] y) { y = Neg(a) a = Add(x, x) }")
    assert gp.Session(gp.load(proto)).run({"x": [2]}) == {"y": [-4]}


def test_a_part_between_inner_tensors_keeps_its_opset(rng):
    graph, h = gp.load(perceptron(), inputs=["h0"], outputs=["a1"]), rng.normal(size=(3, 128)).astype("f")
    assert [str(port) for port in (*graph.inputs, *graph.outputs)] == [
        "h0: float32[batch, 128]",
        "a1: float32[batch, 128]",
    ]
    assert list(graph.weights) == ["w1", "b1"]
    expected = h @ graph.weights["w1"] + graph.weights["b1"]
    np.testing.assert_allclose(gp.Session(graph).run({"h0": h})["a1"], expected, atol=1e-5)


def test_an_unknown_op_can_be_cut_off():
    proto = model("g (float[1] x) => (float[1] y) { a = Neg(x) y = acme.Decode(a) }", 13, ["acme"])
    with pytest.raises(gp.NoOpNameFound):
        gp.load(proto)
    graph = gp.load(proto, outputs=["a"])
    assert (graph.opset, gp.Session(graph).run({"x": [2]})) == (13, {"a": [-2]})


def test_a_model_may_replace_the_file_that_it_came_from(rng, tmp_path):
    path, feeds = tmp_path / "m.gport", {"x": rng.normal(size=(2, 128)).astype("f")}
    gp.save(gp.load(perceptron()), path)
    graph = gp.load(path)
    gp.save(gp.load(perceptron(seed=1)), path)
    np.testing.assert_array_equal(gp.Session(graph).run(feeds)["y"], stock(perceptron(), feeds)["y"])


@pytest.mark.parametrize("name", ["model", "model_quantized"])
def test_minilm_gives_onnxruntimes_outputs(name, hub, rng, tmp_path):
    source, ids = hub("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"), rng.integers(30_000, size=(2, 9))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    assert gp.validate(source).ok
    gp.save(gp.load(source), tmp_path / "m.gport")
    gp.save(gp.load(tmp_path / "m.gport"), tmp_path / "m.onnx")
    expected = stock(source, feeds)["last_hidden_state"]
    np.testing.assert_array_equal(gp.Session(gp.load(tmp_path / "m.gport")).run(feeds)["last_hidden_state"], expected)
    np.testing.assert_array_equal(stock(tmp_path / "m.onnx", feeds)["last_hidden_state"], expected)


def test_text_keeps_constants_gradient_stops_and_frozen_weights(tmp_path):
    builder = gp.GraphBuilder()
    x = builder.input("a/x:0", np.float32, [2])
    w = builder.weight("a/w", np.float32([2, 3]))
    w.value.metadata_props["trainable"] = "false"
    with builder, builder.labeled("a/b"):
        y = (stop_gradient(x) * x * w)[None].sum() + op.ConstantOfShape(
            x.dims().astype(bool).astype(np.int64), value=np.float32([1.5])
        )
    gp.save(builder.build({"y": y}), tmp_path / "m.onnxtxt")
    graph = gp.load(tmp_path / "m.onnxtxt")
    assert graph.model.graph.initializers["a/w"].metadata_props["trainable"] == "false"
    results = gp.Session(gp.grad(graph, wrt="a/x:0")).run({"a/x:0": np.float32([5, 7])})
    assert [value.tolist() for value in results.values()] == [[198.5], [10, 21]]


def test_text_that_would_not_load_again_is_refused(tmp_path):
    text = "g (float[2] x) => (float[2] y) { w = DequantizeLinear(q, s)  y = Mul(x, w) }"
    graph = gp.load(model(text, q=np.array([1, -2], ml_dtypes.int4), s=np.float32(0.5)))
    with pytest.raises(gp.Unsupported, match="text syntax"):
        gp.save(graph, tmp_path / "m.onnxtxt")
    assert not list(tmp_path.iterdir())
