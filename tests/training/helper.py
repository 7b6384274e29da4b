import io
import warnings

import numpy as np
import onnx

import graphport as gp
from graphport.ir import op
from graphport.maths import modes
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


def encoder(pooling=None, dropout=0.0):
    """Two layers of masked attention over embedded ids."""
    rng = np.random.default_rng(0)
    with gp.GraphBuilder() as builder:

        def weight(name, *shape):
            return builder.weight(name, rng.normal(0, 0.4, shape).astype("f"))

        ids, mask = (builder.input(name, "int64", ["n", "t"]) for name in ("input_ids", "attention_mask"))
        x = op.Gather(weight("words", 90, 8), ids)
        hidden = (1 - mask.astype("f"))[:, None] * -1e9
        for layer in range(2):
            q, k, v = (x @ weight(f"layer.{layer}.{name}", 8, 8) for name in "qkv")
            x = op.Tanh(x + modes.dropout(op.Softmax(q @ k.swapaxes(1, 2) + hidden) @ v, dropout * layer))
        return builder.build({"y": x if pooling is None else pooling(x) @ builder.weight("w", np.zeros((8, 3), "f"))})


def samples(count=20):
    x = np.random.default_rng(1).normal(size=(count, 4)).astype("f")
    return {"x": x, "label": x[:, :3].argmax(1), "value": np.sin(x[:, :3])}


def spied(trainer, stop_after=None, name="x"):
    """The batches that the trainer is given, each as one input and the target. It is interrupted after so many."""
    batches, step = [], trainer.step

    def spy(feeds, target):
        if len(batches) == stop_after:
            raise KeyboardInterrupt
        batches.append((feeds.get(name), target))
        return step(feeds, target)

    trainer.step = spy
    return batches


def assert_same_weights(a, b):
    assert a.weights.keys() == b.weights.keys()
    for name, weight in a.weights.items():
        np.testing.assert_array_equal(weight, b.weights[name], strict=True)
