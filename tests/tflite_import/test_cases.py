"""The conformance cases: files from TensorFlow's converter, and published ones."""

import pytest

from tests.cases import check_cases


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tflite", "real"])
def test_each_case_gives_what_litert_did(kind, shared):
    check_cases(sorted((shared / "cases" / kind).glob("tflite_*")))
