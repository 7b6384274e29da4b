"""cuDNN's recurrent ops, which trace without a GPU. PyTorch's layers and Keras's own loops give the expected values."""

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import assert_close, load, run, tf
from tests.tensorflow_import.sweep import Dice

raw = tf.raw_ops
FEATURES = 3
UNITS = 4
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def torch_stack(mode, layers, direction, projected=0):
    """The module, its matrices and its biases. PyTorch orders and stacks them as cuDNN does."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    options = {"num_layers": layers, "bidirectional": direction == "bidirectional"}
    if mode == "lstm":
        module = torch.nn.LSTM(FEATURES, UNITS, proj_size=projected, **options)
    elif mode == "gru":
        module = torch.nn.GRU(FEATURES, UNITS, **options)
    else:
        module = torch.nn.RNN(FEATURES, UNITS, nonlinearity=mode.removeprefix("rnn_"), **options)
    matrices = []
    biases = []
    for name, parameter in module.requires_grad_(False).named_parameters():
        parts = np.split(parameter.numpy(), 1 if "_hr_" in name else GATES[mode])
        (matrices if name.startswith("weight") else biases).extend(parts)
    return module, matrices, biases


def torch_results(module, x, states, lengths):
    torch = pytest.importorskip("torch")
    packing = torch.nn.utils.rnn
    packed = packing.pack_padded_sequence(torch.tensor(x), lengths, enforce_sorted=False)
    first = tuple(map(torch.tensor, states))
    y, last = module(packed, first if len(first) == 2 else first[0])
    y, _ = packing.pad_packed_sequence(y, total_length=len(x))
    return [result.numpy() for result in (y, *(last if len(first) == 2 else [last]))]


STACKS = [
    ("CudnnRNNV3", "lstm", 2, "bidirectional", {"time_major": False}),
    pytest.param("CudnnRNNV3", "gru", 3, "bidirectional", {}, marks=pytest.mark.slow),
    pytest.param("CudnnRNNV3", "lstm", 2, "bidirectional", {"num_proj": 2}, marks=pytest.mark.slow),
    pytest.param("CudnnRNNV3", "rnn_relu", 1, "bidirectional", {"time_major": False}, marks=pytest.mark.slow),
    pytest.param("CudnnRNNV2", "gru", 1, "unidirectional", {}, marks=pytest.mark.slow),
    pytest.param("CudnnRNN", "rnn_tanh", 2, "unidirectional", {"dropout": 0.5}, marks=pytest.mark.slow),
    pytest.param("CudnnRNN", "lstm", 1, "unidirectional", {}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("op", "mode", "layers", "direction", "options"), STACKS)
def test_stacks(op, mode, layers, direction, options):
    dice = Dice(0)
    projected = options.get("num_proj", 0)
    module, matrices, biases = torch_stack(mode, layers, direction, projected)
    rows = layers * (2 if direction == "bidirectional" else 1)
    x = dice.normal(5, 2, FEATURES)
    states = [dice.normal(rows, 2, projected or UNITS), dice.normal(rows, 2, UNITS)][: 2 if mode == "lstm" else 1]
    lengths = [3, 5] if op == "CudnnRNNV3" else [5, 5]
    expected = torch_results(module, x, states, lengths)
    layout = {"rnn_mode": mode, "direction": direction}
    if op == "CudnnRNNV3":
        options = options | {"sequence_lengths": lengths}

    def function(x, h, c=0.0):
        parameters = raw.CudnnRNNCanonicalToParamsV2(
            num_layers=layers,
            num_units=UNITS,
            input_size=FEATURES,
            weights=matrices,
            biases=biases,
            num_proj=projected,
            **layout,
        )
        results = getattr(raw, op)(
            input=x, input_h=h, input_c=c, params=parameters, is_training=False, **layout, **options
        )
        return results[: len(expected)]

    arrays = [x, *states]
    if not options.get("time_major", True):
        arrays = [array.swapaxes(0, 1) for array in arrays]
        expected = [array.swapaxes(0, 1) for array in expected]
    graph = load(function, *arrays)
    for results in run(graph, {port.name: array for port, array in zip(graph.inputs, arrays)}):
        assert_close(results, expected)


@pytest.mark.slow
def test_parameters_come_apart_as_they_went_in():
    _, matrices, biases = torch_stack("lstm", 2, "bidirectional", projected=2)
    flat = np.concatenate([part.ravel() for part in matrices + biases])
    sizes = {"num_layers": 2, "num_units": UNITS, "input_size": FEATURES, "direction": "bidirectional", "num_proj": 2}

    def function(flat):
        counts = {"num_params_weights": len(matrices), "num_params_biases": len(biases)}
        parts = raw.CudnnRNNParamsToCanonicalV2(params=flat, **counts, **sizes)
        return parts, raw.CudnnRNNParamsSize(T=tf.float32, S=tf.int32, **sizes)

    for results in run(load(function, flat), {"x0:0": flat}):
        assert_close(results, [*matrices, *biases, np.int32([flat.size])])


def test_parameters_of_the_wrong_size_are_refused():
    x = np.zeros((5, 2, FEATURES), np.float32)
    h = np.zeros((1, 2, UNITS), np.float32)
    with pytest.raises(gp.InvalidModel, match="7 parameters"):
        load(lambda x: raw.CudnnRNN(input=x, input_h=h, input_c=h, params=np.ones(7, np.float32))[0], x)


def classifier(layers, x):
    return layers.Dense(2)(layers.Bidirectional(layers.LSTM(UNITS))(layers.Embedding(9, 3, mask_zero=True)(x)))


def tagger(layers, x):
    x = layers.Embedding(9, 3)(x)
    return layers.GRU(2, return_sequences=True)(layers.Bidirectional(layers.GRU(UNITS, return_sequences=True))(x))


def translator(layers, x):
    x = layers.Embedding(9, 3)(x)
    _, h, c = layers.LSTM(UNITS, return_state=True)(x)
    return layers.LSTM(UNITS, return_sequences=True)(x, initial_state=[h, c])


def backward_reader(layers, x):
    return layers.GRU(UNITS, go_backwards=True)(layers.Embedding(9, 3, mask_zero=True)(x))


def wide_forecaster(layers, x):
    return layers.LSTM(300)(layers.Conv1D(200, 2)(layers.Embedding(9, 3)(x)))


@pytest.mark.slow
@pytest.mark.parametrize("build", [classifier, tagger, translator, backward_reader, wide_forecaster])
def test_keras_models_as_a_gpu_machine_exports_them(build, monkeypatch, tmp_path):
    keras = pytest.importorskip("keras")
    tokens = np.int32([[3, 1, 4, 0, 0], [2, 7, 1, 8, 2]])
    inputs = keras.Input((None,), dtype="int32", name="tokens")
    model = keras.Model(inputs, build(keras.layers, inputs))
    dice = Dice(0)
    model.set_weights([w + 0.1 * dice.normal(*w.shape) for w in model.get_weights()])
    expected = [model(tokens).numpy()]
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: {"is_cuda_build": True, "is_rocm_build": False})
    model.export(tmp_path / "model", verbose=False)
    assert b"CudnnRNNV3" in (tmp_path / "model/saved_model.pb").read_bytes()

    graph = gp.load(tmp_path / "model")
    for results in run(graph, {"tokens": tokens}):
        assert_close(results, expected)
    gp.save(graph, tmp_path / "model.onnx")
    layers = [node for node in gp.load(tmp_path / "model.onnx").nodes() if node.op_type in ("LSTM", "GRU")]
    assert layers
    assert all(weights.is_initializer() for node in layers for weights in node.inputs[1:4])
    gp.save(graph, tmp_path / "for_cpu", "savedmodel")
    served = tf.saved_model.load(tmp_path / "for_cpu").signatures["serving_default"](tokens=tokens)
    assert_close([y.numpy() for y in served.values()], expected)
