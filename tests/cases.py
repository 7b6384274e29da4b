"""Runs a conformance case: a folder with a model, its inputs, and what its own framework gave."""

import json

import numpy as np
import pytest

import graphport as gp


def check_cases(folders):
    assert folders
    for folder in folders:
        case = json.loads((folder / "case.json").read_text())
        if "refuse" in case:
            with pytest.raises(gp.GraphportError, match=case["refuse"]):
                gp.load(folder / case["model"])
        else:
            _check_results(folder, case)


def _check_results(folder, case):
    model = gp.load(folder / case["model"], **case.get("load", {}))
    if "grad" in case:
        model = gp.grad(model, seed=True, **case["grad"])
    results = gp.Session(model).run(dict(np.load(folder / "inputs.npz")))
    for name, expected in np.load(folder / "expected.npz").items():
        found = results[name]
        where = f"{name} of {folder.name}"
        if expected.dtype.kind == "S":
            np.testing.assert_array_equal(np.strings.encode(found.astype(str)), expected, err_msg=where)
        else:
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), where
            np.testing.assert_allclose(found.astype(complex), expected, case["rtol"], case["atol"], err_msg=where)
