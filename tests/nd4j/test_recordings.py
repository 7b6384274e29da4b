"""The outputs that the Deeplearning4j project recorded."""

import pytest

from tests.cases import check_cases


@pytest.mark.parametrize("format", ["dl4j", "samediff"])
def test_recordings(shared, format):
    check_cases(sorted((shared / "cases" / format).iterdir()))
