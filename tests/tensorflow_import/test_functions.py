"""SavedModels as TF Hub publishes them, with functions but no signature; chunked files; ranks that are left open."""

import struct

import brotli
import numpy as np
import pytest

import graphport as gp
from graphport.schemas.tensorflow import messages
from graphport.schemas.varint import encode_varints
from tests.tensorflow_import.oracle import assert_close, load_graph_def, run, tf

X = np.float32([[1, -2, 3], [0.5, 4, -1]])
ROWS = tf.TensorSpec([None, 3])


class Encoder(tf.Module):
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.kernel = tf.Variable(rng.normal(size=(3, 3)).astype("f"))  # every one is called "Variable"
        self.bias = tf.Variable(rng.normal(size=3).astype("f"), trainable=False)
        self.scale = tf.constant(rng.normal(size=3).astype("f"))

    @tf.function
    def __call__(self, x, training=False, momentum=0.75):
        y = (x @ self.kernel + self.bias) * self.scale * momentum
        return tf.nn.dropout(y, 0.5) if training else y


def check(path, expected, feeds, **options):
    graph = gp.load(path, **options)
    assert [port.name for port in graph.outputs] == list(expected)
    for got in run(graph, feeds):
        assert_close(got, [np.asarray(value) for value in expected.values()])
    return graph


def test_call_takes_its_default_arguments(tmp_path):
    model = Encoder(0)
    for training in True, False:
        model.__call__.get_concrete_function(ROWS, training, tf.TensorSpec([]))
    tf.saved_model.save(model, tmp_path, signatures={})
    graph = check(tmp_path, {"output_0": model(X)}, {"x": X})
    assert list(gp.Trainer(graph).trainable) == [name for name, w in graph.weights.items() if w.ndim == 2]


def test_a_named_function_of_a_nested_object(tmp_path):
    root = tf.Module()
    root.first, root.second = Encoder(1), Encoder(2)
    root.both = tf.function(lambda inputs: {"b": root.second(inputs["q"]), "a": root.first(inputs["p"])})
    root.both.get_concrete_function({"q": ROWS, "p": ROWS})
    root.second.__call__.get_concrete_function(ROWS)
    tf.saved_model.save(root, tmp_path, signatures={})
    with pytest.raises(gp.InvalidInput, match=r"--signature can be both, first.__call__, second.__call__"):
        gp.load(tmp_path)
    assert set(gp.inspect(tmp_path).signatures) == {"both", "first.__call__", "second.__call__"}
    check(tmp_path, {"a": root.first(X), "b": root.second(-X)}, {"p": X, "q": -X}, signature="both")
    check(tmp_path, {"output_0": root.second(X)}, {"x": X}, signature="second.__call__")


def test_traces_that_differ_are_listed(tmp_path):
    root = tf.Module()
    root.__call__ = tf.function(lambda x: (x + x, x * x))
    for spec in ROWS, tf.TensorSpec([2], tf.int32):
        root.__call__.get_concrete_function(spec)
    tf.saved_model.save(root, tmp_path, signatures={})
    with pytest.raises(gp.InvalidInput, match=r"__call__#0 \(x: float32\[\?, 3\]\); __call__#1 \(x: int32\[2\]\)"):
        gp.load(tmp_path)
    x = np.int32([3, 5])
    check(tmp_path, {"output_0": x + x, "output_1": x * x}, {"x": x}, signature="__call__#1")


def test_tables_and_assets_are_bound(tmp_path):
    (tmp_path / "words.txt").write_text("red\ngreen\nblue\n")
    root = tf.Module()
    words = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    root.table = tf.lookup.StaticHashTable(words, 3)
    root.counts = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)
    root.counts.insert(tf.constant([0, 2], tf.int64), [10.0, 30.0])
    root.__call__ = tf.function(
        lambda text: root.counts.lookup(root.table.lookup(text)), [tf.TensorSpec([None], tf.string)]
    )
    tf.saved_model.save(root, tmp_path / "model", signatures={})
    text = np.array([b"blue", b"pink", b"red"], object)
    check(tmp_path / "model", {"output_0": root.__call__(text)}, {"text": text})


def test_a_keras_2_model_without_its_signature(tmp_path):
    keras = pytest.importorskip("tf_keras")
    layers = [keras.layers.Dense(4, input_shape=[3]), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    model = keras.Sequential(layers)
    model(X, training=True)
    tf.saved_model.save(model, tmp_path, signatures={})
    graph = gp.load(tmp_path)
    assert_close(list(gp.Session(graph).run({graph.inputs[0].name: X}).values()), [model(X).numpy()])


def riegeli(records):
    """One Brotli chunk for each record, after the format's specification, with zeros for the hashes."""
    chunks = [struct.pack("<8xQ8xc7xQ", 0, b"s", 0)]
    for record in records:
        sizes, contents = (
            encode_varints(len(x)) + brotli.compress(x, quality=1) for x in (encode_varints(len(record)), record)
        )
        data = b"b" + encode_varints(len(sizes)) + sizes + contents
        chunks.append(struct.pack("<8xQ8xcB6xQ", len(data), b"r", 1, len(record)) + data)
    stream = b"".join(chunks)
    return b"".join(b"\xff" * 24 + stream[start : start + 65512] for start in range(0, len(stream), 65512))


@pytest.fixture
def chunked(tmp_path, rng):
    """A SavedModel split as TensorFlow would: a constant's bytes, the later nodes and a function are chunks apart."""
    table = rng.normal(size=(3, 20_000)).astype("f")
    root = tf.Module()
    constant = tf.constant(table)
    root.f = tf.function(lambda x: {"y": x @ constant}, [tf.TensorSpec([None, 3], name="x")])
    tf.saved_model.save(root, tmp_path, root.f)
    saved = messages.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    (tmp_path / "saved_model.pb").unlink()
    graph = saved.meta_graphs[0].graph_def
    to_graph = [{"field": 2}, {"index": 0}, {"field": 2}]
    number, node = max(enumerate(graph.node), key=lambda pair: pair[1].ByteSize())
    to_content = [
        {"field": 1},
        {"index": number},
        {"field": 5},
        {"map_key": {"s": "value"}},
        {"field": 8},
        {"field": 4},
    ]
    parts = [([*to_graph, *to_content], node.attr["value"].tensor.tensor_content)]
    node.attr["value"].tensor.ClearField("tensor_content")
    parts.append((to_graph, messages.GraphDef(node=graph.node[number:]).SerializeToString()))
    del graph.node[number:]
    parts.append(([*to_graph, {"field": 2}, {"field": 1}, {"index": 0}], graph.library.function[0].SerializeToString()))
    graph.library.function[0].Clear()
    fields = [{"field_tag": path, "message": {"chunk_index": k}} for k, (path, _) in enumerate(parts, 1)]
    plan = messages.ChunkMetadata(message={"chunk_index": 0, "chunked_fields": fields})
    records = [saved.SerializeToString(), *(chunk for _, chunk in parts), plan.SerializeToString()]
    (tmp_path / "saved_model.cpb").write_bytes(riegeli(records))
    return table


def test_a_chunked_saved_model(chunked, tmp_path):
    check(tmp_path, {"y": X @ chunked}, {"x": X})


def test_a_truncated_chunked_saved_model(chunked, tmp_path, rng):
    whole = (tmp_path / "saved_model.cpb").read_bytes()
    for end in rng.integers(1, len(whole), 20):
        (tmp_path / "saved_model.cpb").write_bytes(whole[:end])
        with pytest.raises(gp.InvalidModel, match="truncated"):
            gp.load(tmp_path)


@pytest.mark.parametrize(
    ("function", "rank"),
    [
        (lambda x: tf.nn.conv2d(x / 255 - 0.5, np.ones((1, 1, 3, 2), "f"), 1, "SAME"), 4),
        (lambda x: tf.raw_ops.MatMul(a=x, b=X), 2),
        (lambda x: tf.compat.v1.image.resize_bilinear(x[None], [4, 4]), 3),
        (tf.tanh, None),
        (lambda x: tf.reduce_sum(x, 4), None),
    ],
)
def test_an_open_rank_is_inferred_where_only_one_fits(function, rank):
    with tf.Graph().as_default() as source:
        function(tf.compat.v1.placeholder(tf.float32, name="x"))
    (port,) = load_graph_def(source.as_graph_def()).inputs
    assert (port.shape and len(port.shape)) == rank


def test_a_signature_may_start_at_an_inner_tensor_of_unknown_rank(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        inner = tf.abs(v1.placeholder(tf.float32))
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": inner}, {"y": inner * 2})
    assert_close([gp.Session(gp.load(tmp_path / "model")).run({"x": X})["y"]], [X * 2])
