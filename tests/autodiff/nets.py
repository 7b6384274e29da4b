"""Small PyTorch nets of many kinds. Each entry makes a module, and gives the shape of its input."""

import torch
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    """`forward(net, x)` over named layers. A tuple stands for a parameter of that shape."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.empty(part)) if isinstance(part, tuple) else part)

    def forward(self, x):
        return self.function(self, x)


class Scripted(nn.Module):
    """Its loop and its branch stay in the exported graph."""

    def __init__(self):
        super().__init__()
        self.cell, self.other = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        h, outputs = torch.zeros_like(x[:, 0]), []
        for t in range(x.size(1)):
            h = torch.tanh(self.cell(h) + x[:, t])
            if t % 2 == 1:
                h = h * torch.sigmoid(self.other(h))
            outputs.append(h)
        return torch.stack(outputs, 1)


def sequence(*layers):
    return nn.Sequential(*layers)


def residual(net, x):
    return F.relu(x + net.body(x))


def squeeze_and_excite(net, x):
    y = net.expand(x)
    return x + net.project(y * F.hardsigmoid(net.gate(F.adaptive_avg_pool2d(y, 1))))


def unet(net, x):
    skip = F.leaky_relu(net.down(x))
    y = F.interpolate(net.middle(F.max_pool2d(skip, 2)), scale_factor=2, mode="bilinear")
    return net.up(torch.cat([skip, y], 1))


def llama(net, x):
    h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * net.gain
    q, k, v = net.qkv(h).reshape(x.size(0), -1, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
    angles = torch.arange(x.size(1))[:, None] * torch.tensor([1, 0.1, 1, 0.1])
    q, k = (t * angles.cos() + torch.cat([-t[..., 2:], t[..., :2]], -1) * angles.sin() for t in (q, k))
    x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    gate, value = net.up(x).chunk(2, -1)
    return net.down(F.silu(gate) * value)


def vision_transformer(net, x):
    patches = net.patches(x).flatten(2).transpose(1, 2)
    return net.layer(torch.cat([net.token.expand(x.size(0), -1, -1), patches], 1) + net.positions)[:, 0]


def shifted_windows(net, x):
    return net.mix(torch.roll(F.pad(x, (0, 0, 1, 1), mode="replicate"), (1, -2), (1, 2)).flip(1)).repeat(1, 2, 1, 1)


def spatial_transformer(net, x):
    theta = net.locate(x.flatten(1)).view(-1, 2, 3)
    return F.grid_sample(x, F.affine_grid(theta, x.size(), align_corners=False), align_corners=False)


def message_passing(net, x):
    source, target = torch.tensor([0, 1, 1, 3, 4, 4]), torch.tensor([1, 2, 2, 0, 0, 3])
    messages = net.edge(x[:, source] * (x[:, source] - x[:, target]).norm(dim=-1, keepdim=True))
    return torch.zeros_like(x).scatter_add(1, target[None, :, None].expand_as(messages), messages)


def experts(net, x):
    weights, chosen = net.router(x).softmax(-1).topk(2)
    outputs = torch.einsum("bi,eio->beo", x, net.experts)
    return (outputs.gather(1, chosen[..., None].expand(-1, -1, 3)) * weights[..., None]).sum(1)


def embedded(net, x):
    ids = (x.detach().abs() * 2).long().clamp(max=4)
    return F.linear(net.norm(net.table(ids) * x[..., None]), net.table.weight).log_softmax(-1)


def packed(net, x):
    lengths = (x[:, :, 0].detach() > -0.5).sum(1).clamp(min=1)
    y, _ = net.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return nn.utils.rnn.pad_packed_sequence(y, batch_first=True, total_length=5)[0]


def edited(net, x):
    y = net.layer(x).clone()
    y[:, 1:3] = y[:, 3:5].exp()
    return y.masked_fill(x > 1, 0).cumsum(1).logsumexp(1) + y.var(1) + y.prod(1) + y.amax(1)


def transformer_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


IMAGE, SERIES, TOKENS = (2, 4, 8, 8), (2, 4, 12), (2, 5, 8)

NETS = {
    "perceptron": (lambda: sequence(nn.Linear(6, 9), nn.Tanh(), nn.Dropout(), nn.Linear(9, 1), nn.Sigmoid()), (3, 6)),
    "activations": (
        lambda: sequence(
            *(
                m
                for a in (nn.ELU(), nn.SELU(), nn.Softplus(), nn.Mish(), nn.CELU(2), nn.PReLU(6), nn.GELU("tanh"))
                for m in (nn.Linear(6, 6), a)
            )
        ),
        (3, 6),
    ),
    "lenet": (
        lambda: sequence(
            nn.Conv2d(4, 5, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(5, 6, 2),
            nn.AvgPool2d(2),
            nn.Flatten(),
            nn.Linear(6, 3),
        ),
        IMAGE,
    ),
    "alexnet": (
        lambda: sequence(
            nn.Conv2d(4, 8, 3, 2, 2), nn.ReLU(), nn.LocalResponseNorm(3, 0.5), nn.MaxPool2d(2, 2, ceil_mode=True)
        ),
        IMAGE,
    ),
    "resnet": (
        lambda: Net(residual, body=sequence(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))),
        IMAGE,
    ),
    "mobilenet": (
        lambda: Net(
            squeeze_and_excite,
            expand=sequence(nn.Conv2d(4, 8, 1), nn.ReLU6(), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish()),
            gate=nn.Conv2d(8, 8, 1),
            project=nn.Conv2d(8, 4, 1),
        ),
        IMAGE,
    ),
    "resnext": (
        lambda: sequence(nn.Conv2d(4, 8, (3, 2), (2, 3), 2, (2, 1), groups=2), nn.GroupNorm(4, 8), nn.SiLU()),
        IMAGE,
    ),
    "unet": (
        lambda: Net(
            unet, down=nn.Conv2d(4, 3, 3, padding=1), middle=nn.Conv2d(3, 2, 1), up=nn.ConvTranspose2d(5, 2, 3, 2, 1, 1)
        ),
        IMAGE,
    ),
    "style_transfer": (
        lambda: sequence(
            nn.ReflectionPad2d(2),
            nn.Conv2d(4, 3, 3, bias=False),
            nn.InstanceNorm2d(3, affine=True),
            nn.Upsample(scale_factor=2),
        ),
        IMAGE,
    ),
    "super_resolution": (
        lambda: sequence(
            nn.Conv2d(4, 8, 3, padding=1, padding_mode="circular"),
            nn.PixelShuffle(2),
            nn.Upsample((11, 19), mode="bicubic"),
        ),
        IMAGE,
    ),
    "pools": (
        lambda: sequence(
            nn.Conv2d(4, 4, 1), nn.AvgPool2d(3, 2, 1, True, False), nn.LPPool2d(2, 2, 1), nn.MaxPool2d(2, 1, 1, 2)
        ),
        IMAGE,
    ),
    "wavenet": (
        lambda: sequence(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(4, 6, 3, dilation=2), nn.GLU(1), nn.BatchNorm1d(3)),
        SERIES,
    ),
    "vocoder": (
        lambda: sequence(
            nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(4, 6, 4, 2, 1, groups=2)),
            nn.Upsample(scale_factor=1.5, mode="linear"),
            nn.AvgPool1d(3),
        ),
        SERIES,
    ),
    "volumes": (
        lambda: sequence(
            nn.Conv3d(2, 4, 3, (1, 2, 1), 1),
            nn.BatchNorm3d(4),
            nn.MaxPool3d(2),
            nn.ConvTranspose3d(4, 2, 2, 2),
            nn.AvgPool3d(2, 1),
        ),
        (2, 2, 4, 7, 5),
    ),
    "unfolded": (lambda: sequence(nn.Unfold(2, stride=2), nn.Conv1d(16, 8, 1), nn.Fold((5, 5), 2)), IMAGE),
    "bert": (lambda: sequence(transformer_layer(activation="gelu"), transformer_layer(norm_first=True)), TOKENS),
    "decoder": (
        lambda: Net(lambda net, x: net.layer(x[:, :3], x), layer=nn.TransformerDecoderLayer(8, 2, 8, batch_first=True)),
        TOKENS,
    ),
    "llama": (lambda: Net(llama, gain=(8,), qkv=nn.Linear(8, 24), up=nn.Linear(8, 12), down=nn.Linear(6, 8)), TOKENS),
    "vision_transformer": (
        lambda: Net(
            vision_transformer,
            patches=nn.Conv2d(4, 8, 4, 4),
            token=(1, 1, 8),
            positions=(1, 5, 8),
            layer=transformer_layer(),
        ),
        IMAGE,
    ),
    "shifted_windows": (lambda: Net(shifted_windows, mix=nn.Linear(8, 3)), IMAGE),
    "embedding": (lambda: Net(embedded, table=nn.Embedding(5, 6), norm=nn.LayerNorm(6)), (3, 7)),
    "lstm": (
        lambda: Net(lambda net, x: net.rnn(x)[0], rnn=nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True)),
        TOKENS,
    ),
    "packed_lstm": (lambda: Net(packed, lstm=nn.LSTM(8, 3, bidirectional=True)), TOKENS),
    "gru": (lambda: Net(lambda net, x: net.rnn(x)[1], rnn=nn.GRU(8, 3, 2, batch_first=True)), TOKENS),
    "rnn": (lambda: Net(lambda net, x: net.rnn(x)[0], rnn=nn.RNN(8, 3, nonlinearity="relu", batch_first=True)), TOKENS),
    "scripted": (Scripted, (2, 5, 4)),
    "spatial_transformer": (lambda: Net(spatial_transformer, locate=sequence(nn.Linear(256, 6), nn.Softsign())), IMAGE),
    "message_passing": (lambda: Net(message_passing, edge=nn.Linear(8, 8)), TOKENS),
    "experts": (lambda: Net(experts, router=nn.Linear(6, 4), experts=(4, 6, 3)), (3, 6)),
    "metric": (
        lambda: Net(
            lambda net, x: F.normalize(net.layer(x)) @ F.normalize(net.classes).T, layer=nn.Linear(6, 4), classes=(5, 4)
        ),
        (3, 6),
    ),
    "edited": (lambda: Net(edited, layer=nn.Linear(6, 6)), (3, 6)),
}
