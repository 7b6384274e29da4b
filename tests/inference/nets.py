"""Random forward graphs, each a chain of the blocks that real models are made of."""

import math

import numpy as np

import graphport as gp
from graphport.ir import concat, op

WIDTHS = [1, 3, 8, 16, 17, 24, 32, 40, 64, 70, 96, 160]


class Net:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.builder = gp.GraphBuilder()
        self.feeds = {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def input(self, *shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.rng.standard_normal(shape, np.float32)
        return self.builder.input(name, "float32", shape)

    def weight(self, *shape, fan_in=1):
        return self.builder.weight("w", self.rng.standard_normal(shape, np.float32) / math.sqrt(fan_in))

    def graph(self, *outputs):
        return self.builder.build({f"y{index}": op.Identity(output) for index, output in enumerate(outputs)})

    # Images

    def conv(self, x, outputs, kernel, group=1, **movement):
        kernel = [kernel] * (x.rank - 2) if isinstance(kernel, int) else kernel
        inputs = x.shape[1] // group
        w = self.weight(outputs, inputs, *kernel, fan_in=inputs * math.prod(kernel))
        movement = movement or {"auto_pad": "SAME_UPPER"}
        return op.Conv(x, w, self.pick(None, self.weight(outputs)), group=group, **movement)

    def window(self, x, most=4):
        """A kernel and its movement, which fit x."""
        rank = x.rank - 2
        kernel = np.minimum(self.rng.integers(1, most + 1, rank), x.shape[2:])
        movement = {"strides": self.rng.choice([1, 1, 2, 3], rank).tolist()}
        if self.pick(True, False, False) and max(movement["strides"]) <= kernel.min():
            return kernel.tolist(), movement | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        fits_dilated = 2 * kernel - 1 <= x.shape[2:]
        dilations = 1 + fits_dilated * (self.rng.random(rank) < 0.2)
        pads = self.rng.integers(0, np.tile(kernel, 2))
        return kernel.tolist(), movement | {"pads": pads.tolist(), "dilations": dilations.tolist()}

    def activation(self, x):
        return self.pick(lambda x: x, op.Relu, op.Relu, lambda x: op.Clip(x, -1.0, 2.0), lambda x: x * op.Sigmoid(x))(x)

    def any_conv(self, x):
        kernel, movement = self.window(x)
        return self.activation(self.conv(x, self.pick(*WIDTHS), kernel, **movement))

    def plain_conv(self, x):
        return self.activation(self.conv(x, self.pick(*WIDTHS), self.pick(1, 3, 3)))

    def grouped_conv(self, x):
        group = self.pick(*[size for size in range(1, x.shape[1] + 1) if x.shape[1] % size == 0])
        kernel, movement = self.window(x)
        return self.conv(x, group * self.pick(1, 1, 2, 3), kernel, group, **movement)

    def transposed_conv(self, x):
        rank = x.rank - 2
        kernel = self.rng.integers(1, 5, rank)
        strides = self.rng.integers(1, 3 if math.prod(x.shape[2:]) < 900 else 2, rank)
        pads = self.rng.integers(0, np.tile((kernel + 1) // 2, 2))
        outputs = self.pick(*WIDTHS[:7])
        w = self.weight(x.shape[1], outputs, *kernel, fan_in=x.shape[1])
        movement = {"strides": strides, "pads": pads, "output_padding": self.rng.integers(0, strides)}
        return op.ConvTranspose(x, w, self.weight(outputs), **{key: given.tolist() for key, given in movement.items()})

    def residual(self, x):
        inner = op.Relu(self.conv(x, self.pick(*WIDTHS), self.pick(1, 3)))
        return self.activation(x + self.conv(inner, x.shape[1], self.pick(1, 3)))

    def inverted_bottleneck(self, x):
        wide = self.pick(*WIDTHS[3:])
        expanded = self.activation(self.conv(x, wide, 1))
        filtered = self.activation(self.conv(expanded, wide, self.pick(3, 5), group=wide))
        return self.conv(filtered, self.pick(*WIDTHS), 1)

    def squeeze_and_excite(self, x):
        return x * op.Sigmoid(self.conv(op.GlobalAveragePool(x), x.shape[1], 1))

    def pool(self, x):
        kernel, movement = self.window(x, 3)
        movement.pop("dilations", None)
        if "pads" in movement:
            movement["ceil_mode"] = self.pick(0, 1)
        if self.pick(True, False):
            return op.MaxPool(x, kernel_shape=kernel, **movement)
        return op.AveragePool(x, kernel_shape=kernel, count_include_pad=self.pick(0, 1), **movement)

    def branches(self, x):
        return concat([self.plain_conv(x), x, self.plain_conv(x)], 1)

    def batch_norm(self, x):
        scale, bias, mean = (self.weight(x.shape[1]) for _ in range(3))
        return op.Relu(op.BatchNormalization(x, scale, bias, mean, np.full(x.shape[1], 1.5, np.float32)))

    def upsample(self, x):
        scales = [1, 1, *self.rng.integers(1, 3 if math.prod(x.shape[2:]) < 900 else 2, x.rank - 2)]
        placing = self.pick("half_pixel", "asymmetric", "align_corners")
        manner = {"mode": self.pick("nearest", "linear"), "coordinate_transformation_mode": placing}
        if self.pick(True, False):
            return op.Resize(x, None, np.float32(scales), **manner)
        return op.Resize(x, None, None, np.array([*x.shape[:2], *self.rng.integers(2, 20, x.rank - 2)]), **manner)

    def rearrange(self, x):
        if x.rank == 4 and x.shape[1] % 4 == 0:
            return op.DepthToSpace(x, blocksize=2, mode=self.pick("DCR", "CRD"))
        axis = self.rng.integers(x.rank)
        return op.Gather(x, self.rng.integers(-x.shape[axis], x.shape[axis], 5), axis=axis)

    def on_onnxruntime(self, x):
        return op.Sin(x)

    def pad_or_crop(self, x):
        pads = self.rng.integers(-1, 3, (2, x.rank))
        pads[:, np.less(x.shape, 3)] = 0
        if self.pick(True, False):
            return op.Pad(x, abs(pads).ravel(), mode=self.pick("reflect", "edge", "wrap"))
        return op.Pad(x, pads.ravel(), np.float32(self.pick(0, 0.5)))

    def shuffle_channels(self, x):
        batch, channels, *pixels = x.shape
        if channels % 2:
            return x[:, ::2]
        return x.reshape([batch, 2, channels // 2, *pixels]).swapaxes(1, 2).reshape(x.shape)

    def image_model(self):
        size = self.pick([50], [9, 14], [20, 23], [33, 40], [7, 7], [5, 8, 9])
        batch = self.pick(1, 1, 2, 3)
        channels = self.pick(*WIDTHS[:8])
        if self.pick(True, False):
            x = self.input(batch, channels, *size)
        else:
            x = self.input(batch, *size, channels).transpose([0, len(size) + 1, *range(1, len(size) + 1)])
        blocks = [
            self.any_conv, self.plain_conv, self.grouped_conv, self.transposed_conv, self.residual, self.pool,
            self.inverted_bottleneck, self.squeeze_and_excite, self.branches, self.batch_norm, self.upsample,
            self.pad_or_crop, self.shuffle_channels, self.rearrange, self.on_onnxruntime,
        ]  # fmt: skip
        first = x = self.plain_conv(x)
        for _ in range(4):
            x = self.pick(*blocks)(x)
        return self.graph(x, *self.pick([], [first]))

    # Sequences

    def dense(self, x, outputs):
        return x @ self.weight(x.shape[-1], outputs, fan_in=x.shape[-1]) + self.weight(outputs)

    def attention(self, x):
        batch, tokens, width = x.shape
        heads = self.pick(1, 2, 3)
        size = self.pick(5, 16, 32, 40)
        packed = self.dense(x, 3 * heads * size).reshape([batch, tokens, 3, heads, size]).transpose([2, 0, 3, 1, 4])
        causal = np.triu(np.full((tokens, tokens), -np.inf, np.float32), 1)
        weights = op.Softmax(packed[0] @ packed[1].swapaxes(-1, -2) / math.sqrt(size) + self.pick(0.0, causal))
        mixed = (weights @ packed[2]).swapaxes(1, 2).reshape([batch, tokens, heads * size])
        return x + self.dense(mixed, width)

    def feed_forward(self, x):
        return x + self.dense(op.Gelu(self.dense(x, self.pick(48, 200, 520, 1100))), x.shape[-1])

    def layer_norm(self, x):
        return op.LayerNormalization(x, self.weight(x.shape[-1]), self.weight(x.shape[-1]))

    def mix_tokens(self, x):
        return self.dense(x.swapaxes(1, 2), self.pick(*WIDTHS)).swapaxes(1, 2)

    def center(self, x):
        return x - x.mean(self.pick([1], [2], [1, 2]), keepdims=True) * 0.5

    def sequence_model(self):
        x = self.input(self.pick(1, 2), self.pick(1, 7, 50, 130, 600), self.pick(*WIDTHS[3:]))
        x = self.dense(x, self.pick(*WIDTHS[3:], 300))
        for _ in range(3):
            x = self.pick(self.attention, self.feed_forward, self.layer_norm, self.mix_tokens, self.center)(x)
        return self.graph(self.pick(x, x[:, 0], op.LogSoftmax(x, axis=1)))
