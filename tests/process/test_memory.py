"""What is dropped is freed at once, and a forked child can use and drop what it inherits."""

import gc
import os
import sys
import weakref

import numpy as np
import pytest

import graphport as gp
from graphport.ir import garbage
from graphport.runtime import workload
from graphport.runtime.kernels import memory
from tests.models import perceptron, saved
from tests.process.helper import python


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("kind", ["untouched", "lowered", "native"])
def test_a_dropped_session_frees_onnxruntime_without_a_collection(kind, no_collections, monkeypatch):
    monkeypatch.setattr(garbage, "_WORTH_COLLECTING", np.inf)
    graph = gp.load(perceptron(8))
    if kind != "untouched":
        monkeypatch.setattr(workload, "LARGE", 0 if kind == "native" else np.inf)
        with gp.extend(gp.grad(graph)) as builder:
            graph = builder.build({"z": gp.ops.cubederivative(gp.ir.op.Sin(builder.tensor("w0_grad")))})
    session = gp.Session(graph, threads=1)
    session.run({"x": np.ones((2, 8), "f")})
    watchers = [weakref.ref(program.session) for program in session.programs]
    del session
    assert watchers and not any(watcher() for watcher in watchers)


@pytest.mark.parametrize("last", ["graph", "session"])
def test_weights_go_with_the_last_to_hold_them(last, tmp_path, no_collections, monkeypatch):
    gp.save(gp.load(perceptron(128)), tmp_path / "m.gport")
    monkeypatch.setattr(garbage, "_WORTH_COLLECTING", 1 << 16)
    held = {"graph": gp.load(tmp_path / "m.gport")}
    held["session"] = gp.Session(held["graph"], threads=1)
    weight = weakref.ref(held["graph"].model.graph.initializers["w0"].const_value.raw)
    held = {last: held[last]}
    assert weight() is not None
    held.clear()
    assert weight() is None


def test_small_models_share_a_collection(monkeypatch):
    tensors = list(gp.load(perceptron(16)).stored_tensors())
    monkeypatch.setattr(garbage, "_uncollected", 0)
    monkeypatch.setattr(garbage, "_WORTH_COLLECTING", 3 * sum(tensor.nbytes for tensor in tensors))
    assert [garbage.collector_for(tensors) is not None for _ in range(6)] == [False, False, True] * 2


def test_the_pool_lets_go_of_idle_memory_beyond_its_limit(monkeypatch):
    pool = memory.Pool()
    monkeypatch.setattr(memory, "_pool", pool)
    monkeypatch.setattr(memory, "CHUNK", 1 << 20)
    kept, *others = (memory.empty(1 << 18, "uint8") for _ in range(16))
    kept[:] = 7
    del others
    memory.trim(4 << 20)
    assert len(pool._chunks) == 4
    memory.trim(1 << 20)
    assert len(pool._chunks) == 1
    assert (kept == 7).all()


@pytest.mark.skipif(sys.platform != "linux", reason="pages that were given back read as zeros only there")
def test_a_pool_that_must_grow_gives_back_the_pages_of_its_gaps_alone(monkeypatch):
    monkeypatch.setattr(memory, "_pool", memory.Pool(forgets=True))
    before, gap, after = (memory.empty(size << 20, "uint8") for size in (3, 8, 3))
    for array in before, gap, after:
        array[:] = 7
    del gap, array
    memory.empty(memory.CHUNK, "uint8")
    assert (before == 7).all() and (after == 7).all()
    assert memory.empty(8 << 20, "uint8")[4 << 20] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_and_drops_an_inherited_session(tmp_path):
    saved(perceptron(256), tmp_path / "m.onnx")
    code = """
        feeds = {"x": np.ones((256, 256), "f")}
        session, in_a_cycle = (gp.Session(gp.load("m.onnx"), threads=3) for _ in range(2))
        expected = session.run(feeds)["y"]
        in_a_cycle.itself = in_a_cycle
        del in_a_cycle
        if (child := os.fork()) == 0:
            signal.alarm(60)
            agree = [np.array_equal(session.run(feeds)["y"], expected) for _ in range(3)]
            del session
            gc.collect()
            agree.append(np.allclose(gp.Session(gp.load("m.onnx"), threads=2).run(feeds)["y"], expected, atol=1e-5))
            sys.exit(not all(agree))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert python(code, tmp_path) == "0\n"
