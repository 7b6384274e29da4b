import numpy as np
import pytest

from graphport.runtime.kernels import forking, threads


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(params=[1, 3], ids=["serial", "threaded"])
def thread_count(request, monkeypatch):
    """Run on one thread, and on several however small the job is."""
    monkeypatch.setattr(threads, "SHARE", 1e-6)
    monkeypatch.setattr(forking, "SHARE", 1e-6)
    with threads.limit(request.param):
        yield request.param
