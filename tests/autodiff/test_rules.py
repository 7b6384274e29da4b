"""Every rule against finite differences, with static and with unknown sizes."""

import numpy as np
import pytest

from graphport.autodiff.registry import DEFINITIONS, RULES
from tests.autodiff.helper import build, check_differences
from tests.autodiff.programs import PROGRAMS
from tests.autodiff.rows import ROWS as OPS

ROWS = [*OPS, *PROGRAMS]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("case", ROWS, ids=lambda case: case.op_type)
def test_rule_matches_finite_differences(case, dynamic, rng):
    graph, feeds, varied = build(case, rng, dynamic)
    assert case.op_type in {node.op_type for node in graph.nodes()}
    accuracy = {} if case.dtype == np.float64 else {"step": 2e-3, "tolerance": 5e-3}
    check_differences(graph, feeds, varied, rng, **accuracy)


def test_every_rule_has_a_row():
    assert not {*RULES, *DEFINITIONS} - {case.op_type for case in ROWS}
