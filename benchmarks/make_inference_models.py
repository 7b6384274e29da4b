"""Exports the networks of inference.py from PyTorch, with random weights. Needs timm and transformers.

    python benchmarks/make_inference_models.py FOLDER [NAME...]

Each gets a folder with model.onnx and inputs.npz, inside one for its set. The kernels were tuned on `tuning` alone.
"""

import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from torch import Tensor, nn

Network = tuple[nn.Module, list[Tensor]]  # and its inputs


def classifier(name: str, batch: int = 1, size: int = 224) -> Network:
    return timm.create_model(name), [torch.randn(batch, 3, size, size)]


def layers(*widths: int, rank: int = 2) -> nn.Sequential:
    """3×3 convolutions, each with a Relu."""
    convolution = nn.Conv2d if rank == 2 else nn.Conv3d
    net = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        net.extend([convolution(inputs, outputs, 3, padding=1), nn.ReLU()])
    return net


class UNet(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = layers(inputs, width, width)
        self.inner = UNet(width, 2 * width, depth - 1) if depth else None
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.merge = layers(2 * width, width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if self.inner is None:
            return x
        coarse = self.inner(nn.functional.max_pool2d(x, 2))
        return self.merge(torch.cat([x, self.up(coarse)], 1))


def segmenter() -> Network:
    return nn.Sequential(UNet(3, 32, 4), nn.Conv2d(32, 2, 1)), [torch.randn(1, 3, 256, 256)]


def denoiser() -> Network:
    """DnCNN."""
    return nn.Sequential(layers(3, *[64] * 16), nn.Conv2d(64, 3, 3, padding=1)), [torch.randn(1, 3, 120, 160)]


def video_classifier() -> Network:
    net = nn.Sequential()
    for widths in (3, 32, 32), (32, 64, 64), (64, 128, 128):
        net.extend([layers(*widths, rank=3), nn.MaxPool3d(2)])
    net.extend([nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(128, 100)])
    return net, [torch.randn(1, 3, 16, 56, 56)]


class Encoder(nn.Module):
    def __init__(self, config: transformers.PretrainedConfig) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def text(config: transformers.PretrainedConfig, batch: int, tokens: int) -> Network:
    mask = torch.ones(batch, tokens, dtype=torch.int64)
    mask[-1, -tokens // 8 :] = 0
    return Encoder(config), [torch.randint(1000, (batch, tokens)), mask]


MINILM = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)

SETS: dict[str, dict[str, Callable[[], Network]]] = {
    "tuning": {
        "VGG-11": lambda: classifier("vgg11"),
        "ResNet-10": lambda: classifier("resnet10t", batch=4),
        "ResNet-26": lambda: classifier("resnet26"),
        "MnasNet": lambda: classifier("semnasnet_100"),
        "MiniLM": lambda: text(MINILM, 1, 64),
        "TinyNet": lambda: classifier("tinynet_c", size=184),
        "RegNetX": lambda: classifier("regnetx_004"),
        "VoVNet": lambda: classifier("ese_vovnet19b_slim"),
        "ConvNeXt-Atto": lambda: classifier("convnext_atto"),
        "U-Net-Small": lambda: (UNet(1, 16, 3), [torch.randn(2, 1, 96, 128)]),
        "3-D-Small": lambda: (layers(1, 24, 48, 48, rank=3), [torch.randn(1, 1, 20, 30, 30)]),
        "GPT-Small": lambda: text(transformers.GPT2Config(n_layer=3, n_embd=512, n_head=8, use_cache=False), 2, 200),
        "ViT-Tiny": lambda: classifier("vit_tiny_patch16_224"),
    },
    "3x3": {
        "VGG-16": lambda: classifier("vgg16"),
        "ResNet-18": lambda: classifier("resnet18"),
        "ResNet-34": lambda: classifier("resnet34", batch=8),
        "U-Net": segmenter,
        "DnCNN": denoiser,
        "3-D CNN": video_classifier,
    },
    "mix": {
        "ResNet-50": lambda: classifier("resnet50"),
        "MobileNetV2": lambda: classifier("mobilenetv2_100"),
        "MobileNetV3": lambda: classifier("mobilenetv3_large_100"),
        "EfficientNet-B0": lambda: classifier("efficientnet_b0"),
        "DenseNet-121": lambda: classifier("densenet121"),
        "ConvNeXt-Tiny": lambda: classifier("convnext_tiny"),
        "ViT-Small": lambda: classifier("vit_small_patch16_224"),
        "BERT-Base": lambda: text(transformers.BertConfig(), 1, 128),
        "DistilBERT": lambda: text(transformers.DistilBertConfig(), 4, 256),
        "GPT-2": lambda: text(transformers.GPT2Config(use_cache=False), 1, 64),
    },
}


@torch.no_grad()
def enliven(net: nn.Module, inputs: list[Tensor]) -> None:
    """Let every layer matter, as in a trained network: many start with a gain of zero, or let the signal fade."""
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1)
            module.momentum = None
        elif isinstance(module, nn.Conv2d | nn.Conv3d):
            nn.init.kaiming_normal_(module.weight)
    net.train()(*inputs)
    net.eval()


def main(root: Path, names: list[str]) -> None:
    for title, networks in SETS.items():
        for name, build in networks.items():
            if names and name not in names:
                continue
            torch.manual_seed(0)
            net, inputs = build()
            enliven(net, inputs)
            feeds = {f"x{index}": tensor.numpy() for index, tensor in enumerate(inputs)}
            folder = root / title / name
            folder.mkdir(parents=True, exist_ok=True)
            torch.onnx.export(net, tuple(inputs), folder / "model.onnx", input_names=list(feeds), verbose=False)
            np.savez(folder / "inputs.npz", **feeds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
