"""Gradients of exported nets against PyTorch's, for the input and for exactly the net's parameters."""

import pytest

import graphport as gp
from graphport.autodiff import differentiable_copy, parameters
from tests.autodiff.helper import check_gradients

torch = pytest.importorskip("torch")

from tests.autodiff.nets import NETS, Scripted  # noqa: E402


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NETS)
def test_gradients_match_pytorch(name, tmp_path):
    torch.manual_seed(0)
    make, shape = NETS[name]
    net, path = make().eval(), tmp_path / "net.onnx"
    for key, tensor in net.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 2) if key.endswith("running_var") else (-0.5, 0.5)))
    torch.onnx.export(
        torch.jit.script(net) if isinstance(net, Scripted) else net,
        (torch.randn(shape),),
        path,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": {0: "batch"}},
        opset_version=20,
        do_constant_folding=False,  # it would merge and rename the parameters
        dynamo=False,
    )
    x = torch.randn(shape[0] + 1, *shape[1:], requires_grad=True)
    y, sources = net(x), {"x": x, **dict(net.named_parameters())}
    seed = torch.randn_like(y)
    expected = {key: g.numpy() for key, g in zip(sources, torch.autograd.grad(y, list(sources.values()), seed))}

    graph = gp.load(path)
    assert {"x", *parameters(differentiable_copy(graph))} == set(sources)
    check_gradients(graph, "y", {"x": x.detach().numpy()}, seed.numpy(), expected, tmp_path)
