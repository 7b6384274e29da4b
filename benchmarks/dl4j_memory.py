"""The peak memory of converting a large Deeplearning4j zip to ONNX. Run it as `python -m benchmarks.dl4j_memory`."""

import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.processes import graphport
from tests.nd4j import zips

WIDTHS = [25088, 4096, 4096, 1800]  # like the head of VGG-16, whose first matrix is most of the file


def write(path: Path) -> None:
    layers = [zips.dense(nin, nout, "ReLU") for nin, nout in pairwise(WIDTHS)]
    count = sum((nin + 1) * nout for nin, nout in pairwise(WIDTHS))
    coefficients = np.random.default_rng(0).standard_normal(count, np.float32)
    zips.write(path, zips.sequence(*layers), entries={"coefficients.bin": zips.row(coefficients)})


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.zip")
        write(source)
        process = graphport("convert", source, source.with_suffix(".onnx"))
        print(f"zip {source.stat().st_size / 1e6:.0f} MB, peak memory {process.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
