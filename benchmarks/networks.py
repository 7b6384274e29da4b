"""The networks of the training benchmark, in PyTorch and in Keras. Each builder imports only its own framework."""

from collections.abc import Callable
from typing import Any, NamedTuple

CLASSES = 10


class Network(NamedTuple):
    label: str
    shape: tuple[int, ...]  # of a batch, channels first
    torch: Callable[[], Any]
    keras: Callable[[Any], Any]  # from the input tensor to the logits
    is_image: bool = False
    vocabulary: int = 0  # for an input of token numbers


def mlp(widths: tuple[int, ...]) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    def in_torch() -> Any:
        from torch import nn

        hidden = (layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.ReLU()))  # noqa: RUF007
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


def lstm(inputs: int, width: int, depth: int) -> tuple[Any, Any]:
    def in_torch() -> Any:
        from torch import nn

        class Reader(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.lstm, self.head = nn.LSTM(inputs, width, depth, batch_first=True), nn.Linear(width, CLASSES)

            def forward(self, x: Any) -> Any:
                return self.head(self.lstm(x)[0][:, -1])

        return Reader()

    def in_keras(x: Any) -> Any:
        from keras import layers

        for layer in range(depth):
            x = layers.LSTM(width, return_sequences=layer < depth - 1)(x)
        return layers.Dense(CLASSES)(x)

    return in_torch, in_keras


NETWORKS = {
    "mlp": Network("MLP 784-1024-1024-512", (128, 784), *mlp((784, 1024, 1024, 512))),
    "cnn": Network("CNN, 5 convolutions", (64, 3, 32, 32), *cnn(2, 3, ((32, 32), (64, 64), (128,)), 2048), True),
    "resnet": Network("ResNet-18", (8, 3, 128, 128), *resnet18(), True),
    "cnn3d": Network("3-D CNN, 4 convolutions", (4, 1, 32, 32, 32), *cnn(3, 1, ((16,), (32, 32), (64,)), 4096), True),
    "transformer": Network("Transformer, 2 layers of 256", (16, 128), *transformer(1000, 256, 8, 2), vocabulary=1000),
    "lstm": Network("LSTM, 2 layers of 256", (32, 64, 128), *lstm(128, 256, 2)),
    "minilm": Network("Transformer of MiniLM's size", (8, 64), *transformer(30522, 384, 12, 6), vocabulary=30522),
}
USUAL = [name for name in NETWORKS if name != "minilm"]
