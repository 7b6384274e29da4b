"""PyTorch's side of the fine-tuning benchmark: MiniLM and ResNet-18 with their published weights, and their data."""

import csv
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

WIDTH = 384
HEADS = 12

Loader = Callable[..., DataLoader]  # from the batch size and `shuffle`


def load_weights(module: nn.Module, repository: str) -> None:
    with safe_open(hf_hub_download(repository, "model.safetensors"), "pt") as file:
        module.load_state_dict({name: file.get_tensor(name) for name in module.state_dict()}, assign=True)


def modules(**members: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(members)


class Adapted(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + self.up(self.down(x))


class BertLayer(nn.Module):
    """With fused attention, and without dropout, which the ONNX file does not hold either."""

    def __init__(self) -> None:
        super().__init__()
        projections = modules(**{name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value")})
        mixing = modules(dense=nn.Linear(WIDTH, WIDTH), LayerNorm=nn.LayerNorm(WIDTH, 1e-12))
        self.attention = nn.ModuleDict({"self": projections, "output": mixing})
        self.intermediate = modules(dense=nn.Linear(WIDTH, 4 * WIDTH))
        self.output = modules(dense=nn.Linear(4 * WIDTH, WIDTH), LayerNorm=nn.LayerNorm(WIDTH, 1e-12))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for layer in self.attention["self"].values())
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        x = self.attention.output.LayerNorm(x + self.attention.output.dense(attended))
        return self.output.LayerNorm(x + self.output.dense(F.gelu(self.intermediate.dense(x))))


class MiniLM(nn.Module):
    def __init__(self, classes: int, lora_rank: int | None) -> None:
        super().__init__()
        with torch.device("meta"):
            self.embeddings = modules(
                word_embeddings=nn.Embedding(30522, WIDTH),
                position_embeddings=nn.Embedding(512, WIDTH),
                token_type_embeddings=nn.Embedding(2, WIDTH),
                LayerNorm=nn.LayerNorm(WIDTH, 1e-12),
            )
            self.encoder = modules(layer=nn.ModuleList(BertLayer() for _ in range(6)))
        load_weights(self, "sentence-transformers/all-MiniLM-L6-v2")
        if lora_rank:
            self.requires_grad_(False)
            for name, layer in list(self.named_modules()):
                if isinstance(layer, nn.Linear):
                    self.set_submodule(name, Adapted(layer, lora_rank))
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, ids: Tensor) -> Tensor:
        words, positions, segments, norm = self.embeddings.values()
        mask = ids != 0
        x = norm(words(ids) + positions.weight[: ids.shape[1]] + segments.weight[0])
        for layer in self.encoder.layer:
            x = layer(x, mask)
        return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


def resnet18(classes: int) -> nn.Sequential:
    model = nn.Sequential()
    with torch.device("meta"):
        model.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        model.bn1 = nn.BatchNorm2d(64)
        model.relu = nn.ReLU(True)
        model.pool = nn.MaxPool2d(3, 2, 1)
        for number, width in enumerate((64, 128, 256, 512), 1):
            model.add_module(f"layer{number}", nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)))
    load_weights(model, "timm/resnet18.a1_in1k")
    model.mean = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.fc = nn.Linear(512, classes)
    return model


def export_resnet18(path: Path, size: int) -> None:
    """With its batch norms still in it."""
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "do_constant_folding": False}
    torch.onnx.export(resnet18(1000).eval(), (torch.zeros(1, 3, size, size),), path, dynamo=False, **options)


def sentences(folder: Path, name: str, classes: Sequence[str]) -> Loader:
    """Tokenized once, and padded by the batch."""
    with (folder / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch([row["text"] for row in rows], padding=None)
    samples = [(torch.tensor(each.ids), classes.index(row["label"])) for each, row in zip(encodings, rows)]

    def padded(batch: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
        ids, labels = zip(*batch)
        return nn.utils.rnn.pad_sequence(list(ids), batch_first=True), torch.tensor(labels)

    return functools.partial(DataLoader, samples, collate_fn=padded)


def pictures(folder: Path, size: int) -> Loader:
    """Decoded for each batch, as torchvision's ImageFolder does."""
    mean = torch.tensor([0.485, 0.456, 0.406])
    deviation = torch.tensor([0.229, 0.224, 0.225])

    def decoded(path: Path) -> tuple[Tensor, int]:
        image = Image.open(path).convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
        pixels = (torch.from_numpy(np.array(image)) / 255 - mean) / deviation
        return pixels.permute(2, 0, 1), int(path.parent.name)

    paths = sorted(folder.glob("*/*.png"))
    return functools.partial(DataLoader, paths, collate_fn=lambda batch: default_collate(list(map(decoded, batch))))
