"""Small Keras files, written without Keras."""

import io
import json
import zipfile

import h5py
import numpy as np

KERNEL = np.arange(6, dtype=np.float32).reshape(3, 2) / 5
BIAS = np.float32([1, -1])
X = np.float32([[1, 2, 3], [0, -1, 0.5]])
Y = X @ KERNEL + BIAS


def layer(kind, name, **config):
    return {"class_name": kind, "config": {"name": name, "trainable": True, **config}}


def dense(name="dense", **config):
    return layer("Dense", name, **{"units": 2, "activation": "linear", "use_bias": True} | config)


def sequential(*layers, shape=(None, 3)):
    first = layer("InputLayer", "x", batch_input_shape=shape, dtype="float32")
    return {"class_name": "Sequential", "config": {"name": "model", "layers": [first, *layers]}}


def write_h5(path, config=None, weights=None, version="2.4.0", backend="tensorflow"):
    """`weights` has each layer's arrays by name."""
    weights = {"dense": {"dense/kernel:0": KERNEL, "dense/bias:0": BIAS}} if weights is None else weights
    with h5py.File(path, "w") as file:
        file.attrs.update(
            model_config=json.dumps(config or sequential(dense())), keras_version=version, backend=backend
        )
        for name, arrays in weights.items():
            group = file.create_group(f"model_weights/{name}")
            group.attrs["weight_names"] = np.array([key.encode() for key in arrays], "S")
            group.update(arrays)
    return path


def hdf5_bytes(arrays):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.update(arrays)
    return buffer.getvalue()


def keras_entries():
    """What a .keras file holds."""
    return {
        "metadata.json": json.dumps({"keras_version": "3.5.0"}).encode(),
        "config.json": json.dumps(sequential(dense())).encode(),
        "model.weights.h5": hdf5_bytes({"layers/dense/vars/0": KERNEL, "layers/dense/vars/1": BIAS}),
    }


def write_zip(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in entries.items():
            archive.writestr(name, contents)
    return path


def write_folder(path, entries):
    path.mkdir()
    for name, contents in entries.items():
        (path / name).write_bytes(contents)
    return path
