"""A step that is played from a recording gives the bits of one that is run step by step."""

import numpy as np
import pytest

import graphport as gp
from graphport.ir import GraphBuilder, op
from graphport.runtime import replay
from graphport.runtime.kernels import moves
from graphport.runtime.kernels.recorder import Block
from graphport.runtime.replay import arena, recording
from graphport.schemas import nd4j

pytestmark = pytest.mark.usefixtures("native")

RUNS = replay.REHEARSALS + 4


@pytest.fixture
def plays(monkeypatch):
    """Grows by one whenever a recording is played."""
    found = []
    play = recording.Recording.play

    def counted(self, arrays):
        found.append(self)
        return play(self, arrays)

    monkeypatch.setattr(recording.Recording, "play", counted)
    return found


def session_of(function, **shapes):
    with GraphBuilder() as builder:
        y = function(*(builder.input(name, "float32", shape) for name, shape in shapes.items()))
        return gp.Session(builder.build({"y": y, "total": y.sum(), "marker": nd4j.gradientbackwards()}))


def assert_streams_as_it_runs(session, feeds):
    streamed = dict(session.stream(feeds))
    for name, expected in session.run(feeds).items():
        np.testing.assert_array_equal(streamed[name], expected, strict=True)
    return streamed["y"]


def classifier():
    rng = np.random.default_rng(0)
    with GraphBuilder() as builder:
        x = builder.input("x", "float32", ["batch", 32, 12, 12])
        filters = builder.weight("filters", rng.normal(0, 0.05, (32, 32, 3, 3)).astype("f"))
        head = builder.weight("head", rng.normal(0, 0.05, (32, 5)).astype("f"))
        features = op.Relu(op.Conv(x, filters, pads=(1, 1, 1, 1))).mean([2, 3])
        return builder.build({"logits": features @ head})


@pytest.mark.parametrize("threads", [1, 2])
def test_training_ends_with_the_same_bytes(rng, monkeypatch, plays, threads):
    batches = [(rng.standard_normal((size, 32, 12, 12), "f"), rng.integers(5, size=size)) for size in [8, 3] * RUNS]

    def train():
        trainer = gp.Trainer(classifier(), "cross_entropy", lr=0.01, threads=threads, accumulate=3)
        losses = [trainer.step({"x": x}, labels) for x, labels in batches]
        return losses, [weight.tobytes() for weight in trainer.graph.weights.values()]

    replayed = train()
    assert len(set(plays)) == 2
    monkeypatch.setattr(replay, "REHEARSALS", 1000)
    assert replayed == train()


def test_earlier_results_are_never_overwritten(rng, plays):
    session = session_of(lambda x: op.Tanh(x @ x), x=(100, 100))
    batches = rng.standard_normal((RUNS, 100, 100), "f") / 10
    results = [dict(session.stream({"x": x}))["y"] for x in batches]
    assert plays
    np.testing.assert_allclose(results, np.tanh(batches @ batches), atol=1e-5)


def test_nan_stays_where_the_direct_convolution_has_it(rng, plays):
    session = session_of(op.Conv, x=(4, 32, 18, 18), w=(32, 32, 3, 3))
    feeds = {"x": rng.standard_normal((4, 32, 18, 18), "f"), "w": rng.standard_normal((32, 32, 3, 3), "f")}
    for _ in range(RUNS):
        assert_streams_as_it_runs(session, feeds)
    assert plays
    feeds["x"][0, 0, 9, 9] = np.nan
    assert np.isnan(assert_streams_as_it_runs(session, feeds)).sum() == 32 * 9


def test_sizes_may_depend_on_the_data(plays):
    session = session_of(lambda x: op.Tanh(op.Compress(x, x > 0)), x=(50,))
    for count in [20] * RUNS + [30, 20]:
        assert len(assert_streams_as_it_runs(session, {"x": count - np.arange(50, dtype="f")})) == count
    assert plays


def test_one_array_may_be_fed_twice_while_it_is_recorded(rng, plays):
    session = session_of(lambda a, b: a @ b + a * b, a=(40, 40), b=(40, 40))
    a, b = rng.standard_normal((2, 40, 40), "f")
    for _ in range(RUNS):
        assert_streams_as_it_runs(session, {"a": a, "b": a})
    assert_streams_as_it_runs(session, {"a": a, "b": b})
    assert plays


def test_random_ops_draw_anew():
    session = session_of(lambda x: x + op.RandomUniform(shape=[50]), x=(50,))
    draws = {dict(session.stream({"x": np.zeros(50, "f")}))["y"].tobytes() for _ in range(RUNS)}
    assert len(draws) == RUNS


def test_a_recording_that_misses_a_write_is_not_used(rng, monkeypatch, plays):
    monkeypatch.setattr(moves, "assign", lambda target, source: np.copyto(target, source) or target)
    session = session_of(lambda x: op.Tanh(op.Concat(x, x, axis=0)), x=(50,))
    for x in rng.standard_normal((RUNS, 50), "f"):
        assert_streams_as_it_runs(session, {"x": x})
    assert len(plays) == 1


@pytest.mark.parametrize("seed", range(5))
def test_blocks_share_memory_only_if_they_take_turns(seed):
    rng = np.random.default_rng(seed)
    moments = [arena.Moment(number, number // 6, number // 3 % 2) for number in range(48)]
    lifetimes = {}
    for first in rng.integers(48, size=60):
        last = min(first + rng.choice([0, 1, 2, 20]), 47)
        lifetimes[Block(0, int(rng.integers(1, 900)))] = arena.Lifetime(moments[first], moments[last])
    kept = list(lifetimes)[:5]
    layout = arena.lay_out(lifetimes, kept)

    def is_over_before(a, b):
        end, start = lifetimes[a].last, lifetimes[b].first
        tasks = {(moment.stage, moment.task) for moment in (*lifetimes[a], *lifetimes[b])}
        return a not in kept and (end.stage < start.stage or (len(tasks) == 1 and end.number < start.number))

    spans = {block: range(start, start + block.size) for block, start in layout.offsets.items()}
    assert layout.kept_bytes + layout.scratch_bytes < sum(block.size for block in lifetimes)
    for a, span in spans.items():
        assert span.stop <= layout.kept_bytes or (a not in kept and span.start >= layout.kept_bytes)
        for b, other in spans.items():
            if a is not b and span.start < other.stop and other.start < span.stop:
                assert is_over_before(a, b) or is_over_before(b, a)
