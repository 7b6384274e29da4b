"""Loops as Keras and TensorFlow write them. The Loop itself is the oracle."""

import numpy as np
import pytest

from graphport.ir import concat, full, loop, op, where, zeros_like
from graphport.passes.pipelines import for_onnx_file, optimize, optimize_for_inference
from tests.passes.helper import SIZES, build, check, feeds_for, ops, run, w

INPUTS, UNITS = 3, 4


def split(x, count):
    return op.Split(x, axis=1, num_outputs=count, outputs=count)


def lstm(x, h, c, act=op.Tanh):
    i, f, g, o = split(x @ w(INPUTS, 4 * UNITS) + h @ w(UNITS, 4 * UNITS) + w(4 * UNITS), 4)
    c = op.Sigmoid(f) * c + op.Sigmoid(i) * act(g)
    return op.Sigmoid(o) * act(c), c


def basic_lstm(x, h, c):
    """TensorFlow 1's: one matrix, another order, and a bias to the forget gate."""
    i, g, f, o = split(concat([x, h], 1) @ w(INPUTS + UNITS, 4 * UNITS), 4)
    c = c * op.Sigmoid(f + 1) + op.Tanh(g) * op.Sigmoid(i)
    return op.Tanh(c) * op.Sigmoid(o), c


def peephole_lstm(x, h, c):
    i, f, g, o = split(concat([x, h], 1) @ w(INPUTS + UNITS, 4 * UNITS), 4)
    c = op.Sigmoid(f + c * w(UNITS)) * c + op.Sigmoid(i) * op.Tanh(g)
    return op.Sigmoid(o) * op.Tanh(c), c


def gru(x, h):
    biases = w(2, 3 * UNITS)
    (xz, xr, xg), inner = split(x @ w(INPUTS, 3 * UNITS) + biases[0], 3), h @ w(UNITS, 3 * UNITS) + biases[1]
    z, r = op.Sigmoid(xz + inner[:, :UNITS]), op.Sigmoid(xr + inner[:, UNITS:-UNITS])
    return [z * h + (1 - z) * op.Tanh(xg + r * inner[:, -UNITS:])]


def early_gru(x, h):
    """`reset_after=False`, with the weights cut up inside the Loop."""
    kernel, recurrent = split(w(INPUTS, 3 * UNITS), 3), split(w(UNITS, 3 * UNITS), 3)
    z, r = (op.Sigmoid(x @ kernel[k] + w(UNITS) + h @ recurrent[k]) for k in (0, 1))
    return [z * h + (1 - z) * op.Tanh(x @ kernel[2] + (r * h) @ recurrent[2])]


def simple(x, h):
    return [op.Tanh(x @ w(INPUTS, UNITS) + w(UNITS) + h @ w(UNITS, UNITS))]


CELLS = {
    "lstm": (lstm, 2, "LSTM"),
    "relu lstm": (lambda x, h, c: lstm(x, h, c, op.Relu), 2, "LSTM"),
    "basic lstm": (basic_lstm, 2, "LSTM"),
    "gru": (gru, 1, "GRU"),
    "early gru": (early_gru, 1, "GRU"),
    "simple": (simple, 1, "RNN"),
    "peepholes": (peephole_lstm, 2, "Loop"),
    "softsign lstm": (lambda x, h, c: lstm(x, h, c, op.Softsign), 2, "Loop"),
}


def layer(cell, count, mask=None, backwards=False, zeros=False, stack=0, early=0):
    """A masked step repeats the last output, or gives zeros. The mask has holes anywhere."""

    def model(x, start):
        rows = x[::-1] if backwards else x
        live = rows[:, :, :1] > 0
        states = [full([x.dim(1), UNITS], 0, x.dtype) if zeros else start * (k + 1) for k in range(count)]

        def step(i, output, *states):
            new = cell(rows[i], *states)
            if mask is None:
                return None, [new[0], *new], [new[stack]]
            output = where(live[i], new[0], {"repeat": output, "zeros": zeros_like(new[0]), "other": states[-1]}[mask])
            return None, [output, *(where(live[i], a, b) for a, b in zip(new, states))], [output]

        *last, outputs = loop(step, [-start, *states], trips=x.dim(0) - early if early else x.dim(0))
        return [*last, outputs[::-1] if backwards else outputs]

    return model


def graph_of(model, batch="n"):
    return build(model, ("t", "n", INPUTS), (batch, UNITS))


@pytest.mark.parametrize("mask", [None, "repeat", "zeros"])
@pytest.mark.parametrize("name", CELLS)
def test_cells(name, mask):
    cell, count, fused = CELLS[name]
    graph = graph_of(layer(cell, count, mask))
    feeds = feeds_for(graph, SIZES | {"n": 6})
    feeds["x0"][:, 0, 0] = -1  # a sample with no live step
    nothing_live = feeds | {"x0": -abs(feeds["x0"])}
    for transform in (optimize, optimize_for_inference):
        assert ops(check(transform, graph, [feeds, nothing_live])).keys() & {"LSTM", "GRU", "RNN", "Loop"} == {fused}


def test_backwards_needs_no_reversal():
    graph = check(optimize, graph_of(layer(lstm, 2, backwards=True, zeros=True)))
    (node,) = (node for node in graph.nodes() if node.op_type == "LSTM")
    assert node.attributes.get_string("direction") == "reverse" and node.inputs[0].is_graph_input()
    assert graph.model.graph.outputs[-1].producer().op_type == "Squeeze"


@pytest.mark.parametrize("options", [{"stack": 1}, {"early": 1}, {"mask": "other"}], ids=str)
def test_what_the_op_cannot_give_stays_a_loop(options):
    assert "Loop" in ops(check(optimize_for_inference, graph_of(layer(lstm, 2, **options))))


def test_a_state_of_one_sample_is_broadcast():
    graph = graph_of(layer(gru, 1), batch="m")
    feeds = [feeds_for(graph, SIZES | sizes) for sizes in ({"m": 1}, {"m": 2}, {"m": 3, "n": 1})]
    assert "GRU" in ops(check(optimize_for_inference, graph, feeds))


@pytest.mark.parametrize("mask", [None, "repeat"])
@pytest.mark.parametrize("name", ["lstm", "gru", "simple"])
def test_empty_batches_and_sequences(name, mask):
    graph = graph_of(layer(*CELLS[name][:2], mask))
    for_onnx_file(graph, None)
    for steps, samples in [(0, 2), (3, 0), (0, 0)]:
        feeds = feeds_for(graph, {"t": steps, "n": samples})
        _, h, *_, outputs = run(graph, feeds)
        np.testing.assert_array_equal(h, feeds["x1"], strict=True)
        assert outputs.shape == (steps, samples, UNITS)
