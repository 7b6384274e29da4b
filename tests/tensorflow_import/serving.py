"""Saves a function as a serving team would, and runs the SavedModels that graphport writes."""

import numpy as np

import graphport as gp
from tests.tensorflow_import.oracle import as_array, tf


def served(function, folder, name, strings):
    """The imported graph of a signature with one input of strings, and TensorFlow's outputs by name."""
    strings = np.array(strings, object)
    module = tf.Module()
    module.state = getattr(function, "state", [])
    spec = tf.TensorSpec([None] * strings.ndim, tf.string, name)
    module.serve = tf.function(function, input_signature=[spec], autograph=False)
    tf.saved_model.save(module, str(folder / "source"), signatures=module.serve)
    expected = {key: as_array(value.numpy()) for key, value in module.serve(tf.constant(strings)).items()}
    return gp.load(folder / "source"), expected


def in_tensorflow(graph, feeds, folder):
    gp.save(graph, folder / "written", "savedmodel")
    model = tf.saved_model.load(str(folder / "written"))
    results = model.signatures["serving_default"](**{key: tf.constant(value) for key, value in feeds.items()})
    return {key: value.numpy() for key, value in results.items()}


def in_order(results, expected):
    return [as_array(results[key]) for key in expected]
