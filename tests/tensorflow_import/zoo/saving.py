"""The ways of saving a model. Each decorator adds to `ZOO` a function that saves to a folder and returns inputs."""

import numpy as np
import pytest

from tests.tensorflow_import.oracle import tf

ZOO = {}
v1 = tf.compat.v1


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ids(high, *shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(high, size=shape).astype(dtype)


def text(*items):
    return np.array([item.encode() for item in items], object)


PADDED = np.array([[3, 1, 4, 1, 5], [9, 2, 0, 0, 0], [0, 0, 0, 0, 0]], np.int32)
SENTENCES = text("The cat sat.", "a dog, a CAT and a bird", "")


def keras_model(version, **inputs):
    """For a function from `keras`, its `layers` and the inputs to the outputs. An input is an array and a shape."""

    def register(build):
        def save(folder):
            keras = pytest.importorskip("keras" if version == 3 else "tf_keras")
            keras.utils.set_random_seed(0)
            symbols = [
                keras.Input(shape, dtype="string" if array.dtype == object else array.dtype.name, name=name)
                for name, (array, shape) in inputs.items()
            ]
            model = keras.Model(symbols if len(symbols) > 1 else symbols[0], build(keras, keras.layers, *symbols))
            for weight in model.weights:  # biases and statistics start as zeros and ones, which would hide faults
                if "float" in str(weight.dtype) and len(weight.shape) == 1:
                    weight.assign(weight + np.abs(normal(*weight.shape)) / 4)
            model.export(folder, verbose=False) if version == 3 else model.save(folder, save_format="tf")
            return {name: array for name, (array, _) in inputs.items()}

        ZOO[f"keras{version}_{build.__name__}"] = save
        return build

    return register


def module(**inputs):
    """For a function that takes a tf.Module to put its state in, and returns the serving function."""

    def register(build):
        def save(folder):
            root = tf.Module()
            root.scratch = f"{folder}_files"
            tf.io.gfile.makedirs(root.scratch)
            specs = [tf.TensorSpec(shape, tf.as_dtype(array.dtype), name) for name, (array, shape) in inputs.items()]
            root.serve = tf.function(build(root), input_signature=specs)
            tf.saved_model.save(root, folder, signatures=root.serve)
            return {name: array for name, (array, _) in inputs.items()}

        ZOO[f"module_{build.__name__}"] = save
        return build

    return register


def session_model(control_flow_v2=False, **inputs):
    """For a function that builds a TensorFlow 1 graph on placeholders."""

    def register(build):
        def save(folder):
            v1.enable_control_flow_v2() if control_flow_v2 else v1.disable_control_flow_v2()
            try:
                with tf.Graph().as_default(), v1.Session() as session:
                    v1.set_random_seed(0)
                    fed = {k: v1.placeholder(tf.as_dtype(a.dtype), shape, k) for k, (a, shape) in inputs.items()}
                    outputs = build(*fed.values())
                    session.run(v1.global_variables_initializer())
                    v1.saved_model.simple_save(session, folder, fed, outputs, v1.tables_initializer())
            finally:
                v1.enable_control_flow_v2()
            return {name: array for name, (array, _) in inputs.items()}

        ZOO[f"tf1_{build.__name__}"] = save
        return build

    return register
