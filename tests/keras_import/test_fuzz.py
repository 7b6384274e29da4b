"""Whatever is done to a file, loading it gives a graph or a GraphportError."""

import contextlib
import copy
import json
import shutil
import zipfile

import numpy as np
import pytest

import graphport as gp
from tests.keras_import.files import write_h5, write_zip
from tests.paths import FIXTURES

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]
ODD_VALUES = [None, True, -1, 0, 7, 1 << 31, 10**30, 0.5, float("nan"), "", "x", [], [[]], [0, 0], [-3], {}, {"a": 1}]


def places(value):
    """Each container in a JSON value, with each of its keys. Initializers are never read, so they are left out."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        if not str(key).endswith(("initializer", "regularizer", "constraint", "build_config")):
            yield value, key
            yield from places(value[key])


def mutated(value, rng):
    value = copy.deepcopy(value)
    choices = list(places(value))
    container, key = choices[rng.integers(len(choices))]
    other, other_key = choices[rng.integers(len(choices))]
    match rng.integers(5):
        case 0:
            del container[key]
        case 1:
            container[key] = copy.deepcopy(other[other_key])
        case _:
            container[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    return value


def load_or_refuse(path):
    with contextlib.suppress(gp.GraphportError):
        gp.load(path)


@pytest.mark.parametrize("seed", SEEDS)
def test_altered_configurations(seed, tmp_path):
    rng = np.random.default_rng(seed)
    with zipfile.ZipFile(FIXTURES / "keras" / "masks-3.15.1.keras") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(entries["config.json"])
    for _ in range(15):
        load_or_refuse(write_zip(tmp_path / "model.keras", entries | {"config.json": json.dumps(mutated(config, rng))}))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["native_cnn", "native_functional", "native_text", "graph_fused", "graph_table"])
def test_altered_tfjs_models(name, seed, tmp_path):
    rng = np.random.default_rng(seed)
    folder = shutil.copytree(FIXTURES / "tfjs" / name, tmp_path / name)
    model = json.loads((folder / "model.json").read_text())
    for _ in range(15):
        (folder / "model.json").write_text(json.dumps(mutated(model, rng)))
        load_or_refuse(folder)


@pytest.mark.parametrize("seed", SEEDS)
def test_altered_hdf5_bytes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    path = write_h5(tmp_path / "model.h5")
    original = np.fromfile(path, np.uint8)
    in_use = np.flatnonzero(np.convolve(original != 0, np.ones(8), "same"))
    for _ in range(150):
        altered = original.copy()
        altered[rng.choice(in_use, 2)] = rng.choice([0, 1, 8, 127, 255, rng.integers(256)], 2)
        altered.tofile(path)
        load_or_refuse(path)
