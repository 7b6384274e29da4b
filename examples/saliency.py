"""Shows which pixels make ResNet-18 choose its class, with no training framework.

pip install '.[examples]'
python examples/saliency.py photo.jpg saliency.png
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

import graphport as gp
from graphport.ir import Tensor, op

MEAN = np.float32([0.485, 0.456, 0.406])
DEVIATION = np.float32([0.229, 0.224, 0.225])


def resnet18() -> gp.Graph:
    """The model is published as weights alone. For one in a file, `gp.load` takes the place of this function."""
    arrays = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    with gp.GraphBuilder() as builder:
        w = {name: builder.weight(name, array) for name, array in arrays.items()}

        def layer(x: Tensor, conv: str, norm: str, stride: int = 1) -> Tensor:
            kernel = w[f"{conv}.weight"]
            x = op.Conv(x, kernel, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)
            parts = (w[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
            return op.BatchNormalization(x, *parts)

        x = op.Relu(layer(builder.input("image", "float32", ["batch", 3, 224, 224]), "conv1", "bn1", 2))
        x = op.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
            shrinks = f"{block}.downsample.0.weight" in w
            y = op.Relu(layer(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
            skip = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
            x = op.Relu(skip + layer(y, f"{block}.conv2", f"{block}.bn2"))
        return builder.build({"logits": op.Gemm(x.mean([2, 3]), w["fc.weight"], w["fc.bias"], transB=1)})


def main(source: str, destination: str) -> None:
    pixels = np.asarray(Image.open(source).convert("RGB").resize((224, 224)), np.float32) / 255
    image = ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None]
    model = resnet18()
    logits = gp.Session(model).run({"image": image})["logits"]
    chosen = np.float32(logits == logits.max())  # as the incoming gradient, this picks out one class
    backward = gp.Session(gp.grad(model, wrt=["image"], seed=True))
    saliency = np.abs(backward.run({"image": image, "logits_grad": chosen})["image_grad"][0]).max(0)
    Image.fromarray(np.uint8(255 * np.minimum(saliency / np.percentile(saliency, 99), 1))).save(destination)
    print(f"ImageNet class {logits.argmax()}; its saliency is in {destination}")


if __name__ == "__main__":
    main(*sys.argv[1:])
