"""The outputs that the Deeplearning4j project recorded."""

import json

import numpy as np
import pytest

import graphport as gp


@pytest.mark.parametrize("format", ["dl4j", "samediff"])
def test_recordings(shared, format):
    folders = sorted((shared / "cases" / format).iterdir())
    assert folders
    for folder in folders:
        case = json.loads((folder / "case.json").read_text())
        if "refuse" in case:
            with pytest.raises(gp.GraphportError, match=case["refuse"]):
                gp.load(folder / case["model"])
            continue
        model = gp.load(folder / case["model"], **case.get("load", {}))
        if "grad" in case:
            model = gp.grad(model, seed=True, **case["grad"])
        found = gp.Session(model).run(dict(np.load(folder / "inputs.npz")))
        for name, expected in np.load(folder / "expected.npz").items():
            np.testing.assert_allclose(found[name], expected, case["rtol"], case["atol"], err_msg=folder.name)
