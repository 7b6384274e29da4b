"""If, Loop, Scan, sequences and optionals."""

import numpy as np
import pytest

import graphport as gp
from tests.export_cases.one_op import assert_same
from tests.export_cases.programs import PROGRAMS, nested, random
from tests.models import stock
from tests.tensorflow_export.helper import check


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, tmp_path):
    check(*PROGRAMS[name], tmp_path)


def test_a_loop_that_never_runs_stacks_nothing(tmp_path):
    check(nested(), {"x": random(2, 3), "trips": np.array(0)}, tmp_path)


@pytest.mark.parametrize("name", ["nested", "growing", "scan"])
def test_graphport_reads_it_back(name, tmp_path):
    proto, feeds = PROGRAMS[name]
    gp.save(gp.load(proto), tmp_path / "model", format="savedmodel")
    assert_same(gp.Session(gp.load(tmp_path / "model")).run(feeds), stock(proto, feeds))
