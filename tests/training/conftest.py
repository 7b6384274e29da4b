import math

import pytest

from graphport.runtime import session, workload


@pytest.fixture
def native(monkeypatch):
    """Runs even the smallest backward pass on the kernels."""
    monkeypatch.setattr(workload, "LARGE", -math.inf)


@pytest.fixture(params=["onnxruntime", "kernels"])
def engine(request, monkeypatch):
    monkeypatch.setattr(session, "is_large", lambda *_: request.param == "kernels")
