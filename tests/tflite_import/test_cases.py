"""The conformance cases: files from TensorFlow's converter, and published ones."""

import json

import numpy as np
import pytest

import graphport as gp
from tests.tflite_import.files import assert_same


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tflite", "real"])
def test_each_case_gives_what_litert_did(kind, shared):
    folders = sorted((shared / "cases" / kind).glob("tflite_*"))
    assert folders
    for folder in folders:
        case = json.loads((folder / "case.json").read_text())
        if "refuse" in case:
            with pytest.raises(gp.GraphportError, match=case["refuse"]):
                gp.load(folder / case["model"])
            continue
        results = gp.Session(gp.load(folder / case["model"])).run(dict(np.load(folder / "inputs.npz")))
        assert_same(results, dict(np.load(folder / "expected.npz")), case["atol"])
