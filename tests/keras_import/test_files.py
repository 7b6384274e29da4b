"""The containers, the files of old versions, and what is wrong with files. Nothing here needs Keras."""

import io
import json
import struct
import subprocess
import sys

import h5py
import numpy as np
import pytest

import graphport as gp
from tests.keras_import.files import (
    BIAS,
    KERNEL,
    X,
    Y,
    dense,
    hdf5_bytes,
    keras_entries,
    layer,
    sequential,
    write_folder,
    write_h5,
    write_zip,
)
from tests.keras_import.oracle import assert_same
from tests.models import stock
from tests.paths import FIXTURES

RECORDED = FIXTURES / "keras"


def result_of(path, x=X):
    graph = gp.load(path)
    return gp.Session(graph).run({graph.inputs[0].name: x})[graph.outputs[0].name]


def sharded(second="model_00001.weights.h5"):
    entries = keras_entries()
    del entries["model.weights.h5"]
    index = {"weight_map": {"/layers/dense/vars": ["model_00000.weights.h5", second]}}
    return entries | {
        "model.weights.json": json.dumps(index).encode(),
        "model_00000.weights.h5": hdf5_bytes({"layers/dense/vars/0": KERNEL}),
        "model_00001.weights.h5": hdf5_bytes({"layers/dense/vars/1": BIAS}),
    }


def with_weights_at(path):
    return keras_entries() | {"model.weights.h5": hdf5_bytes({f"{path}/vars/0": KERNEL, f"{path}/vars/1": BIAS})}


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_h5(folder / "model.hdf5"),
        lambda folder: write_h5(folder / "hdf5.keras"),  # as Keras 2 wrote any name until 2.13
        lambda folder: write_h5(folder / "model"),
        lambda folder: write_zip(folder / "zip.h5", keras_entries()),
        lambda folder: write_folder(folder / "model", keras_entries()),
        lambda folder: write_folder(folder / "model", sharded()),
        lambda folder: write_zip(folder / "model.keras", sharded()),
        lambda folder: write_zip(folder / "model.keras", with_weights_at("_layer_checkpoint_dependencies/dense")),
        lambda folder: write_zip(folder / "model.keras", with_weights_at("layers\\dense")),
    ],
)
def test_containers(write, tmp_path):
    np.testing.assert_allclose(result_of(write(tmp_path)), Y, 1e-6)


def test_compressed_big_endian_weights_and_a_list_of_names_in_pieces(tmp_path):
    path = write_h5(tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        group = file["model_weights/dense"]
        del group["dense/kernel:0"], group.attrs["weight_names"]
        group.create_dataset("dense/kernel:0", data=KERNEL.astype(">f4"), compression="gzip")
        group.attrs.update(weight_names0=[b"dense/kernel:0"], weight_names1=[b"dense/bias:0"])
    np.testing.assert_allclose(result_of(path), Y, 1e-6)


# Versions


@pytest.mark.parametrize("path", sorted(RECORDED.glob("masks-*.keras")), ids=lambda path: path.stem)
def test_masks_travel_as_in_the_version_that_wrote_the_file(path):
    ids, *expected = np.load(path.with_suffix(".npz")).values()
    assert_same(list(gp.Session(gp.load(path)).run({"ids": ids}).values()), expected, 1e-4)


@pytest.mark.parametrize(("version", "slope"), [("2.0.8", 0.2), ("2.2.4-tf", 0.2), ("3.0.0", 1 / 6)])
def test_the_slope_of_hard_sigmoid(version, slope, tmp_path):
    path = write_h5(tmp_path / "model.h5", sequential(dense(activation="hard_sigmoid")), version=version)
    np.testing.assert_allclose(result_of(path), np.clip(Y * slope + 0.5, 0, 1), 1e-6)


def test_gelu_is_the_authors_own_function_in_a_file_from_before_keras_had_one(tmp_path):
    with pytest.raises(gp.NoOpNameFound, match="gelu"):
        gp.load(write_h5(tmp_path / "model.h5", sequential(dense(activation="gelu")), version="2.2.4"))


def test_keras_2_2_wrapped_the_numbers_of_relu(tmp_path):
    config = sequential(layer("ReLU", "relu", max_value={"type": "ndarray", "value": 2.0}))
    np.testing.assert_array_equal(result_of(write_h5(tmp_path / "model.h5", config, {}, "2.2.0")), X.clip(0, 2))


def test_an_early_sequential_is_a_list_whose_first_layer_has_the_shape(tmp_path):
    config = {"class_name": "Sequential", "config": [dense(batch_input_shape=[None, 3], dtype="float32")]}
    graph = gp.load(write_h5(tmp_path / "model.h5", config, version="2.0.0"))
    assert [str(port) for port in (*graph.inputs, *graph.outputs)] == [
        "dense_input: float32[?, 3]",
        "dense: float32[?, 2]",
    ]


def test_bilinear_upsampling_had_no_half_pixel_shift_before_tensorflow_2(tmp_path):
    config = sequential(layer("UpSampling2D", "up", size=[1, 2], interpolation="bilinear"), shape=(1, 1, 2, 1))
    row = np.float32([0, 4]).reshape(1, 1, 2, 1)
    for version, expected in ("2.2.4", [0, 2, 4, 4]), ("2.4.0", [0, 1, 3, 4]):
        assert result_of(write_h5(tmp_path / "model.h5", config, {}, version), row).ravel().tolist() == expected
    with pytest.raises(gp.Unsupported, match="TensorFlow 1 and 2 interpolate differently"):
        gp.load(write_h5(tmp_path / "model.h5", config, {}, "2.2.4-tf"))


def test_tensorflow_2_0_saved_functions_as_graph_nodes(tmp_path):
    node = {"op": "Mean", "attr": {"T": {"type": "DT_FLOAT"}, "Tidx": {"type": "DT_INT32"}, "keep_dims": {"b": True}}}
    scale = {"op": "Sub", "attr": {"T": {"type": "DT_FLOAT"}}}
    config = sequential(
        layer("TensorFlowOpLayer", "mean", node_def=node, constants={"1": [1]}),
        layer("TensorFlowOpLayer", "sub", node_def=scale, constants={"0": 10.0}),
    )
    path = write_h5(tmp_path / "model.h5", config, {}, "2.3.0-tf")
    np.testing.assert_allclose(result_of(path), 10 - X.mean(1, keepdims=True), 1e-6)


# Refusals


@pytest.mark.parametrize("layout", ["earliest", "latest"])
@pytest.mark.parametrize("value", ["x" * 1234, ["y", "x" * 1234]], ids=["one", "list"])
def test_a_string_that_claims_gigabytes_is_refused_before_they_are_allocated(layout, value, tmp_path):
    path = tmp_path / "model.h5"
    with h5py.File(path, "w", libver=layout) as file:
        file.attrs["model_config"] = value
    path.write_bytes(path.read_bytes().replace(struct.pack("<IH", 1234, 2048), struct.pack("<IH", 1 << 31, 2048)))
    with pytest.raises(gp.InvalidModel, match="a string is longer than the file"):
        gp.load(path)


def altered_h5(folder, change):
    path = write_h5(folder / "model.h5")
    with h5py.File(path, "r+") as file:
        group = file["model_weights/dense/dense"]
        del group["kernel:0"]
        change(group, "kernel:0")
    return path


def virtual(group, name):
    layout = h5py.VirtualLayout((3, 2), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "kernel", (3, 2))
    group.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda group, name: None, "lacks the weight"),
        (lambda group, name: group.update({name: h5py.ExternalLink("other.h5", "kernel")}), "is a link"),
        (lambda group, name: group.update({name: h5py.SoftLink("/elsewhere")}), "is a link"),
        (lambda group, name: group.create_dataset(name, (3, 2), "f4", external="other.bin"), "in another file"),
        (virtual, "in another file"),
        (lambda group, name: group.create_dataset(name, (1 << 20, 1 << 20), "f4", chunks=True), "times its size"),
        (lambda group, name: group.create_dataset(name, (3, 2), "f4"), "never written"),
        (lambda group, name: group.update({name: "text"}), "not numbers"),
        (lambda group, name: group.update({name: KERNEL.T}), r"'dense' \(Dense\): the kernel must have the shape"),
    ],
)
def test_bad_weights(change, message, tmp_path):
    with pytest.raises(gp.GraphportError, match=message):
        gp.load(altered_h5(tmp_path, change))


def nested(depth, calls):
    """Functional models, each of which calls the one inside it so many times."""
    inner = dense()
    for _ in range(depth):
        sources = [["x", 0, 0], *(["inner", call, 0] for call in range(calls))]
        layers = [
            layer("InputLayer", "x", batch_input_shape=[None, 2]) | {"name": "x", "inbound_nodes": []},
            inner | {"name": "inner", "inbound_nodes": [[source] for source in sources[:-1]]},
        ]
        inner = layer("Functional", "model", layers=layers, input_layers=[sources[0]], output_layers=[sources[-1]])
    return inner


def cyclic():
    config = nested(1, 1)
    config["config"]["layers"][1]["inbound_nodes"] = [[["inner", 0, 0]]]
    return config


def groups_in_a_cycle():
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        group = file.create_group("layers")
        group["a"] = group["b"] = group
    return keras_entries() | {"model.weights.h5": buffer.getvalue()}


def written(path, contents):
    path.write_bytes(contents)
    return path


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: written(path, keras_entries()["model.weights.h5"]), "holds only weights"),
        (lambda path: written(path, hdf5_bytes({"data": X})), "not a Keras model"),
        (lambda path: written(path, write_h5(path).read_bytes()[:-100]), "truncated or damaged"),
        (lambda path: written(path, write_zip(path, keras_entries()).read_bytes()[:-30]), "truncated or damaged"),
        (lambda path: written(path, b"some text"), "neither a zip nor HDF5"),
        (lambda path: written(path.with_suffix(".json"), keras_entries()["config.json"]), "without its weights"),
        (lambda path: write_zip(path, keras_entries() | {"config.json": b"{"}), "not valid JSON"),
        (lambda path: write_zip(path, keras_entries() | {"config.json": b"[" * 100_000}), "nested too deeply"),
        (lambda path: write_zip(path, {"metadata.json": b"{}"}), "holds no config.json"),
        (lambda path: write_zip(path, groups_in_a_cycle()), "links to a group twice"),
        (lambda path: write_folder(path, sharded("../model_00001.weights.h5")), "outside its folder"),
        (lambda path: write_h5(path, version="1.2.2"), "Keras 1.2.2 wrote"),
        (lambda path: write_h5(path, layer("MyNet", "net")), "class MyNet, whose `call` is Python code"),
        (lambda path: write_h5(path, weights={}), "holds 0 weights for 'dense'"),
        (lambda path: write_h5(path, sequential(dense(new_option=3))), "does not implement new_option=3"),
        (lambda path: write_h5(path, cyclic()), "part of a cycle"),
        (lambda path: write_h5(path, nested(40, 1)), "nested more than 100 deep"),
        (lambda path: write_h5(path, nested(20, 3)), "calls of layers"),
    ],
)
def test_bad_files(write, message, tmp_path):
    path = write(tmp_path / "model.keras")
    with pytest.raises(gp.GraphportError, match=message) as raised:
        gp.load(path)
    assert str(path) in str(raised.value)


def test_convolutions_of_theano_are_refused(tmp_path):
    conv = layer("Conv1D", "conv", filters=2, kernel_size=[1], strides=[1], padding="valid", activation="linear")
    weights = {"conv": {"kernel": KERNEL[None], "bias": BIAS}}
    with pytest.raises(gp.Unsupported, match="Theano flips kernels"):
        gp.load(write_h5(tmp_path / "model.h5", sequential(conv, shape=(1, 4, 3)), weights, "2.1.0", "theano"))


def test_one_error_names_every_custom_layer_and_inspect_still_works(tmp_path, run):
    layers = [
        layer("Lambda", "halve", function=["4wEAAA==", None, None]),
        layer("Swish", "act"),
        dense(activation="snake"),
    ]
    path = write_h5(tmp_path / "model.h5", sequential(*layers))
    with pytest.raises(gp.NoOpNameFound, match="custom_layers") as raised:
        gp.load(path)
    assert raised.value.ops == {"Lambda": ["halve"], "Swish": ["act"], "snake": ["dense"]}
    assert "Lambda" in run("inspect", path).output


# Without a framework

_FINE_TUNE = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "tf_keras", "torch", "jax"]))  # so that importing one fails
from graphport.cli import main
sys.argv[1:] = "train model.h5 tuned.onnx --data data.npz --target y --loss cross_entropy --epochs 30 --lr 0.1".split()
main()
"""


def test_a_classifier_is_fine_tuned_and_saved_where_tensorflow_cannot_be_imported(tmp_path, rng):
    config = sequential(dense("base", trainable=False, activation="tanh"), dense("head", activation="softmax"))
    weights = {
        "base": {"kernel": KERNEL - 0.5, "bias": BIAS / 9},
        "head": {"kernel": np.eye(2, dtype="f"), "bias": BIAS},
    }
    write_h5(tmp_path / "model.h5", config, weights)
    x = rng.normal(size=(128, 3)).astype(np.float32)
    labels = (x @ weights["base"]["kernel"][:, 0] > 0).astype(np.int64)
    np.savez(tmp_path / "data.npz", x=x, y=labels)
    subprocess.run([sys.executable, "-c", _FINE_TUNE], cwd=tmp_path, check=True, capture_output=True)

    (tuned,) = stock(tmp_path / "tuned.onnx", {"x": x}).values()
    assert (result_of(tmp_path / "model.h5", x).argmax(1) == labels).mean() < 0.6
    assert (tuned.argmax(1) == labels).mean() > 0.9
    assert any(np.array_equal(weight, KERNEL - 0.5) for weight in gp.load(tmp_path / "tuned.onnx").weights.values())
