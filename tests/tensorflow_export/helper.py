"""TensorFlow, to run what graphport writes."""

import pytest

import graphport as gp
from tests.export_cases.one_op import assert_same, expected

tf = pytest.importorskip("tensorflow")


def run_graphdef(path, feeds, outputs):
    def tensor(name):
        return name if ":" in name else f"{name}:0"

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        return session.run({name: tensor(name) for name in outputs}, {tensor(k): v for k, v in feeds.items()})


def loaded(source, folder):
    gp.save(source if isinstance(source, gp.Graph) else gp.load(source), folder, format="savedmodel")
    return tf.saved_model.load(str(folder))


def serve(model, feeds):
    return model.signatures["serving_default"](**{name: tf.constant(x) for name, x in feeds.items()})


def check(proto, feeds, folder, reference=False, tolerance=1e-4):
    """The model as a GraphDef gives in TensorFlow what it gives in ONNX."""
    wanted = expected(proto, feeds, reference)
    gp.save(gp.load(proto), folder / "model.pb")
    assert_same(run_graphdef(folder / "model.pb", feeds, wanted), wanted, tolerance)


def ops_in(path):
    return [node.op for node in tf.compat.v1.GraphDef.FromString(path.read_bytes()).node]
