"""Every rule against finite differences, with static and with unknown sizes."""

import numpy as np
import pytest

import graphport as gp
from graphport.autodiff.registry import DEFINITIONS, RULES
from tests.autodiff.helper import build, check_differences
from tests.autodiff.programs import PROGRAMS
from tests.autodiff.rows import ROWS as OPS

ROWS = [*OPS, *PROGRAMS]


def accuracy(case):
    return {} if case.dtype == np.float64 else {"step": 2e-3, "tolerance": 5e-3}


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True], ids=["static", "dynamic"])
@pytest.mark.parametrize("case", ROWS, ids=lambda case: case.op_type)
def test_rule_matches_finite_differences(case, dynamic, rng):
    graph, feeds, varied = build(case, rng, dynamic)
    assert case.op_type in {node.op_type for node in graph.nodes()}
    check_differences(graph, feeds, varied, rng, **accuracy(case))


def test_every_rule_has_a_row():
    # These are not the slope of their op, on purpose. The tests of TensorFlow's import compare them with its own.
    replaced = {"custom_gradient", "prevent_gradient", "fake_quant", "floor_through"}
    assert {*RULES, *DEFINITIONS} - {case.op_type for case in ROWS} == replaced


@pytest.mark.slow
@pytest.mark.parametrize("case", ROWS, ids=lambda case: case.op_type)
def test_the_lowered_gradient_can_be_differentiated_again(case, rng):
    graph, feeds, varied = build(case, rng, dynamic=False)
    first = gp.lower(gp.grad(graph, wrt=varied, seed=True))
    y = gp.Session(graph, threads=1).run({name: array.copy() for name, array in feeds.items()})["y"]
    feeds["y_grad"] = rng.normal(size=y.shape).astype(y.dtype)
    check_differences(first, feeds, [*varied, "y_grad"], rng, of=f"{varied[0]}_grad", **accuracy(case))
