"""Gradients of imported models against TensorFlow's."""

import json

import numpy as np
import pytest

import graphport as gp
from graphport.autodiff import differentiable_copy, parameters
from tests.autodiff.helper import check_differences, check_gradients, with_weights_as_inputs
from tests.tensorflow_import.oracle import load, tf

QUICK = "keras_alexnet_lrn keras_cnn3d module_cond module_stft_mel"
SLOW = (
    "keras_causal_decoder keras_cnn_dilated_decoder keras_cnn_mobile keras_multi_io keras_string_lookup keras_tabular "
    "keras_text_vectorization keras_transformer_encoder keras_unet_bilinear module_grad_conv3d module_signatures "
    "report_adjust_contrast report_assert_in_graph report_erfc report_maxpool_argmax report_resize_nearest "
    "report_same_transpose_dynamic report_select_nan report_slice_negative_stride tf1_checkpoint_mlp tf1_pbtxt_cnn "
    "tf1_saved_model_cnn"
)
MODELS = [*QUICK.split(), *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW.split())]

# TensorFlow cannot differentiate these once they are saved, as they hold loops or LRNGrad. For the last, its gradient
# is not the slope of its own forward pass.
BEYOND_TENSORFLOW = (
    "keras_bilstm_masked keras_convlstm2d keras_gru keras_lstm_stacked module_while_decode report_masked_lstm "
    "tf1_frozen_rnn_loop module_grad_conv2d report_avgpool_same"
)


def load_case(shared, name):
    folder = shared / "cases" / "models" / name
    case, feeds = json.loads((folder / "case.json").read_text()), dict(np.load(folder / "inputs.npz"))
    graph = gp.load(folder / case["model"], *((case["inputs"], case["outputs"]) if "." in case["model"] else ()))
    results = {of: y for of, y in np.load(folder / "expected.npz").items() if y.dtype.kind == "f"}
    return folder, case, graph, feeds, {of: y for of, y in results.items() if not of.startswith("d_")}


def from_tape(folder, case, feeds, seeds, weights):
    """For each output, TensorFlow's gradients by name: for the float inputs, and for all trainable variables."""
    model = tf.saved_model.load(str(folder / case["model"]))
    function = model.signatures[case.get("signature", "serving_default")]
    inputs = {name: tf.constant(array) for name, array in feeds.items()}
    sources = {name: x for name, x in inputs.items() if x.dtype.is_floating}
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(list(sources.values()))
        outputs = function(**inputs)
    for variable in tape.watched_variables():
        (name,) = (name for name, array in weights.items() if np.array_equal(array, variable.numpy()))
        sources[name] = variable
    return {of: tape.gradient(outputs[of], sources, tf.constant(seed)) for of, seed in seeds.items()}


def from_session(folder, case, feeds, seeds, weights):
    v1, path = tf.compat.v1, folder / case["model"]
    with tf.Graph().as_default() as graph, v1.Session() as session:
        tensors = {name: name for name in [*feeds, *seeds]}
        if path.suffix == ".meta":
            v1.train.import_meta_graph(str(path)).restore(session, str(path.with_suffix("")))
        elif path.is_dir():
            signature = v1.saved_model.load(session, ["serve"], str(path)).signature_def["serving_default"]
            tensors = {key: info.name for key, info in [*signature.inputs.items(), *signature.outputs.items()]}
        else:
            parse = pytest.importorskip("google.protobuf.text_format").Parse
            text = path.suffix == ".pbtxt"
            v1.import_graph_def(
                parse(path.read_text(), v1.GraphDef()) if text else v1.GraphDef.FromString(path.read_bytes()), name=""
            )
        tensors |= {name: f"{name}:0" for name in weights}
        sources = [*(name for name, array in feeds.items() if array.dtype.kind == "f"), *weights]
        xs = [graph.get_tensor_by_name(tensors[name]) for name in sources]
        found = {of: v1.gradients(graph.get_tensor_by_name(tensors[of]), xs, seed) for of, seed in seeds.items()}
        fetches = {of: {name: g for name, g in zip(sources, gs) if g is not None} for of, gs in found.items()}
        return session.run(fetches, {tensors[name]: array for name, array in feeds.items()})


@pytest.mark.parametrize("name", MODELS)
def test_model_gradients_match_tensorflow(name, shared, rng, tmp_path):
    folder, case, graph, feeds, results = load_case(shared, name)
    seeds = {of: np.asarray(rng.normal(size=y.shape), y.dtype) for of, y in results.items()}
    weights = {name: graph.weights[name] for name in parameters(differentiable_copy(graph))}
    oracle = from_session if "." in case["model"] or name.startswith("tf1") else from_tape
    for of, gradients in oracle(folder, case, feeds, seeds, weights).items():
        expected = {name: tf.convert_to_tensor(g).numpy() for name, g in gradients.items() if g is not None}
        fed = {name: np.char.decode(x).astype(object) if x.dtype.kind == "S" else x for name, x in feeds.items()}
        check_gradients(graph, of, fed, seeds[of], expected, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", BEYOND_TENSORFLOW.split())
def test_model_gradients_match_finite_differences(name, shared, rng):
    _, _, graph, feeds, results = load_case(shared, name)
    graph, weights = with_weights_as_inputs(graph)
    feeds |= weights
    floats = [name for name, x in feeds.items() if x.dtype.kind == "f"]
    for of in results:
        check_differences(graph, feeds, floats, rng, of=of, step=3e-4, tolerance=2e-2)


def recurrent_layers(layers):
    return {
        "masked_lstm": [layers.Masking(), layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.LSTM(2)],
        "masked_gru": [layers.Masking(), layers.GRU(3, reset_after=False, go_backwards=True, return_sequences=True)],
        "conv_lstm": [layers.Reshape((-1, 2, 2)), layers.ConvLSTM1D(2, 2, padding="same"), layers.BatchNormalization()],
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked_lstm", "masked_gru", "conv_lstm"])
@pytest.mark.filterwarnings("ignore")
def test_recurrent_gradients_match_keras(name, rng, tmp_path):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((None, 4), name="x"), *recurrent_layers(keras.layers)[name]])
    net.export(str(tmp_path / "net"), verbose=False)
    x = tf.constant(rng.normal(size=(3, 5, 4)) * (np.arange(5) < [[5], [2], [4]])[..., None], tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = net(x)
    seed, graph = rng.normal(size=y.shape).astype(np.float32), gp.load(tmp_path / "net")
    sources = {"x": x} | {variable.path: variable for variable in net.trainable_variables}
    expected = {name: g.numpy() for name, g in tape.gradient(y, sources, tf.constant(seed)).items()}
    assert {"x", *parameters(differentiable_copy(graph))} == set(expected)
    check_gradients(graph, "output_0", {"x": x.numpy()}, seed, expected, tmp_path)


EDGES = np.float32([[0, 0, 1, -1, 6, 1e-9], [0.5, -0.5, 3, -3, 30, -30]])

# What an import rule computes must also have the right slope at the points where it changes formula.
FUNCTIONS = {
    "stop_gradient": lambda x: x * tf.stop_gradient(x),
    "straight_through": lambda x: x + tf.stop_gradient(tf.round(x) - x),
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "leaky_relu": tf.nn.leaky_relu,
    "elu": tf.nn.elu,
    "selu": lambda x: tf.nn.selu(x - 1e-6),
    "softplus": tf.nn.softplus,
    "softsign": tf.nn.softsign,
    "gelu": tf.nn.gelu,
    "log_sigmoid": tf.math.log_sigmoid,
    "abs": tf.abs,
    "maximum": lambda x: tf.maximum(x, 0.0),
    "clip": lambda x: tf.clip_by_value(x, -1.0, 1.0),
    "reduce_max": lambda x: tf.reduce_max(tf.minimum(x, 1.0), 1),
    "reduce_prod": lambda x: tf.reduce_prod(x[:, 1:], 1),
    "log1p": lambda x: tf.math.log1p(tf.nn.relu(x) + x / 40),
    "expm1": lambda x: tf.math.expm1(x / 10),
    "erfc": tf.math.erfc,
    "lgamma": lambda x: tf.math.lgamma(tf.abs(x) + 1),
    "atan2": lambda x: tf.atan2(x[0], x[1]) * tf.atan2(x[1], x[0]),
    "divide_no_nan": lambda x: tf.math.divide_no_nan(x[1], tf.round(x[0]) * x[0]),
    "xlogy": lambda x: tf.math.xlogy(x[0], tf.abs(x[1])),
    "floormod": lambda x: tf.math.floormod(x[0] + 0.1, x[1]),
    "l2_normalize": lambda x: tf.math.l2_normalize(x[:, :2], 1),
    "cumulative_logsumexp": lambda x: tf.math.cumulative_logsumexp(x / 3, 1),
    "cross_entropy": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits([2, 0], x),
    "sigmoid_cross_entropy": lambda x: tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like(x), x),
    "segment_max": lambda x: tf.math.unsorted_segment_max(tf.transpose(x), [0, 0, 1, 1, 1, 0], 2),
    "complex_abs": lambda x: tf.abs(tf.complex(x[0], x[0] * x[1])),
    "spectrum": lambda x: tf.signal.irfft(tf.signal.rfft(x) ** 2),
    "inverse": lambda x: tf.linalg.inv(x[:, 1:3]),
    "cholesky": lambda x: tf.linalg.cholesky(x[:, :4] @ tf.transpose(x[:, :4])),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_slopes_at_edges_match_tensorflow(name, rng, tmp_path):
    x = tf.constant(EDGES)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = FUNCTIONS[name](x)
    seed = rng.normal(size=y.shape).astype(np.float32)
    graph = load(FUNCTIONS[name], EDGES)
    expected = {"x0:0": tf.convert_to_tensor(tape.gradient(y, x, tf.constant(seed))).numpy()}
    check_gradients(graph, graph.outputs[0].name, {"x0:0": EDGES}, seed, expected, tmp_path)
