import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import graphport
from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.compiler import compiled
from graphport.runtime.kernels.conv import conv_backward
from graphport.runtime.kernels.elementwise import cubederivative
from graphport.runtime.kernels.forking import fork, offer
from graphport.runtime.kernels.layout import column_sums, transposed
from graphport.runtime.kernels.matmul import matmul
from graphport.runtime.kernels.vector import exp, lanes, largest, load, log, power, store, total
from tests.kernels.helper import CHANNELS, assert_close


def scrambled(rng, shape, dtype):
    """Random values, laid out in some unusual way."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 1, 1, 2, -1], len(shape))
    whole = rng.standard_normal([shape[axis] * abs(steps[axis]) for axis in order], dtype).transpose(np.argsort(order))
    whole.flags.writeable = rng.random() < 0.5
    return whole[*(slice(None, None, step) for step in steps)]


def test_matmul(dtype, thread_count):
    rng = np.random.default_rng(0)
    for _ in range(150):
        height, depth, width = rng.choice([0, *CHANNELS, 300, 401], 3)
        a_stack, b_stack = [((), ()), ((), ()), ((3,), (3,)), ((2, 1), (2,)), ((4,), ())][rng.integers(5)]
        a, b = scrambled(rng, (*a_stack, height, depth), dtype), scrambled(rng, (*b_stack, depth, width), dtype)
        bias = rng.standard_normal(width, dtype) if rng.random() < 0.4 else None
        expected = a.astype(np.float64) @ b + (0 if bias is None else bias)
        accumulate, relu = (rng.random(2) < 0.3).tolist()
        wider = np.ones((*expected.shape[:-1], width + 3), dtype)
        result = matmul(a, b, out=wider[..., 3:] if accumulate else None, bias=bias, accumulate=accumulate, relu=relu)
        assert_close(result, np.maximum(expected + accumulate, 0 if relu else -np.inf), dtype)
        assert (wider[..., :3] == 1).all()


def test_layouts(dtype, thread_count):
    rng = np.random.default_rng(1)
    for _ in range(30):
        x = scrambled(rng, (2, *rng.choice(CHANNELS, 2)), dtype)
        np.testing.assert_array_equal(transposed(x, *x.shape), x.mT.ravel())
        assert_close(column_sums(x), x.sum((0, 1), np.float64), dtype)


@compiled
def functions(x, results):
    for i in range(0, len(x), lanes(x)):
        value, count = load(x, i, len(x) - i), len(x) - i
        store(results, i, exp(value), count)
        store(results, len(x) + i, log(value), count)
        store(results, 2 * len(x) + i, power(value, -0.6), count)
    return total(load(x, 0)), largest(load(x, 0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_vector_functions(dtype):
    limits = np.finfo(dtype)
    extremes = [0, np.nan, np.inf, -1e9, 1e9, limits.max, limits.tiny, limits.tiny / 8, np.log(limits.max) - 0.01]
    x = np.concatenate([np.linspace(80, -80, 3000), np.geomspace(1e-30, 1e30, 999), extremes]).astype(dtype)
    results = np.empty((3, len(x)), dtype)
    assert functions(x, results.ravel()) == pytest.approx((x[: lanes(x)].sum(), 80))
    np.testing.assert_allclose(results[:2], [np.exp(x), np.log(x)], rtol=4 * limits.eps)
    np.testing.assert_allclose(results[2], x**-0.6, rtol=100 * limits.eps)


def test_memory_is_recycled_only_when_every_view_is_gone():
    array = memory.empty((300, 301), "float32")
    address, view = array.ctypes.data, array.T[1:]
    del array
    others = [memory.empty((300, 301), "float32") for _ in range(20)]
    assert not any(np.shares_memory(view, other) for other in others)
    del view
    assert memory.empty((300, 301), "float32").ctypes.data == address


def test_unaligned_and_read_only_input():
    x = np.frombuffer(b"\0" + np.arange(50, dtype="float32").tobytes(), "float32", offset=1)
    np.testing.assert_array_equal(cubederivative(x), 3 * np.arange(50) ** 2)


def test_split_covers_the_range_in_order():
    with threads.limit(3):
        assert threads.split(lambda *bounds: bounds, 100, 1e8, multiple=16) == [(0, 32), (32, 64), (64, 100)]
        assert threads.split(lambda *bounds: bounds, 100, 1) == [(0, 100)]
    with threads.limit(1):
        assert threads.split(lambda *_: threading.current_thread(), 100, 1e8) == [threading.current_thread()]


@compiled
def add_up(mailbox, x, first, last, seen):
    offer(mailbox)
    result = 0.0
    for i in range(first, last):
        result += x[i]
        seen[i] += 1
    return result


def test_fork_makes_each_call_once_whoever_else_is_forking():
    x = np.arange(30_000, dtype="float32")

    def sums(_):
        seen = np.zeros(len(x), np.intp)
        with threads.limit(3):
            return [fork(add_up, lambda *bounds: (x, *bounds, seen), len(x), 1e8) for _ in range(300)], seen

    with ThreadPoolExecutor(3) as pool:
        for results, seen in pool.map(sums, range(3)):
            assert results == [x.reshape(3, -1).sum(1, np.float64).tolist()] * 300
            assert (seen == 300).all()


def test_split_passes_errors_on():
    with threads.limit(2), pytest.raises(ZeroDivisionError):
        threads.split(lambda start, stop: 1 / (stop - 10), 10, 1e8)


@pytest.mark.parametrize("stride", [1, 2])
def test_concurrent_calls_give_identical_results(stride):
    rng = np.random.default_rng(2)
    x, w, g = (
        rng.standard_normal(shape, "float32")
        for shape in [(8, 16, 16, 64), (3, 3, 64, 64), (8, 16 // stride, 16 // stride, 64)]
    )

    def gradients(_):
        with threads.limit(2):
            return conv_backward(x, w, g, strides=[stride] * 2, pads=[1] * 4, dilations=[1, 1])

    first = [array.copy() for array in gradients(None)]
    with ThreadPoolExecutor(4) as pool:
        for results in list(pool.map(gradients, range(12))):
            for actual, expected in zip(results, first):
                np.testing.assert_array_equal(actual, expected)


def python(*arguments, folder=None, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_with_bounds_checks_on_a_cpu_without_wide_vectors():
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in ("conv", "pooling", "pointwise")]
    tests.append(Path(__file__).parents[1] / "inference" / "test_layers.py")
    tests += [f"{__file__}::test_{name}" for name in ("matmul", "layouts", "bounds_checks_see_vectors")]
    options = ["-k", "not float64 and not many_chunks and not serial", "-q", "-p", "no:cacheprovider"]
    output = python("-m", "pytest", *tests, *options, NUMBA_BOUNDSCHECK="1", NUMBA_CPU_NAME="generic", NUMBA_OPT="1")
    assert "skipped" not in output


@pytest.mark.skipif("NUMBA_BOUNDSCHECK" not in os.environ, reason="runs in the process that has bounds checks on")
def test_bounds_checks_see_vectors():
    with pytest.raises(IndexError):
        functions(np.ones(40, "float32"), np.empty(119, "float32"))
    with threads.limit(2), pytest.raises(IndexError):
        fork(add_up, lambda *bounds: (np.ones(9, "float32"), *bounds, np.zeros(10, np.intp)), 10, 1e8)


def test_an_install_with_nowhere_to_cache(tmp_path):
    """Files stand where the cache folders would go, which stops even the superuser."""
    shutil.copytree(
        Path(graphport.__file__).parent, tmp_path / "graphport", ignore=shutil.ignore_patterns("__pycache__")
    )
    blocked = tmp_path / "graphport/runtime/kernels/__pycache__"
    blocked.touch()
    script = (
        "import numpy, graphport.runtime.kernels.elementwise as e; print(e.__file__, e.cubederivative(numpy.ones(1)))"
    )
    output = python("-c", script, folder=tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked), NUMBA_CACHE_DIR="")
    assert output.split() == [str(blocked.with_name("elementwise.py")), "[3.]"]


def test_the_pool_never_lends_memory_twice_and_merges_what_comes_back(rng, monkeypatch):
    monkeypatch.setattr(memory, "_pool", memory.Pool())
    monkeypatch.setattr(memory, "CHUNK", 1 << 22)
    first = memory.empty(1 << 15, "uint8").ctypes.data
    held = {}
    for mark in rng.integers(20, size=500).tolist():
        assert (held.pop(mark, np.array(mark)) == mark).all()
        held[mark] = memory.empty(int(rng.integers(1 << 15, 1 << 17)), "uint8")
        held[mark].fill(mark)
        assert held[mark].ctypes.data % memory.ALIGNMENT == 0
    held.clear()
    assert memory.empty(1 << 22, "uint8").ctypes.data == first
