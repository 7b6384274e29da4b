import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.models import perceptron, saved, stock


def test_the_dask_recipe(rng, tmp_path):
    pytest.importorskip("distributed")
    batches = {tmp_path / f"{rows}.npz": rng.random((rows, 128), "f") for rows in range(1, 7)}
    for path, x in batches.items():
        np.savez(path, x=x)
    recipe = Path(__file__).parents[2] / "examples" / "cluster.py"
    subprocess.run(
        [sys.executable, recipe, saved(perceptron(), tmp_path / "m.onnx"), tmp_path / "out", *batches], check=True
    )
    for path, x in batches.items():
        np.testing.assert_allclose(
            np.load(tmp_path / "out" / path.name)["y"], stock(perceptron(), {"x": x})["y"], atol=1e-6
        )
