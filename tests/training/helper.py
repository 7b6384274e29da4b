import io
import warnings

import numpy as np
import onnx

import graphport as gp
from tests.models import model


def exported(module, x):
    """A PyTorch module as a graph with the input x, whose batch size is free. Its weights keep their names."""
    import torch

    with torch.no_grad():  # the exporter would merge weights that are equal
        for tensor in (*module.parameters(), *(buffer for buffer in module.buffers() if buffer.is_floating_point())):
            tensor += 0.05 * torch.rand_like(tensor)
    file, options = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (torch.from_numpy(x),), file, dynamo=False, **options)
    return gp.load(onnx.load_from_string(file.getvalue()))


def dense(end="y = Identity(z)", outputs=3, batch="n", dtype="float", shape=None):
    """x[batch, 4] through two layers to z, and on as `end` says."""
    rng, kind = np.random.default_rng(0), {"float": "f4", "double": "f8", "float16": "f2"}[dtype]
    sizes = {"hidden.w": (4, 8), "hidden.b": 8, "out.w": (8, outputs), "out.b": outputs}
    body = f'a = Gemm(x, "hidden.w", "hidden.b") h = Tanh(a) z = Gemm(h, "out.w", "out.b") {end}'
    text = f"g ({dtype}[{batch}, 4] x) => ({dtype}{f'[{batch}, {outputs}]' if shape is None else shape} y) {{ {body} }}"
    return model(text, **{name: rng.normal(0, 0.5, size).astype(kind) for name, size in sizes.items()})


def samples(count=20):
    x = np.random.default_rng(1).normal(size=(count, 4)).astype("f")
    return {"x": x, "label": x[:, :3].argmax(1), "value": np.sin(x[:, :3])}


def assert_same_weights(a, b):
    assert a.weights.keys() == b.weights.keys()
    for name, weight in a.weights.items():
        np.testing.assert_array_equal(weight, b.weights[name], strict=True)
