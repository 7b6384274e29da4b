"""Models that parse tf.Example records: they take the features, and `execute` takes the records too."""

import numpy as np
import pytest
from google.protobuf import text_format

import graphport as gp
from graphport.schemas.examples import record_inputs
from tests.tensorflow_import.oracle import as_array, assert_close, load_graph_def, tf
from tests.tensorflow_import.oracle import run as run_both
from tests.tensorflow_import.serving import in_order, in_tensorflow, served

io = tf.io


def feature(*items):
    kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(items[0])]
    return tf.train.Feature(**{kind: {"value": items}})


def example(**features):
    return tf.train.Example(features={"feature": {k: feature(*v) for k, v in features.items()}}).SerializeToString()


RECORDS = [
    example(age=[31.0], city=[b"Oslo"], tags=[b"a", b"b", b"a"], clicks=[3, 1, 4, 1], size=[1.0, 2.0]),
    example(age=[70.0], clicks=[5, 9], size=[3.0, 0.0]),
    example(age=[0.0], city=["Zürich".encode()], tags=[b"c"], size=[0.0, 0.0]),
]
SEQUENCES = [
    text_format.Parse(text, tf.train.SequenceExample()).SerializeToString()
    for text in (
        """context { feature { key: "user" value { int64_list { value: 7 } } }
                     feature { key: "likes" value { bytes_list { value: ["x", "y"] } } } }
           feature_lists {
             feature_list { key: "at" value { feature { float_list { value: [1, 2] } }
                                              feature { float_list { value: [3, 4] } } } }
             feature_list { key: "seen" value { feature { int64_list { value: [1, 2, 3] } } feature {}
                                                feature { int64_list { value: 4 } } feature {} } } }""",
        """context { feature { key: "user" value { int64_list { value: 8 } } } }""",
    )
]


def defaults(records):
    x = io.parse_example(
        records,
        {
            "age": io.FixedLenFeature([], tf.float32),
            "city": io.FixedLenFeature([], tf.string, "?"),
            "size": io.FixedLenFeature([2, 1], tf.float32),
            "label": io.FixedLenFeature([2], tf.int64, [-1, 5]),
        },
    )
    classes = tf.tile([["no", "yes"]], [tf.shape(records)[0], 1])
    return {"y": x["size"][..., 0] * x["age"][:, None], "city": x["city"], "label": x["label"], "classes": classes}


def only_defaults(records):
    x = io.parse_example(records, {key: io.FixedLenFeature([1], tf.float32, [2.0]) for key in ("absent", "age")})
    return {"y": tf.concat([x["absent"], x["age"]], 1)}


def bag_of_words(records):
    x = io.parse_example(records, {"tags": io.VarLenFeature(tf.string), "clicks": io.VarLenFeature(tf.int64)})
    ids = x["tags"].with_values(tf.strings.to_hash_bucket_fast(x["tags"].values, 5))
    table = np.arange(10, dtype=np.float32).reshape(5, 2)
    return {"y": tf.nn.safe_embedding_lookup_sparse(tf.constant(table), ids), "z": tf.sparse.to_dense(x["clicks"])}


def ragged_and_padded(records):
    x = io.parse_example(
        tf.reshape(records, [-1]),
        {"tags": io.RaggedFeature(tf.string), "clicks": io.FixedLenSequenceFeature([2], tf.int64, True, -1)},
    )
    return {"y": x["tags"].to_tensor("-"), "z": x["clicks"]}


def one_at_a_time(records):
    def score(record):
        x = io.parse_single_example(
            record, {"age": io.FixedLenFeature([], tf.float32), "clicks": io.VarLenFeature(tf.int64)}
        )
        return x["age"] + tf.cast(tf.reduce_sum(tf.sparse.to_dense(x["clicks"])), tf.float32)

    return {"y": tf.map_fn(score, records, fn_output_signature=tf.float32)}


def single(record):
    spec = {
        "size": io.FixedLenFeature([2], tf.float32),
        "label": io.FixedLenFeature([], tf.int64, 3),
        "tags": io.VarLenFeature(tf.string),
        "clicks": io.RaggedFeature(tf.int64),
    }
    x = io.parse_single_example(record, spec)
    return {"y": x["size"], "z": tf.sparse.to_dense(x["tags"]), "sum": tf.reduce_sum(x["clicks"]) + x["label"]}


def sequences(seen):
    def model(records):
        context = {"user": io.FixedLenFeature([], tf.int64), "likes": io.VarLenFeature(tf.string)}
        steps = {"at": io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True), "seen": seen}
        if records.shape.rank:
            context, steps, lengths = io.parse_sequence_example(records, context, steps)
        else:
            context, steps = io.parse_single_sequence_example(records, context, steps)
            lengths = {"at": tf.shape(steps["at"])[0]}
        dense = tf.sparse.to_dense if isinstance(seen, io.VarLenFeature) else tf.RaggedTensor.to_tensor
        likes = tf.sparse.to_dense(context["likes"])
        return {"a": context["user"] + 1, "b": likes, "c": -steps["at"], "d": dense(steps["seen"]), "e": lengths["at"]}

    return model


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "function, records",
    [
        (defaults, RECORDS),
        slow(defaults, []),
        slow(only_defaults, RECORDS),
        slow(bag_of_words, RECORDS),
        slow(ragged_and_padded, RECORDS),
        slow(one_at_a_time, RECORDS),
        slow(single, RECORDS[0]),
        slow(sequences(io.VarLenFeature(tf.int64)), SEQUENCES),
        slow(sequences(io.RaggedFeature(tf.int64)), SEQUENCES),
        slow(sequences(io.VarLenFeature(tf.int64)), SEQUENCES[0]),
        slow(sequences(io.RaggedFeature(tf.int64)), SEQUENCES[0]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_features_or_records_give_what_tensorflow_gives(function, records, tmp_path):
    graph, expected = served(function, tmp_path, "examples", records)
    names = {name: name if name in [port.name for port in graph.outputs] else f"{name}_out" for name in expected}
    expected = {names[name]: value for name, value in expected.items()}
    want = list(expected.values())
    assert "examples" not in [port.name for port in graph.inputs]
    gp.save(graph, tmp_path / "model.onnx")
    for source in (graph, gp.load(tmp_path / "model.onnx")):
        assert_close(in_order(gp.Session(source).run({"examples": records}), expected), want)
    features = record_inputs(graph)["examples"].parse(np.array(records, object))
    assert_close(in_order(in_tensorflow(graph, features, tmp_path), expected), want)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    served(defaults, folder, "examples", RECORDS)
    return folder


def test_features_with_defaults_may_be_left_out(folder, caplog):
    graph = gp.load(folder / "source")
    assert "age, city (optional), label (optional), size" in caplog.text
    for got in run_both(graph, {"age": np.ones(2, np.float32), "size": np.ones((2, 2, 1), np.float32)}):
        results = dict(zip([port.name for port in graph.outputs], got))
        assert results["city_out"].tolist() == [b"?", b"?"]
        assert results["label_out"].tolist() == [[-1, 5], [-1, 5]]


@pytest.mark.parametrize(
    "record, message",
    [
        (example(size=[1.0, 2.0]), "Record 1 lacks the feature 'age'"),
        (example(age=[1], size=[1.0, 2.0]), "'age' has the kind int64_list, not float_list"),
        (example(age=[1.0], size=[1.0]), r"'size' has 1 values, not \[2, 1\]"),
        (b"\xff\xff", "Record 1 is not a serialized tf.Example"),
        (3, "takes serialized tf.Example records"),
    ],
)
def test_a_bad_record_is_named(folder, record, message):
    with pytest.raises(gp.InvalidInput, match=message):
        gp.Session(gp.load(folder / "source")).run({"examples": [RECORDS[0], record]})


def test_the_command_takes_a_tfrecord_file_or_numpy_strings_that_lost_their_last_zeros(folder, run):
    record = tf.train.Example.FromString(example(age=[2.0], size=[4.0, 0.0]))
    records = [record.SerializeToString(deterministic=True)]
    assert records[0].endswith(b"\0")
    with io.TFRecordWriter(str(folder / "a.tfrecord")) as writer:
        writer.write(records[0])
    np.save(folder / "a.npy", np.array(records))
    for data in (str(folder / "a.tfrecord"), f"examples={folder / 'a.npy'}"):
        run("execute", str(folder / "source"), "-i", data, "-o", str(folder / "y.npz"))
        assert np.load(folder / "y.npz")["y"].tolist() == [[8, 0]]


def test_records_that_have_other_uses_stay_an_input(tmp_path):
    def echoing(records):
        return {"y": defaults(records)["y"], "first": tf.strings.substr(records, 0, 1)}

    graph, expected = served(echoing, tmp_path, "examples", RECORDS)
    assert_close(in_order(gp.Session(graph).run({"examples": RECORDS}), expected), list(expected.values()))
    with pytest.raises(gp.NoOpNameFound, match="parse_examples"):
        gp.save(graph, tmp_path / "model.onnx")


def test_the_older_ops_and_features_named_as_inputs():
    with tf.Graph().as_default() as source:
        record = tf.compat.v1.placeholder(tf.string, name="record")
        parsed = tf.raw_ops.ParseSingleExample(
            serialized=record,
            dense_defaults=[tf.zeros(0)],
            num_sparse=1,
            sparse_keys=["clicks"],
            dense_keys=["age"],
            sparse_types=[tf.int64],
            dense_shapes=[[]],
        )
        tf.multiply(tf.cast(parsed.sparse_values[0], tf.float32), parsed.dense_values[0], "y")
    graph = load_graph_def(source.as_graph_def(), ["age", "clicks_values"], ["y"], shapes={"clicks_values": [2]})
    assert [str(port) for port in graph.inputs] == ["age: float32[]", "clicks_values: int64[2]"]
    assert as_array(gp.Session(graph).run({"record": RECORDS[1]})["y:0"]).tolist() == [350, 630]
