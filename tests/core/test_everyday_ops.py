import numpy as np
import pytest

import graphport as gp

torch = pytest.importorskip("torch")
F = torch.nn.functional

PAIRS = {
    **{
        name: (getattr(gp.ops, name), getattr(F, name)) for name in ("relu", "relu6", "gelu", "silu", "sigmoid", "tanh")
    },
    "leaky_relu": (lambda x: gp.ops.leaky_relu(x, slope=0.2), lambda x: F.leaky_relu(x, 0.2)),
    "softmax": (gp.ops.softmax, lambda x: x.softmax(-1)),
    "log_softmax": (lambda x: gp.ops.log_softmax(x, axis=1), lambda x: x.log_softmax(1)),
    "argmax": (lambda x: gp.ops.argmax(x, axis=1), lambda x: x.argmax(1)),
    "concat": (lambda x: gp.ops.concat([x, -x], 1), lambda x: torch.cat([x, -x], 1)),
    "nearest": (lambda x: gp.ops.resize(x, (7, 3), "nearest"), lambda x: F.interpolate(x, (7, 3))),
    "cubic": (lambda x: gp.ops.resize(x, (7, 3), "cubic"), lambda x: F.interpolate(x, (7, 3), mode="bicubic")),
    "linear": (
        lambda x: gp.ops.resize(x, (7, 3), channels_last=True),
        lambda x: F.interpolate(x.movedim(3, 1), (7, 3), mode="bilinear").movedim(1, 3),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_an_op_gives_pytorchs_result_on_arrays_and_in_a_graph(rng, name):
    ours, theirs = PAIRS[name]
    x = 4 * rng.standard_normal((2, 3, 4, 5), np.float32)
    builder = gp.GraphBuilder()
    graph = builder.build({"y": ours(builder.input("x", "float32", ["n", 3, 4, 5]))})
    for found in (ours(x), gp.Session(graph).run({"x": x})["y"]):
        np.testing.assert_allclose(found, theirs(torch.from_numpy(x)), atol=2e-5)
