"""Each option follows PyTorch's losses for 50 steps."""

import copy
import io
import math
import warnings

import numpy as np
import onnx
import pytest

import graphport as gp
from graphport.ir import op
from graphport.maths import modes
from graphport.training import objective
from tests.models import stock
from tests.training.helper import exported

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

STEPS = 50


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # its other threads would only spin


def perceptron(outputs=3):
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, outputs))


def labeled(rng, *shape, count=STEPS):
    inputs = [rng.standard_normal((6, *shape), np.float32) for _ in range(count)]
    return [(x, x.reshape(6, -1)[:, :3].argmax(1)) for x in inputs]


def their_losses(module, batches, loss=F.cross_entropy, optimizer=None, accumulate=1, clip_norm=None, after=None):
    optimizer = optimizer or torch.optim.AdamW(module.parameters(), 0.01)
    losses = []
    for number, (x, target) in enumerate(batches, 1):
        value = loss(module(torch.from_numpy(x)), torch.from_numpy(target))
        (value / accumulate).backward()
        losses.append(value.item())
        if number % accumulate == 0:
            if clip_norm:
                nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            if after:
                after()
    return losses


def follows(trainer, batches, expected):
    assert [trainer.step({"x": x}, target) for x, target in batches] == pytest.approx(expected, rel=1e-3, abs=1e-5)


def assert_same_function(graph, module, x):
    (y,) = gp.Session(graph).run({"x": x}).values()
    np.testing.assert_allclose(y, module.eval()(torch.from_numpy(x)).detach(), rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("options", [{"clip_norm": 0.3}, {"accumulate": 4}, {"accumulate": 2, "clip_norm": 0.2}])
def test_clipping_and_accumulation(rng, engine, options):
    module, batches = perceptron(), labeled(rng, 5)
    trainer = gp.Trainer(exported(module, batches[0][0]), "cross_entropy", "sgd", 0.2, momentum=0.5, **options)
    optimizer = torch.optim.SGD(module.parameters(), 0.2, momentum=0.5)
    follows(trainer, batches, their_losses(module, batches, optimizer=optimizer, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"class_weight": [1, 4, 0.25]},
        {"label_smoothing": 0.2},
        {"ignore_label": 1},
        {"class_weight": [1, 4, 0.25], "label_smoothing": 0.2, "ignore_label": 0},
    ],
)
def test_options_of_the_cross_entropy(rng, engine, options):
    module, batches = perceptron(), labeled(rng, 5)
    for _, labels in batches:
        labels[0] = 2  # PyTorch gives NaN for a batch with no label that counts
    trainer = gp.Trainer(exported(module, batches[0][0]), "cross_entropy", lr=0.01, **options)
    loss = nn.CrossEntropyLoss(
        torch.tensor(options.get("class_weight", [1.0] * 3)),
        ignore_index=options.get("ignore_label", -100),
        label_smoothing=options.get("label_smoothing", 0),
    )
    follows(trainer, batches, their_losses(module, batches, loss))


def test_options_of_the_binary_cross_entropy(rng, engine):
    module = perceptron(2)
    batches = [(x, np.where(x[:, 2:4] > 1, -100, x[:, :2] > 0).astype("f")) for x, _ in labeled(rng, 5)]
    graph = exported(module, batches[0][0])
    trainer = gp.Trainer(graph, "binary_cross_entropy", lr=0.01, class_weight=[1, 3], label_smoothing=0.1)

    def loss(logits, target):
        counted = target != -100
        smoothed = target[counted] * 0.9 + 0.05
        return F.binary_cross_entropy_with_logits(logits[counted], smoothed, pos_weight=torch.tensor(3))

    follows(trainer, batches, their_losses(module, batches, loss))


@pytest.mark.parametrize(("schedule", "warmup"), [("constant", 7), ("linear", 0), ("cosine", 7)])
def test_schedules(rng, schedule, warmup):
    module, batches = perceptron(), labeled(rng, 5, count=1) * STEPS
    trainer = gp.Trainer(exported(module, batches[0][0]), "cross_entropy", lr=0.01)
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)
    rise = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-12, 1, warmup) if warmup else None
    fall = {
        "constant": lambda: torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0),
        "linear": lambda: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS - warmup),
        "cosine": lambda: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS - warmup),
    }[schedule]()
    scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, [rise, fall], [warmup]) if rise else fall
    data = dict(zip(("x", "label"), batches[0]))
    epochs = gp.fit(trainer, data, "label", epochs=STEPS, schedule=schedule, warmup=warmup)
    expected = their_losses(module, batches, optimizer=optimizer, after=scheduler.step)
    assert [epoch.loss for epoch in epochs] == pytest.approx(expected, rel=1e-3)
    assert trainer.lr == 0.01


def normalized():
    first = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4, momentum=0.2), nn.ReLU()
    return nn.Sequential(*first, nn.Flatten(), nn.Linear(24, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3))


@pytest.mark.parametrize("trainable", [None, ["4.*", "5.*", "6.*"]])
def test_batch_statistics_are_updated_in_trainable_layers(rng, engine, trainable):
    module, batches = normalized(), labeled(rng, 2, 4, 5)
    graph = exported(module, batches[0][0])
    trainer = gp.Trainer(graph, "cross_entropy", lr=0.01, train_mode=True, trainable=trainable)
    module.train()
    if trainable:
        module[:3].requires_grad_(False).eval()
    follows(trainer, batches, their_losses(module, batches))
    x, labels = batches[0]
    assert_same_function(trainer.graph, module, x)
    expected = F.cross_entropy(module(torch.from_numpy(x)), torch.from_numpy(labels)).item()
    assert trainer.evaluate({"x": x}, labels) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("train_mode", [True, False])
def test_a_model_exported_in_training_mode_is_saved_in_inference_mode(rng, train_mode):
    module, ((x, labels),) = nn.Sequential(*normalized(), nn.Dropout(0.5)), labeled(rng, 2, 4, 5, count=1)
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "input_names": ["x"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(copy.deepcopy(module), (torch.from_numpy(x),), file := io.BytesIO(), dynamo=False, **options)
    graph = gp.load(onnx.load_from_string(file.getvalue()))
    module.load_state_dict({name: torch.tensor(weight) for name, weight in graph.weights.items()}, strict=False)
    trainer = gp.Trainer(graph, "cross_entropy", lr=0, train_mode=train_mode)
    losses = {trainer.step({"x": x}, labels) for _ in range(2)}
    assert len(losses) == 1 + train_mode
    for _ in range(2):
        module.train(train_mode)(torch.from_numpy(x))
    assert_same_function(trainer.graph, module, x)


@pytest.mark.parametrize("shared_axes", [(), (1,)])
def test_dropout_drops_its_share_and_the_gradient_follows_the_same_mask(engine, shared_axes):
    with gp.GraphBuilder() as builder:
        scaled = builder.input("x", "float32", ["n", 50, 40]) * builder.weight("w", np.full((50, 40), 2, "f"))
        graph = builder.build({"y": modes.dropout(scaled, 0.3, shared_axes)})
    feeds = {"x": np.ones((1, 50, 40), "f")}
    runs = []
    for seed in (0, 0, 1):
        trainer = gp.Trainer(graph, "y", "sgd", lr=100, train_mode=True, seed=seed, trainable="w")
        assert trainer.evaluate(feeds) == pytest.approx(2)
        loss = trainer.step(feeds)
        runs.append(kept := trainer.graph.weights["w"] != 2)
        assert loss == pytest.approx(2 * kept.mean() / 0.7)
        assert kept.mean() == pytest.approx(0.7, abs=0.2 if shared_axes else 0.04)
        assert (kept == kept[0]).all() == bool(shared_axes)
    assert (runs[0] == runs[1]).all() and (runs[0] != runs[2]).any()


class Adapted(nn.Module):
    def __init__(self, layer, down, up, scale):
        super().__init__()
        self.layer, self.scale = layer.requires_grad_(False), scale
        self.down, self.up = nn.Parameter(torch.tensor(down)), nn.Parameter(torch.tensor(up))

    def forward(self, x):
        if isinstance(self.layer, nn.Conv2d):
            return self.layer(x) + F.conv2d(F.conv2d(x, self.down, stride=2, padding=1), self.up) * self.scale
        return self.layer(x) + x @ self.down @ self.up * self.scale


def test_lora_is_merged_into_the_saved_model(rng, engine):
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.Tanh(), nn.Linear(3, 4), nn.Flatten(), nn.Linear(32, 3)
    module, batches = nn.Sequential(*layers), labeled(rng, 2, 4, 5)
    graph = exported(module, batches[0][0])
    trainer = gp.Trainer(graph, "cross_entropy", lr=0.01, lora=2, lora_alpha=3)
    first = {name: parameter.weight for name, parameter in trainer.state.parameters.items()}
    assert len(first) == 6
    for index in (0, 2, 4):
        thin = (first[f"{index}.weight/lora_{side}"] for side in ("down", "up"))
        module[index] = Adapted(module[index], *thin, scale=1.5)
    follows(trainer, batches, their_losses(module, batches))
    assert_same_function(trainer.graph, module, batches[0][0])
    assert trainer.graph.weights.keys() == graph.weights.keys()


def test_lora_on_a_weight_that_is_rearranged_first(rng, engine):
    kernel = rng.standard_normal((2, 2, 2, 3), np.float32)  # as Keras stores it
    with gp.GraphBuilder() as builder:
        filters = builder.weight("kernel", kernel).transpose(3, 2, 0, 1)
        graph = builder.build({"y": op.Conv(builder.input("x", "float32", ["n", 2, 4, 5]), filters).mean([2, 3])})
    trainer, batches = gp.Trainer(graph, "cross_entropy", lr=0.01, lora=2), labeled(rng, 2, 4, 5)
    down, up = thin = nn.ParameterList(torch.tensor(each.weight) for each in trainer.state.parameters.values())

    def forward(x):
        return F.conv2d(x, (torch.tensor(kernel) + (down @ up).view(kernel.shape)).permute(3, 2, 0, 1)).mean((2, 3))

    follows(trainer, batches, their_losses(forward, batches, optimizer=torch.optim.AdamW(thin, 0.01)))
    np.testing.assert_allclose(
        trainer.graph.weights["kernel"], kernel + (down @ up).view(2, 2, 2, 3).detach().numpy(), 1e-3
    )


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(300, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.words(x).mean(1))


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("adamw", {"weight_decay": 0.5}, {}),
        ("adamw", {}, {"accumulate": 2, "clip_norm": 0.1}),
        ("adam", {"weight_decay": 0.1}, {}),
        ("sgd", {"momentum": 0.9}, {}),
    ],
)
def test_updating_only_the_rows_in_use_gives_the_same_table(rng, engine, monkeypatch, name, settings, options):
    monkeypatch.setattr(objective, "SPARSE_FROM", 1)
    batches = [(x, x[:, 0] % 3) for x in (rng.integers(0, 5 + 3 * step, (6, 4)) for step in range(STEPS))]
    module = Bag()
    trainer = gp.Trainer(exported(module, batches[0][0]), "cross_entropy", name, 0.02, **settings, **options)
    assert bool(trainer.objective.tables) == (name != "adam")  # whose decay moves every row in its own way
    kind = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[name]
    optimizer = kind(module.parameters(), 0.02, **settings)
    follows(trainer, batches, their_losses(module, batches, optimizer=optimizer, **options))
    np.testing.assert_allclose(trainer.graph.weights["words.weight"], module.words.weight.detach(), 1e-3, 1e-4)
    with pytest.raises(gp.InvalidInput, match="300"):
        trainer.step({"x": np.full((6, 4), 300)}, batches[0][1])


def test_the_exported_step_has_the_options_too(rng, tmp_path):
    module, batches = normalized(), labeled(rng, 2, 4, 5, count=4)
    options = {"train_mode": True, "clip_norm": 0.1, "class_weight": [1, 2, 3], "label_smoothing": 0.1}
    trainer = gp.Trainer(exported(module, batches[0][0]), "cross_entropy", "sgd", 0.5, **options)
    gp.save(trainer.step_graph(), tmp_path / "step.onnx")
    state = {}
    for x, labels in batches:
        outputs = stock(tmp_path / "step.onnx", {"x": x, "target": labels, **state})
        assert outputs.pop("loss") == pytest.approx(trainer.step({"x": x}, labels), rel=1e-4)
        state = {name.removeprefix("next/"): array for name, array in outputs.items()}
    np.testing.assert_allclose(state["1.running_var"], trainer.graph.weights["1.running_var"], rtol=1e-4)


def softmax(z):
    return op.Softmax(z, axis=-1)


def in_a_loop(z):
    (rows,) = gp.ir.loop(lambda i: (None, [], [softmax(z[:, i])]), [], trips=z.dim(1))
    return rows.mean(0)


def scattered_in_a_loop(z):
    def step(i, rows):
        return None, [op.ScatterND(rows, i.reshape(1, 1), softmax(z[:, i])[None])], []

    (rows,) = gp.ir.loop(step, [gp.ir.zeros([4, z.dim(0), 3], "float32")], trips=z.dim(1))
    return rows.mean(0)


def masked_mean(z):
    mask = (z[..., :1] > -1).astype("float32") * 0.9 + 0.1
    return (softmax(z) * mask).sum(1) / mask.sum(1)


PROBABILITIES = {
    "concat": lambda z: gp.ir.stack([softmax(z[:, step]) for step in range(4)], 1),
    "gather": lambda z: softmax(z)[:, -1],
    "slice": lambda z: softmax(z)[:, 1:3],
    "mean": lambda z: softmax(z).mean(1),
    "ensemble": lambda z: softmax(z[:, 0]) * 0.3 + softmax(z[:, 1]) * 0.7,
    "mixture": lambda z: (softmax(z[..., 0])[:, None] @ softmax(z))[:, 0],
    "spelled out": lambda z: (lambda e: e / e.sum(-1, keepdims=True))(op.Exp(z[:, 0])),
    "exp of log": lambda z: op.Exp(op.LogSoftmax(z, axis=-1)),
    "loop": in_a_loop,
    "scattered in a loop": scattered_in_a_loop,
    "masked mean": masked_mean,
}
LOGITS = {
    "attention": lambda z: (softmax(z[..., 0])[:, None] @ z)[:, 0],
    "swish": lambda z: (z * op.Sigmoid(z))[:, 0],
    "gate": lambda z: (op.Relu(z) * op.Sigmoid(z))[:, 0],
    "scaled": lambda z: op.Sigmoid(z[:, 0]) * 10,
}


@pytest.mark.parametrize("name", PROBABILITIES | LOGITS)
def test_the_losses_tell_probabilities_from_logits(rng, name):
    with gp.GraphBuilder() as builder:
        z = builder.input("x", "float32", ["n", 4, 5]) @ builder.weight("w", rng.standard_normal((5, 3), np.float32))
        graph = builder.build({"y": (PROBABILITIES | LOGITS)[name](z)})
    feeds = {"x": rng.standard_normal((6, 4, 5), np.float32)}
    y = torch.tensor(gp.Session(graph).run(feeds)["y"])
    labels = torch.tensor(rng.integers(3, size=y.shape[:-1]))
    flags = F.one_hot(labels, 3).float()
    if name in LOGITS:
        expected = F.cross_entropy(y, labels), F.binary_cross_entropy_with_logits(y, flags)
    else:
        expected = F.nll_loss(y.log().flatten(0, -2), labels.flatten()), F.binary_cross_entropy(y, flags)
    for loss, target, wanted in zip(("cross_entropy", "binary_cross_entropy"), (labels, flags), expected):
        trainer = gp.Trainer(graph, loss, "sgd", 0.01)
        assert trainer.step(feeds, target.numpy()) == pytest.approx(wanted.item(), rel=1e-4)
        assert -math.inf < trainer.evaluate(feeds, target.numpy()) < wanted
