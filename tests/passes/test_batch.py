"""Freeing a fixed batch size. PyTorch, which never fixed it, is the oracle."""

import numpy as np
import pytest

import graphport as gp
from tests.models import model, stock

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)
        self.token = nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, x):
        return self.function(self, x, *self.layers)


def classifier(net, x, conv, dense):
    y = nn.functional.interpolate(conv(x), size=(3, 3))
    shuffled = y.view(len(x), 2, 2, 3, 3).transpose(1, 2).reshape(len(x), -1)
    return dense(shuffled)


def transformer(net, x, attention):
    tokens = torch.cat([net.token.expand(len(x), -1, -1), x], 1)
    return attention(tokens, tokens, tokens, need_weights=False)[0][:, 0]


NETS = {
    "classifier": lambda: (Net(classifier, nn.Conv2d(3, 4, 3), nn.Linear(36, 5)), (3, 6, 6)),
    "transformer": lambda: (Net(transformer, nn.MultiheadAttention(8, 2, batch_first=True)), (5, 8)),
    "lstm": lambda: (Net(lambda net, x, lstm: lstm(x)[0], nn.LSTM(8, 3, batch_first=True)), (5, 8)),
}


@pytest.mark.parametrize("optimized", [False, True])  # which folds every size into a constant
@pytest.mark.parametrize("fixed", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NETS)
def test_any_number_of_examples_runs(name, fixed, optimized, tmp_path):
    net, shape = NETS[name]()
    path = tmp_path / "fixed.onnx"
    torch.onnx.export(net.eval(), (torch.randn(fixed, *shape),), path, input_names=["x"], dynamo=False)
    if optimized:
        gp.save(gp.optimize(gp.load(path)), path)
    graph = gp.load(path, shapes={"x": [None, *shape]})
    assert graph.inputs[0].shape[0] == graph.outputs[0].shape[0] == "batch"
    gp.save(graph, tmp_path / "free.onnx")
    for count in 1, 5:
        x = torch.randn(count, *shape)
        (got,) = stock(tmp_path / "free.onnx", {"x": x.numpy()}).values()
        np.testing.assert_allclose(got, net(x).detach(), atol=1e-5)


def test_a_batch_axis_that_was_squeezed_away():
    proto = model("g (float[1, 3] x) => (float[3] y) { s = Squeeze(x) y = Relu(s) }")
    session = gp.Session(gp.load(proto, shapes={"x": ["n", 3]}))
    assert session.run({"x": [[1, -2, 3], [4, 5, -6]]})["y"].tolist() == [1, 0, 3, 4, 5, 0]


@pytest.mark.parametrize(
    ("body", "shape", "message"),
    [
        ("f = Reshape(x, flat) y = Softmax(f)", [None, 3], "'y' does not hold what each example gives"),
        ("y = Gather(x, first)", [None, 3], "cannot be freed"),
        ("y = Relu(x)", [None, None], "only the batch size can be freed"),
    ],
)
def test_what_cannot_be_freed_is_refused(body, shape, message):
    proto = model(f"g (float[1, 3] x) => (float[3] y) {{ {body} }}", flat=[3], first=0)
    with pytest.raises(gp.Unsupported, match=message):
        gp.load(proto, shapes={"x": shape})


def test_a_second_input_is_pointed_out():
    proto = model("g (float[1, 3] a, float[1, 3] b) => (float[1, 3] y) { y = Gemm <transA = 1> (a, b) }")
    with pytest.raises(gp.Unsupported, match="If 'b' has a batch too"):
        gp.load(proto, shapes={"a": [None, 3]})
