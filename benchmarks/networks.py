"""The networks of the training benchmark, in PyTorch and in Keras. Each builder imports only its own framework."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

CLASSES = 10


class Network(NamedTuple):
    label: str
    shape: tuple[int, ...]  # of a batch, channels first
    torch: Callable[[], Any]
    keras: Callable[[Any], Any]  # from the input tensor to the logits
    is_image: bool = False
    vocabulary: int = 0  # for an input of token numbers
    labels_pixels: bool = False
    tuned: bool = False  # whether the kernels were tuned with an eye on it


def mlp(widths: tuple[int, ...]) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    def in_torch() -> Any:
        from torch import nn

        hidden = (layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU()))
        return nn.Sequential(*hidden, nn.Linear(widths[-1], CLASSES))

    def in_keras(x: Any) -> Any:
        from keras import layers

        for width in widths[1:]:
            x = layers.Dense(width, "relu")(x)
        return layers.Dense(CLASSES)(x)

    return in_torch, in_keras


def cnn(rank: int, channels: int, stages: tuple[tuple[int, ...], ...], features: int) -> tuple[Any, Any]:
    """Stages of 3-wide convolutions that each end in max pooling, then two dense layers."""

    def in_torch() -> Any:
        from torch import nn

        body, before = [], channels
        for stage in stages:
            for width in stage:
                body += [getattr(nn, f"Conv{rank}d")(before, width, 3, padding=1), nn.ReLU()]
                before = width
            body.append(getattr(nn, f"MaxPool{rank}d")(2))
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, CLASSES))

    def in_keras(x: Any) -> Any:
        from keras import layers

        for stage in stages:
            for width in stage:
                x = getattr(layers, f"Conv{rank}D")(width, 3, padding="same", activation="relu")(x)
            x = getattr(layers, f"MaxPooling{rank}D")(2)(x)
        return layers.Dense(CLASSES)(layers.Dense(128, "relu")(layers.Flatten()(x)))

    return in_torch, in_keras


def resnet18() -> tuple[Any, Any]:
    """Batch normalization uses its stored statistics, as in an exported model; its scales and offsets train."""
    blocks = [(64, 64, 1), (64, 64, 1)]
    blocks += [block for width in (128, 256, 512) for block in ((width // 2, width, 2), (width, width, 1))]

    def in_torch() -> Any:
        from torch import nn

        def unit(before: int, after: int, size: int, stride: int) -> Any:
            return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))

        class Block(nn.Module):
            def __init__(self, before: int, after: int, stride: int) -> None:
                super().__init__()
                self.path = nn.Sequential(unit(before, after, 3, stride), nn.ReLU(True), unit(after, after, 3, 1))
                self.skip = nn.Identity() if stride == 1 else unit(before, after, 1, stride)

            def forward(self, x: Any) -> Any:
                return (self.path(x) + self.skip(x)).relu_()

        stem = unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)
        return nn.Sequential(*stem, *(Block(*block) for block in blocks), *head)

    def in_keras(x: Any) -> Any:
        from keras import layers

        def unit(x: Any, width: int, size: int, stride: int) -> Any:
            return layers.BatchNormalization()(layers.Conv2D(width, size, stride, "same", use_bias=False)(x))

        x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(unit(x, 64, 7, 2)))
        for _, width, stride in blocks:
            path = unit(layers.ReLU()(unit(x, width, 3, stride)), width, 3, 1)
            x = layers.ReLU()(path + (x if stride == 1 else unit(x, width, 1, stride)))
        return layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x))

    return in_torch, in_keras


def transformer(vocabulary: int, width: int, heads: int, depth: int) -> tuple[Any, Any]:
    def in_torch() -> Any:
        from torch import nn

        class Encoder(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, CLASSES)
                self.layers = nn.Sequential(
                    *(
                        nn.TransformerEncoderLayer(width, heads, 4 * width, 0, "gelu", batch_first=True)
                        for _ in range(depth)
                    )
                )

            def forward(self, tokens: Any) -> Any:
                return self.head(self.layers(self.embedding(tokens)).mean(1))

        return Encoder()

    def in_keras(x: Any) -> Any:
        from keras import layers

        x = layers.Embedding(vocabulary, width)(x)
        for _ in range(depth):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(heads, width // heads)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
        return layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x))

    return in_torch, in_keras


def recurrent(cell: str, inputs: int, width: int, depth: int) -> tuple[Any, Any]:
    """`cell` is "LSTM", "GRU" or "RNN"."""

    def in_torch() -> Any:
        from torch import nn

        class Reader(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.layers = getattr(nn, cell)(inputs, width, depth, batch_first=True)
                self.head = nn.Linear(width, CLASSES)

            def forward(self, x: Any) -> Any:
                return self.head(self.layers(x)[0][:, -1])

        return Reader()

    def in_keras(x: Any) -> Any:
        from keras import layers

        kind = layers.SimpleRNN if cell == "RNN" else getattr(layers, cell)
        for layer in range(depth):
            x = kind(width, return_sequences=layer < depth - 1)(x)
        return layers.Dense(CLASSES)(x)

    return in_torch, in_keras


def unet(widths: tuple[int, ...], mode: str = "bilinear") -> tuple[Any, Any]:
    """Two convolutions at each level, on the way down and again on the way up, where the image is resized."""

    def in_torch() -> Any:
        import torch
        from torch import nn

        def level(before: int, width: int) -> Any:
            return nn.Sequential(
                nn.Conv2d(before, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU()
            )

        class UNet(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.down = nn.ModuleList(level(*pair) for pair in pairwise((3, *widths)))
                self.up = nn.ModuleList(level(below + width, width) for below, width in pairwise(widths[::-1]))
                self.head = nn.Conv2d(widths[0], CLASSES, 1)

            def forward(self, x: Any) -> Any:
                skips = []
                for layer in self.down[:-1]:
                    skips.append(layer(x))
                    x = nn.functional.max_pool2d(skips[-1], 2)
                x = self.down[-1](x)
                for layer in self.up:
                    x = nn.functional.interpolate(x, scale_factor=2, mode=mode)
                    x = layer(torch.cat([x, skips.pop()], 1))
                return self.head(x)

        return UNet()

    def in_keras(x: Any) -> Any:
        from keras import layers

        def level(x: Any, width: int) -> Any:
            for _ in range(2):
                x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
            return x

        skips = []
        for width in widths[:-1]:
            skips.append(level(x, width))
            x = layers.MaxPooling2D(2)(skips[-1])
        x = level(x, widths[-1])
        for width in widths[-2::-1]:
            x = layers.UpSampling2D(interpolation=mode)(x)
            x = level(layers.concatenate([x, skips.pop()]), width)
        return layers.Conv2D(CLASSES, 1)(x)

    return in_torch, in_keras


def mobilenet() -> tuple[Any, Any]:
    """The first MobileNet: each block is a depthwise convolution and a pointwise one."""
    blocks = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]

    def in_torch() -> Any:
        from torch import nn

        def unit(before: int, after: int, size: int, stride: int, groups: int = 1) -> list[Any]:
            convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
            nn.init.kaiming_normal_(convolution.weight)  # or the signal would die out on its way through
            return [convolution, nn.BatchNorm2d(after), nn.ReLU6(True)]

        body = unit(3, 32, 3, 2)
        before = 32
        for width, stride in blocks:
            body += unit(before, before, 3, stride, groups=before) + unit(before, width, 1, 1)
            before = width
        return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, CLASSES))

    def in_keras(x: Any) -> Any:
        from keras import initializers, layers

        def unit(convolution: Any, x: Any) -> Any:
            return layers.ReLU(6)(layers.BatchNormalization()(convolution(x)))

        x = unit(layers.Conv2D(32, 3, 2, "same", use_bias=False), x)
        for width, stride in blocks:
            kaiming = initializers.RandomNormal(stddev=(2 / 9) ** 0.5)
            x = unit(layers.DepthwiseConv2D(3, stride, "same", use_bias=False, depthwise_initializer=kaiming), x)
            x = unit(layers.Conv2D(width, 1, use_bias=False, kernel_initializer="he_normal"), x)
        return layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x))

    return in_torch, in_keras


def strided(widths: tuple[int, ...], size: int, features: int) -> tuple[Any, Any]:
    """Convolutions that each halve the image, as in a GAN's discriminator."""

    def in_torch() -> Any:
        from torch import nn

        body = []
        for before, width in pairwise((3, *widths)):
            body += [nn.Conv2d(before, width, size, 2, (size - 1) // 2), nn.LeakyReLU(0.2)]
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(features, CLASSES))

    def in_keras(x: Any) -> Any:
        from keras import layers

        for width in widths:
            x = layers.LeakyReLU(0.2)(layers.Conv2D(width, size, 2, "same")(x))
        return layers.Dense(CLASSES)(layers.Flatten()(x))

    return in_torch, in_keras


_TUNED = {
    "mlp": Network("MLP 784-1024-1024-512", (128, 784), *mlp((784, 1024, 1024, 512))),
    "cnn": Network("CNN, 5 convolutions", (64, 3, 32, 32), *cnn(2, 3, ((32, 32), (64, 64), (128,)), 2048), True),
    "resnet": Network("ResNet-18", (8, 3, 128, 128), *resnet18(), True),
    "cnn3d": Network("3-D CNN, 4 convolutions", (4, 1, 32, 32, 32), *cnn(3, 1, ((16,), (32, 32), (64,)), 4096), True),
    "transformer": Network("Transformer, 2 layers of 256", (16, 128), *transformer(1000, 256, 8, 2), vocabulary=1000),
    "lstm": Network("LSTM, 2 layers of 256", (32, 64, 128), *recurrent("LSTM", 128, 256, 2)),
}
_HELD_OUT = {
    "minilm": Network("Transformer of MiniLM's size", (8, 64), *transformer(30522, 384, 12, 6), vocabulary=30522),
    "gru": Network("GRU, 2 layers of 192", (32, 48, 96), *recurrent("GRU", 96, 192, 2)),
    "rnn": Network("RNN, 2 layers of 320", (48, 50, 64), *recurrent("RNN", 64, 320, 2)),
    "unet": Network("U-Net, 3 levels", (4, 3, 96, 96), *unet((32, 64, 128)), True, labels_pixels=True),
    "mobilenet": Network("MobileNet", (8, 3, 128, 128), *mobilenet(), True),
    "strided": Network("CNN, 4 strided convolutions", (16, 3, 64, 64), *strided((64, 128, 256, 512), 4, 8192), True),
}
NETWORKS = {name: network._replace(tuned=True) for name, network in _TUNED.items()} | _HELD_OUT
