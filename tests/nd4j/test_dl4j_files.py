"""Deeplearning4j's zips as wholes: training, refusals and damage."""

import copy
import json
import random
import zipfile

import numpy as np
import pytest

import graphport as gp
from tests.nd4j import zips
from tests.nd4j.zips import activation, dense, graph, layer, preprocessor, sequence, vertex

KERNEL = {"kernelSize": [2, 2], "stride": [1, 1], "padding": [0, 0]}
DROPOUT = {"@class": f"{zips.CONF}.dropout.Dropout", "p": 0.75}
NETWORK = sequence(
    layer("misc.FrozenLayer", layer=layer("ConvolutionLayer", "Cube", nin=1, nout=2, idropout=DROPOUT, **KERNEL)),
    layer("BatchNormalization", nin=2, nout=2, decay=0.8, useLogStd=True),
    layer("LocalResponseNormalization", k=2.0, n=3.0, alpha=0.1, beta=0.75),
    layer("OutputLayer", "Softmax", nin=8, nout=2, idropout=DROPOUT, layerName="head"),
    preprocessors={
        "0": preprocessor("FeedForwardToCnn", numChannels=1, inputHeight=3, inputWidth=3),
        "3": preprocessor("CnnToFeedForward", numChannels=2, inputHeight=2, inputWidth=2),
    },
)
COEFFICIENTS = [np.random.default_rng(0).uniform(0.1, 1, 10 + 8 + 18)]


@pytest.fixture
def path(tmp_path):
    return zips.write(tmp_path / "network.bin", NETWORK, COEFFICIENTS)


def refusal(path, **options):
    with pytest.raises(gp.GraphportError) as caught:
        gp.load(path, **options)
    return caught.value


def test_it_is_told_by_its_contents_and_can_be_inspected(path):
    summary = gp.inspect(path)
    assert (summary.format, summary.parameters) == ("dl4j", 36)
    assert summary.inputs[0].shape == ("batch", 9)


def test_training_leaves_frozen_layers_alone(path, rng):
    model = gp.load(path)
    before = {name: array.copy() for name, array in model.weights.items()}
    trainer = gp.Trainer(model, loss="cross_entropy", lr=0.05, train_mode=True)
    x = rng.normal(size=(16, 9)).astype(np.float32)
    labels = (x[:, 4] > 0).astype(int)
    for _ in range(20):
        trainer.step({"input": x}, labels)
    changed = {name for name, array in trainer.graph.weights.items() if not np.array_equal(array, before[name])}
    assert changed == {"1_gamma", "1_beta", "1_mean", "1_var", "3_W", "3_b"}


def test_dropout_and_batch_norm_keep_what_training_needs(path):
    nodes = list(gp.load(path).model.graph)
    [dropout] = [node for node in nodes if node.op_type == "Dropout"]  # the frozen layer drops nothing
    [norm] = [node for node in nodes if node.op_type == "BatchNormalization"]
    assert dropout.inputs[1].const_value.numpy() == 0.25
    assert norm.attributes["momentum"].value == pytest.approx(0.8)


def test_its_gradients_are_the_backprop_ops(path):
    backward = gp.grad(gp.load(path), wrt=["input"], seed=True)
    assert {"lrn_bp", "cubederivative"} <= {node.op_type for node in backward.model.graph}


@pytest.mark.parametrize(("name", "dtype"), [("HALF", np.float16), ("DOUBLE", np.float64), (None, np.float64)])
def test_the_network_computes_in_its_own_type(tmp_path, name, dtype):
    path = zips.write(tmp_path / "m.zip", sequence(dense(2, 1), dataType=name), [[2, 3, 4]], dtype)
    found = gp.Session(gp.load(path)).run({"input": np.array([[1, 10]], dtype)})["output"]
    np.testing.assert_array_equal(found, np.array([[36]], dtype), strict=True)


def test_images_of_another_shape_are_rejected(tmp_path):
    flatten = preprocessor("CnnToFeedForward", numChannels=1, inputHeight=2, inputWidth=3)
    network = sequence(layer("ZeroPaddingLayer", padding=[0] * 4), dense(6, 1), preprocessors={"1": flatten})
    session = gp.Session(gp.load(zips.write(tmp_path / "m.zip", network, [np.ones(7)])))
    with pytest.raises(gp.InvalidInput, match="1 x 2 x 3"):
        session.run({"input": np.ones((1, 1, 3, 2), np.float32)})


def test_everything_in_the_way_is_named_at_once(tmp_path):
    network = sequence(
        layer("Convolution1DLayer", "ReLU", nin=1, nout=1, rnnDataFormat="NCW", **KERNEL),
        dense(1, 1, sparkle=3),
        dense(1, 1, {"@class": "com.example.ActivationTanH"}),
        dense(1, 1, activation("ELU", beta=2.0)),
        {**dense(1, 1), "@class": "com.example.DenseLayer"},
        layer("SelfAttentionLayer", nin=1, nout=1),
        layer("util.MaskZeroLayer", underlying=layer("recurrent.SimpleRnn", "TanH", nin=1, nout=1)),
        glitter=True,
    )
    path = zips.write(tmp_path / "m.zip", network, [np.ones(99)], entries={"preprocessor.bin": b"\xac\xed\0\5"})
    error = refusal(path)
    assert isinstance(error, gp.NoOpNameFound)
    for cause in (
        "order of its weights", "sparkle=3", "com.example.ActivationTanH", "beta=2.0", "com.example.DenseLayer",
        "SelfAttentionLayer", "masks only", "glitter", "serialized Java object",
    ):  # fmt: skip
        assert cause in str(error)


@pytest.mark.parametrize(
    "described", [{"@class": "DenseLayer", "nin": 1, "nout": 1}, {"DenseLayer": {"nin": 1, "nout": 1}}]
)
def test_a_custom_layer_with_a_built_in_name(tmp_path, described):
    assert "custom DenseLayer" in str(refusal(zips.write(tmp_path / "m.zip", sequence(described), [[1, 2]])))


def test_the_part_before_a_custom_layer_can_be_had_but_not_the_part_after(tmp_path):
    network = sequence(dense(1, 1), {"@class": "com.example.Mine"}, dense(1, 1))
    path = zips.write(tmp_path / "m.zip", network, [[2, 3, 4, 5, 6]])
    assert gp.Session(gp.load(path, outputs=["layer0"])).run({"input": [[10]]})["layer0"] == 23
    network = graph(["x"], ["y"], mine=({"@class": "com.example.Mine"}, "x"), y=(dense(1, 1), "x"))
    assert "cannot be counted" in str(refusal(zips.write(tmp_path / "m.zip", network, [[2, 3, 4]])))


@pytest.mark.parametrize(
    ("network", "count", "cause"),
    [
        (sequence(dense(2, 3)), 8, "holds 8 coefficients, but the layers need 9"),
        (sequence(dense(2, 3)), 10, "holds 10 coefficients, but the layers need 9"),
        (sequence(dense(10**9, 10**9)), 1, "the layers need 1,000,000,001,000,000,000"),
        (sequence(dense(-2, 3)), 1, "shape [-2, 3]"),
        (graph(["x"], ["a"], a=(vertex("MergeVertex"), "x", "b"), b=(vertex("MergeVertex"), "a")), 0, "cycle"),
        ([], 0, "does not describe a Deeplearning4j network"),
    ],
)
def test_a_configuration_that_does_not_fit(tmp_path, network, count, cause):
    assert cause in str(refusal(zips.write(tmp_path / "m.zip", network, [np.ones(count)])))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"coefficients.bin": zips.row(COEFFICIENTS[0])[:-3]}, "coefficients.bin is truncated"),
        ({"configuration.json": "[" * 100_000}, "configuration.json does not describe"),
        ({"normalizer.bin": b"\xac\xed\0\5sr"}, "never read"),
        ({"normalizer.bin": zips.normalizer("CUSTOM")}, "CUSTOM"),
        ({"normalizer.bin": zips.normalizer("MULTI_STANDARDIZE", b"\0", b"\x7f\xff\xff\xff" * 2)}, "truncated"),
        ({"normalizer.bin": zips.normalizer("STANDARDIZE", b"\0", zips.row(np.ones(4)) * 2)}, "4 features"),
    ],
)
def test_a_damaged_entry(tmp_path, entries, cause):
    assert cause in str(refusal(zips.write(tmp_path / "m.zip", NETWORK, COEFFICIENTS, entries=entries)))


def test_a_changed_coefficient_fails_the_checksum(tmp_path):
    path = tmp_path / "m.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("configuration.json", json.dumps(sequence(dense(1, 1))))
        archive.writestr("coefficients.bin", zips.row(np.float32([1.5, 2])))
    path.write_bytes(path.read_bytes().replace(b"\x3f\xc0\0\0", b"\x3f\xc1\0\0"))
    assert "damaged" in str(refusal(path))


def test_a_bomb(path, monkeypatch):
    monkeypatch.setattr("graphport.importer.archive.SMALL_ENOUGH", 1 << 16)
    zips.write(path, NETWORK, [np.zeros(1 << 18)])
    assert "would unpack" in str(refusal(path))


def places(value):
    """Every (container, key) in some JSON."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("rounds", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_random_damage_gives_a_refusal_or_a_model(path, rounds):
    chance = random.Random(0)
    oddities = [None, -1, 0, 2**70, 1.5, float("nan"), "", "x", True, [], [0], [[]], {}, {"@class": 1}]
    refused = 0
    for _ in range(rounds):
        network = copy.deepcopy(NETWORK)
        holder, key = chance.choice(list(places(network)))
        holder[key] = chance.choice(oddities)
        coefficients = bytearray(zips.row(COEFFICIENTS[0].astype(np.float32)))
        if chance.random() < 0.3:
            network = NETWORK
            coefficients[chance.randrange(140)] = chance.randrange(256)
        zips.write(path, network, entries={"coefficients.bin": bytes(coefficients)})
        if chance.random() < 0.1:
            data = bytearray(path.read_bytes())
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            path.write_bytes(data)
        try:
            gp.load(path)
        except gp.GraphportError:
            refused += 1
    assert rounds / 2 < refused < rounds
