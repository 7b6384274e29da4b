"""The loss follows PyTorch's, step after step, on onnxruntime and on the kernels."""

import numpy as np
import pytest

import graphport as gp
from tests.training.helper import exported

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

LOSSES = {
    "mse": F.mse_loss,
    "cross_entropy": F.cross_entropy,
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
}
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def follow(module, batches, loss, optimizer="adamw", ending=None, **settings):
    graph = exported(module if ending is None else nn.Sequential(module, ending), batches[0][0])
    trainer, theirs = (
        gp.Trainer(graph, loss, optimizer, **settings),
        OPTIMIZERS[optimizer](module.parameters(), **settings),
    )
    for x, target in batches:
        theirs.zero_grad()
        expected = LOSSES[loss](module(torch.from_numpy(x)), torch.from_numpy(target))
        expected.backward()
        theirs.step()
        assert trainer.step({"x": x}, target) == pytest.approx(expected.item(), rel=1e-4)
    (y,) = gp.Session(trainer.graph).run({"x": x}).values()
    expected = (ending or nn.Identity())(module(torch.from_numpy(x)))
    np.testing.assert_allclose(y, expected.detach(), rtol=1e-3, atol=1e-4)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("sgd", {}),
        ("sgd", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
        ("adam", {}),
        ("adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("adamw", {}),
        ("adamw", {"lr": 0.02, "weight_decay": 0.5}),
    ],
)
def test_optimizers_for_50_steps(rng, engine, optimizer, settings):
    module = nn.Sequential(nn.Linear(7, 19), nn.Tanh(), nn.Linear(19, 3))
    batches = [(x, np.sin(x[:, :3])) for x in (normal(rng, 5 + step % 3, 7) for step in range(50))]
    follow(module, batches, "mse", optimizer, **settings)


@pytest.mark.parametrize(
    ("loss", "ending"),
    [
        ("cross_entropy", None),
        ("cross_entropy", nn.Softmax(1)),
        ("cross_entropy", nn.LogSoftmax(1)),
        ("binary_cross_entropy", None),
        ("binary_cross_entropy", nn.Sigmoid()),
    ],
)
def test_cross_entropies_take_logits_even_where_they_saturate(rng, engine, loss, ending):
    target = np.array([0, 3, -100, 2, 1, 3]) if loss == "cross_entropy" else rng.random((6, 4), np.float32)
    follow(nn.Linear(5, 4), [(normal(rng, 6, 5) * 200, target) for _ in range(3)], loss, ending=ending)


def block(x, first, norm, second, skip):
    return F.relu(second(F.relu(norm(first(x)))) + skip(x)).mean((2, 3))


def recurrent(x, layer, head):
    outputs, state = layer(x)
    return head(outputs[:, -1] + outputs.mean(1)) + state[-1].sum((0, 2))[:, None] * torch.arange(5) / 50


def stored_norm(channels):
    """With outputs on both sides of ReLU6's range, and a channel that is switched off."""
    norm = nn.BatchNorm2d(channels)
    with torch.no_grad():
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.5, 2)
        norm.bias.normal_(2, 2)
        norm.weight.normal_()
        norm.weight[0] = 0
    return norm


def last_output(x, layer, head):
    outputs, state = layer(x)
    return head(outputs[:, -1]) + state.sum((0, 2))[:, None] * torch.arange(5) / 50


def encoder():
    layer = nn.TransformerEncoderLayer(12, 3, 20, 0, "gelu", batch_first=True)
    return Apply(
        lambda x, embed, layer, head: head(layer(embed(x))[:, 0]), nn.Embedding(9, 12), layer, nn.Linear(12, 5)
    )


# Each has 5 classes: the module, the shape of a sample, and that of its labels.
NETWORKS = {
    "cnn": (
        lambda: nn.Sequential(
            *(nn.Conv2d(3, 18, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
            *(nn.Conv2d(18, 6, 3, groups=3), nn.Hardswish(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(24, 5)),
        ),
        (3, 11, 12),
        (),
    ),
    "residual": (
        lambda: Apply(
            block, nn.Conv2d(3, 7, 3, 2, 1), nn.BatchNorm2d(7), nn.Conv2d(7, 5, 3, 1, 1), nn.Conv2d(3, 5, 1, 2)
        ),
        (3, 9, 8),
        (),
    ),
    "depthwise": (
        lambda: nn.Sequential(
            *(nn.Conv2d(3, 19, 1), stored_norm(19), nn.ReLU6()),
            *(nn.Conv2d(19, 19, 3, 2, 1, groups=19, bias=False), stored_norm(19), nn.ReLU6()),
            *(nn.Conv2d(19, 5, 1), stored_norm(5), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        ),
        (3, 9, 8),
        (),
    ),
    "resized": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 17, 1), nn.Upsample(scale_factor=2), nn.Tanh()),
            *(nn.Upsample(scale_factor=(1.5, 0.7), mode="bilinear"), nn.Conv2d(17, 5, 1)),
            *(nn.Upsample((7, 9), mode="bilinear", align_corners=True), nn.Upsample((5, 11))),
        ),
        (2, 4, 5),
        (5, 11),
    ),
    "3-d": (
        lambda: nn.Sequential(
            nn.Conv3d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool3d(2), nn.Flatten(), nn.Linear(48, 5)
        ),
        (2, 4, 5, 6),
        (),
    ),
    "segmentation, with the classes first": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 6, 3, 2, 1), nn.GroupNorm(2, 6), nn.SiLU(), nn.ConvTranspose2d(6, 5, 3, 2, 1)
        ),
        (2, 5, 5),
        (5, 5),
    ),
    "tagger, transposed to have the classes first": (
        lambda: Apply(
            lambda x, c, d: d(c(x).transpose(1, 2)).transpose(1, 2), nn.Conv1d(2, 6, 3, padding=1), nn.Linear(6, 5)
        ),
        (2, 5),
        (5,),
    ),
    "attention with a learnt bias": (
        lambda: Apply(
            lambda x, q, b: ((q(x) @ x.transpose(1, 2) / 2 + b.weight).softmax(-1) @ x).mean(1),
            nn.Linear(5, 5),
            nn.Linear(4, 4),
        ),
        (4, 5),
        (),
    ),
    "transformer": (encoder, (7,), ()),
    "lstm": (
        lambda: Apply(recurrent, nn.LSTM(3, 9, 2, batch_first=True, bidirectional=True), nn.Linear(18, 5)),
        (6, 3),
        (),
    ),
    "gru": (
        lambda: Apply(last_output, nn.GRU(3, 9, 2, batch_first=True, bidirectional=True), nn.Linear(18, 5)),
        (6, 3),
        (),
    ),
    "rnn": (lambda: Apply(last_output, nn.RNN(3, 18, 2, batch_first=True), nn.Linear(18, 5)), (6, 3), ()),
    "rnn with relu": (
        lambda: Apply(last_output, nn.RNN(3, 7, 1, "relu", False, batch_first=True), nn.Linear(7, 5)),
        (6, 3),
        (),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks(rng, engine, name):
    make, sample, labels = NETWORKS[name]
    draw = (lambda *shape: rng.integers(9, size=shape)) if name == "transformer" else lambda *shape: normal(rng, *shape)
    batches = [(draw(count, *sample), rng.integers(5, size=(count, *labels))) for count in (4, 3, 4, 1, 4)]
    follow(make(), batches, "cross_entropy", "sgd", lr=0.1, momentum=0.9)
