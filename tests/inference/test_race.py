"""What a session does around the kernels: when it moves to them, and when it does not believe them."""

import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphport as gp
from graphport import headroom
from graphport.ir import op
from graphport.runtime.inference import background, heat, race
from graphport.runtime.kernels.forward import tape
from tests.inference.nets import Net
from tests.models import model, stock


@pytest.fixture
def cnn(tmp_path):
    """A file with open sizes."""
    net = Net(0)
    x = net.builder.input("x", "float32", ["batch", 3, "height", "width"])
    hidden = op.MaxPool(op.Relu(net.conv(op.Relu(net.conv(x, 32, 3)), 32, 3)), kernel_shape=[2, 2], strides=[2, 2])
    gp.save(net.graph(op.Clip(net.conv(hidden, 16, 3), -1.0, 1.0)), tmp_path / "cnn.onnx")
    return tmp_path / "cnn.onnx"


@pytest.fixture
def images(rng):
    return lambda batch=1, size=24: {"x": rng.standard_normal((batch, 3, size, size), np.float32)}


@pytest.fixture
def impatient(monkeypatch):
    """Compile at the second run."""
    for name in "COMPILE_AFTER", "RECORD_AFTER", "SHORTEST_RUN":
        monkeypatch.setattr(race, name, 0)


@pytest.fixture
def plays(monkeypatch):
    played = []
    play = tape.Tape.play
    monkeypatch.setattr(tape.Tape, "play", lambda self: played.append(self) or play(self))
    return played


def assert_right(session, source, feeds):
    results = session.run(feeds)
    for name, expected in stock(source, feeds).items():
        largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        np.testing.assert_allclose(results[name], expected, rtol=0, atol=1e-4 * largest, strict=True)


def run_until_compiled(session, feeds):
    session.run(feeds)
    session.run(feeds)
    while not background.is_idle():
        time.sleep(0.01)


def test_the_faster_engine_takes_over(cnn, images, impatient, plays, monkeypatch):
    monkeypatch.setattr(heat, "_LEAD", np.inf)
    session = gp.Session(gp.load(cnn), 2)
    run_until_compiled(session, images())
    assert not session.is_native(images())
    for _ in range(3):
        assert_right(session, cnn, images())
    assert session.is_native(images())
    assert not session.is_native(images(2))
    assert len(plays) == 4


def test_slower_kernels_are_dropped(cnn, images, impatient, plays, monkeypatch):
    monkeypatch.setattr(heat, "_LEAD", 0)
    monkeypatch.setattr(heat, "_TURN_SECONDS", 0)
    session = gp.Session(gp.load(cnn), 1)
    run_until_compiled(session, images())
    for _ in range(30):
        assert_right(session, cnn, images())
    assert len(plays) == 1 + 4 * 3


def test_a_busy_spell_does_not_lose_the_race():
    standing = heat.Heat()
    standing.theirs.add(1.0)
    for _ in range(3):
        standing.judge(1.5)
    assert standing.is_their_turn
    for _ in range(3):
        standing.theirs.add(2.0)
    assert not standing.is_their_turn
    standing.judge(1.5)
    assert standing.is_won


@pytest.mark.parametrize("reason", ["asked", "memory"])
def test_staying_on_onnxruntime(cnn, images, impatient, plays, monkeypatch, reason):
    if reason == "memory":
        monkeypatch.setattr(headroom, "free_bytes", lambda: 1 << 20)
    session = gp.Session(gp.load(cnn), 1, engine="onnxruntime" if reason == "asked" else "auto")
    run_until_compiled(session, images())
    np.testing.assert_array_equal(session.run(feeds := images())["y0"], stock(cnn, feeds)["y0"])
    assert not plays


def test_shapes_take_turns_in_one_arena_and_results_stay_the_callers(cnn, images):
    session = gp.Session(gp.load(cnn), 2, engine="kernels")
    feeds = [images(batch, size) for batch, size in [(1, 24), (3, 9), (2, 50)] * 2]
    results = [session.run(each)["y0"] for each in feeds]
    for each, result in zip(feeds, results):
        assert session.is_native(each)
        np.testing.assert_allclose(result, stock(cnn, each)["y0"], atol=1e-4)
    assert_right(session, cnn, images(0))


def test_callers_on_many_threads(cnn, images):
    session = pickle.loads(pickle.dumps(gp.Session(gp.load(cnn), 2, engine="kernels")))
    feeds = [images(1 + index % 2) for index in range(60)]
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda each: assert_right(session, cnn, each), feeds))
    assert session.is_native(feeds[0])


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -np.inf, 3e38, 1e30, 1e6])
def test_an_outlier_reaches_only_the_pixels_that_onnxruntime_lets_it(cnn, images, outlier):
    session = gp.Session(gp.load(cnn), 1, engine="kernels")
    session.run(images())
    feeds = images()
    feeds["x"][0, 1, 10, 10] = outlier
    assert_right(session, cnn, feeds)
    assert session.is_native(feeds)


def test_a_model_that_needs_exact_sums_stays_on_onnxruntime(rng):
    weights = rng.integers(-3, 4, (32, 32, 3, 3)).astype("f")
    proto = model("g (float[1, 32, 30, 30] x) => (float[1, 32, 28, 28] y) { s = Conv(x, w) y = Floor(s) }", w=weights)
    feeds = {"x": rng.integers(0, 9, (1, 32, 30, 30)).astype("f")}
    session = gp.Session(gp.load(proto), 1, engine="kernels")
    np.testing.assert_array_equal(session.run(feeds)["y"], stock(proto, feeds)["y"])
    assert not session.is_native(feeds)


def test_a_difference_that_the_first_inputs_hid_is_found(cnn, images, monkeypatch):
    monkeypatch.setattr(heat, "_MOST_STRIKES", 1)
    session = gp.Session(gp.load(cnn), 1, engine="kernels")
    session.run(images())
    monkeypatch.setattr(race, "TOLERANCE", 0)
    for _ in range(7):
        session.run(images())
    assert session.is_native(images())
    session.run(images())
    assert not session.is_native(images())


def test_embeddings_sizes_and_selections_around_the_kernels(rng):
    """Shapes are computed on both sides of each cut, and after NonZero they depend on the data."""
    proto = model(
        """g (int64[batch, tokens] ids) => (float[batch, tokens, 2, 16] heads, float[n, 8] picked, int64[2] size) {
            size = Shape(ids)
            embedded = Gather(table, ids)
            hidden = MatMul(embedded, w)
            shape = Concat <axis = 0> (size, split)
            heads = Reshape(hidden, shape)
            positive = Greater(hidden, zero)
            places = NonZero(positive)
            rows = Transpose(places)
            numbers = Cast <to = 1> (rows)
            picked = MatMul(numbers, last)
        }""",
        table=rng.standard_normal((50, 24), np.float32),
        w=rng.standard_normal((24, 32), np.float32),
        last=rng.standard_normal((3, 8), np.float32),
        split=[2, 16],
        zero=np.float32(0),
    )
    session = gp.Session(gp.load(proto), 1, engine="kernels")
    for shape in (2, 5), (2, 5), (5, 2), (1, 9):
        feeds = {"ids": rng.integers(50, size=shape)}
        assert_right(session, proto, feeds)
        assert session.is_native(feeds)
    with pytest.raises(gp.InvalidInput, match="Gather"):
        session.run({"ids": np.full((2, 5), 50)})


def test_an_overridden_default_is_used(rng):
    w, other = rng.standard_normal((2, 40, 40), np.float32)
    proto = model("g (float[5, 40] x, float[40, 40] w) => (float[5, 40] y) { y = MatMul(x, w) }", w=w)
    feeds = {"x": rng.standard_normal((5, 40), np.float32)}
    session = gp.Session(gp.load(proto), 1, engine="kernels")
    assert_right(session, proto, feeds)
    assert session.is_native(feeds)
    assert_right(session, proto, feeds | {"w": other})


def test_an_unknown_engine(cnn):
    with pytest.raises(gp.InvalidInput, match="auto, onnxruntime, kernels, not 'fast'"):
        gp.Session(gp.load(cnn), engine="fast")


def python(program, *arguments):
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


PROGRAM = """
import os, sys, numpy as np, graphport as gp
from graphport.runtime.inference import background, race
{settings}
session = gp.Session(gp.load(sys.argv[1]), 1)
feeds = dict(x=np.ones((1, 3, 64, 64), "float32"))
for _ in range(3):
    expected = session.run(feeds)["y0"]
"""


def test_a_short_job_never_loads_the_compiler(cnn):
    assert python(PROGRAM.format(settings="") + "print('numba' in sys.modules)", cnn) == ["False"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forking_and_exiting_while_compiling(cnn):
    ending = """
print(background.is_idle(), flush=True)
if not os.fork():
    os._exit(not np.allclose(gp.Session(session.graph, 1, engine="kernels").run(feeds)["y0"], expected, atol=1e-4))
print(os.wait()[1])
other = gp.Session(session.graph, 1)
other.run(feeds), other.run(feeds)
print(background.is_idle())
"""
    settings = "race.COMPILE_AFTER = race.RECORD_AFTER = race.SHORTEST_RUN = 0"
    assert python(PROGRAM.format(settings=settings) + ending, cnn) == ["False", "0", "False"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, np.inf),
        ({"proc/meminfo": "MemTotal: 9 kB\nMemAvailable:    5 kB\n"}, 5120),
        ({"proc/self/limits": "Max data size  9000  unlimited  bytes", "proc/self/status": "VmData:\t2 kB"}, 6952),
        (
            {
                "proc/self/cgroup": "0::/job",
                "sys/fs/cgroup/job/memory.max": "max",
                "sys/fs/cgroup/memory.max": "900",
                "sys/fs/cgroup/memory.stat": "anon_thp 7\nanon 200\nfile 600",
            },
            700,
        ),
    ],
)
def test_headroom(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert headroom.free_bytes(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_peak_of_memory_is_not_the_parents():
    held = np.ones(1 << 28, np.uint8)
    (peak,) = python("from graphport import headroom; print(headroom.peak_bytes())")
    assert 1 << 20 < int(peak) < held.nbytes < headroom.peak_bytes()
