"""Writes pretrained models as ONNX files, each with data to calibrate on and other data to test on.

    python benchmarks/make_pretrained_models.py FOLDER

Needs torch, timm, transformers, tokenizers, scikit-image and Pillow.
"""

import re
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

EXAMPLES = 64
TOKENS = 64
PHOTOS = {
    "calibration": ["astronaut.png", "coffee.png", "motorcycle_left.png", "coins.png", "brick.png", "retina.jpg"],
    "test": ["chelsea.png", "rocket.jpg", "camera.png", "ihc.png", "clock_motion.png", "grass.png"],
}
IMAGE_MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
}
MINILM = "Xenova/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def crops(split):
    """Random squares of scikit-image's photographs, normalized as for ImageNet."""
    rng = np.random.default_rng(0)
    photos = [Image.open(Path(skimage.data_dir) / name).convert("RGB") for name in PHOTOS[split]]
    squares = []
    for index in range(EXAMPLES):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * rng.uniform(0.4, 1))
        left, top = rng.integers(0, np.array(photo.size) - side + 1)
        squares.append(np.asarray(photo.crop((left, top, left + side, top + side)).resize((224, 224))))
    pixels = (np.array(squares) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"image": pixels.transpose(0, 3, 1, 2).astype(np.float32)}


def paragraphs(split, names):
    """Prose from Python's own reference, tokenized as for BERT."""
    blocks = {" ".join(block.split()) for text in topics.values() for block in text.split("\n\n")}
    prose = sorted(block for block in blocks if len(block) > 200 and re.match(r"[A-Z][a-z]+ [a-z]", block))
    np.random.default_rng(0).shuffle(prose)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    encoded = tokenizer.encode_batch(prose[:EXAMPLES] if split == "calibration" else prose[-EXAMPLES:])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(each, fields[name]) for each in encoded], np.int64) for name in names}


def write_data(folder, name, make):
    for split in PHOTOS:
        np.savez(folder / f"{name}.{split}.npz", **make(split))


def export(module, path, example, free_axes):
    inputs = tuple(torch.tensor(array[:2]) for array in example.values())
    axes = dict.fromkeys(example, free_axes) | {"logits": {0: "batch"}}
    options = {"input_names": list(example), "output_names": ["logits"], "dynamic_axes": axes}
    torch.onnx.export(module.eval(), inputs, path, opset_version=17, dynamo=False, **options)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, weights in IMAGE_MODELS.items():
        export(timm.create_model(weights, pretrained=True), folder / f"{name}.onnx", crops("test"), {0: "batch"})
        write_data(folder, name, crops)

    names = ["input_ids", "attention_mask", "token_type_ids"]
    shutil.copy(hf_hub_download(MINILM, "onnx/model.onnx"), folder / "minilm.onnx")
    write_data(folder, "minilm", lambda split: paragraphs(split, names))

    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, use_kernels=False)
    export(Logits(classifier), folder / "distilbert.onnx", paragraphs("test", names[:2]), {0: "batch", 1: "tokens"})
    write_data(folder, "distilbert", lambda split: paragraphs(split, names[:2]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
