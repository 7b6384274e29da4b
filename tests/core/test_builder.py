"""What the builder infers and folds, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import graphport as gp
from graphport.ir import GraphBuilder, arange, concat, cond, constant, dims, loop, op, stack, zeros_like
from graphport.ir.rewrite import rewrite


def evaluate(function, *arrays, dynamic):
    with GraphBuilder() as b:
        inputs = [b.input(f"x{i}", a.dtype, [None] * a.ndim if dynamic else a.shape) for i, a in enumerate(arrays)]
        result = function(*inputs)
    got = gp.Session(b.build({"y": result})).run({f"x{i}": a for i, a in enumerate(arrays)})["y"]
    assert len(result.shape) == got.ndim
    assert all(isinstance(dim, str) or dim == size for dim, size in zip(result.shape, got.shape))
    return got


def random_index(rng, shape):
    def entry(size):
        if rng.random() < 0.3:
            return int(rng.integers(-size, size))
        start, stop = (None if rng.random() < 0.4 else int(rng.integers(-size - 3, size + 2)) for _ in range(2))
        return slice(start, stop, [None, 1, 2, -1, -2][rng.integers(5)])

    index = [entry(size) for size in shape]
    index.insert(rng.integers(len(index) + 1), None)
    return tuple(index)


@pytest.mark.parametrize("seed", range(25))
def test_indexing_is_numpys_whether_run_or_folded(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(100, size=rng.integers(1, 5, rng.integers(1, 4)))
    index = random_index(rng, x.shape)
    for dynamic in False, True:
        np.testing.assert_array_equal(evaluate(lambda t: t[index], x, dynamic=dynamic), x[index], strict=True)
    with GraphBuilder():
        np.testing.assert_array_equal(constant(x)[index].const, x[index], strict=True)


@pytest.mark.parametrize("step", [2, -2])
def test_a_computed_step_may_go_either_way(step):
    x = np.arange(5)
    np.testing.assert_array_equal(evaluate(lambda t, k: t[::k], x, np.array(step), dynamic=True), x[::step])


def test_a_new_axis_follows_an_index_array():
    x = np.arange(6).reshape(3, 2)
    np.testing.assert_array_equal(evaluate(lambda t: t[[2, 0], None], x, dynamic=True), x[[2, 0], None], strict=True)


@pytest.mark.parametrize(("index", "message"), [(([0, 1], [1, 0]), "one index array"), ([True, False], "no mask")])
def test_indices_that_numpy_reads_otherwise_are_refused(index, message):
    with pytest.raises(gp.InvalidInput, match=message):
        evaluate(lambda t: t[index], np.eye(2), dynamic=False)


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "Equal"])
def test_folding_gives_what_onnxruntime_gives(op_type, rng):
    a, b = rng.integers(-9, 9, (4, 5)), rng.choice([-4, -3, 2, 7], 5)
    with GraphBuilder():
        folded = getattr(op, op_type)(a, b).const
    np.testing.assert_array_equal(folded, evaluate(getattr(op, op_type), a, b, dynamic=True), strict=True)


@pytest.mark.parametrize("seed", range(15))
def test_sum_like_undoes_any_broadcast(seed):
    rng = np.random.default_rng(seed)
    g = rng.normal(size=rng.integers(1, 4, 3))
    like = np.zeros([size if rng.random() < 0.5 else 1 for size in g.shape[rng.integers(4) :]])
    expected = g.sum(tuple(range(g.ndim - like.ndim)))
    expected = expected.sum(tuple(i for i, size in enumerate(like.shape) if size == 1), keepdims=True)
    for dynamic in False, True:
        np.testing.assert_allclose(
            evaluate(lambda a, b: a.sum_like(b), g, like, dynamic=dynamic), expected, strict=True
        )


def test_names_survive_shape_arithmetic():
    with GraphBuilder() as b:
        x = b.input("x", "float32", ["batch", "time", 64])
        sizes = x.dims().astype("int32")
        assert x.reshape(sizes[0], -1, 8, 8).shape == ("batch", "time", 8, 8)
        assert x.reshape(-1, 64).reshape(-1, sizes[1], 64).shape == x.shape
        assert x.reshape(sizes[0] * sizes[1], 64).shape == x.reshape(-1, 64).shape
        assert zeros_like(x).shape == x.shape
        assert arange(sizes[1]).shape == ("time",)


def test_unknown_dimensions_are_never_taken_for_equal():
    with GraphBuilder() as b:
        x, y = b.input("x", "float32", [None, "?"]), b.input("y", "float32", [None, "?"])
        assert len({*x.shape, *y.shape}) == 4
        assert ((x + y) + x).shape == (y + x).shape != x.shape
    assert [port.shape for port in b.build({"z": x + y}).outputs] == [(None, None)]
    assert dims.quotient(["a", 6], ["b"]) is None


def test_weights_are_never_folded():
    with GraphBuilder() as b:
        doubled = b.weight("w", np.ones(3, "f")) * 2
    assert doubled.const is None
    assert list(b.build({"y": doubled}).weights) == ["w"]


def test_a_loop_learns_that_its_state_grows():
    def doubling(x):
        grown, firsts = loop(lambda i, s: (s.dim(0) < 5, [concat([s, s])], [s[0] + i.astype("f")]), [x], trips=10)
        assert isinstance(grown.shape[0], str)
        return concat([grown, firsts])

    got = evaluate(doubling, np.float32([1, 2]), dynamic=False)
    np.testing.assert_array_equal(got, [1, 2] * 8 + [1, 2, 3])


@pytest.mark.parametrize(("x", "expected"), [([1, 2], [[1, 2], [1, 2]]), ([-1, -2], [[-1, -2]])])
def test_branches_may_differ_in_size(x, expected):
    def choose(t):
        return cond(t.sum() > 0, lambda: [stack([t, t])], lambda: [t[None]])[0]

    np.testing.assert_array_equal(evaluate(choose, np.array(x), dynamic=False), expected)


def test_outputs_may_repeat_an_input_a_constant_or_each_other():
    with GraphBuilder() as b:
        x = b.input("x", "int64", [])
        y = x + 1
        graph = b.build({"x": x, "Add": constant(7), "a": y, "b": y})
    assert gp.Session(graph).run({"x": 1}) == {"x": 1, "Add": 7, "a": 2, "b": 2}


def test_a_rewrite_keeps_names_and_reports_every_refusal():
    with GraphBuilder() as b:
        graph = b.build({"y": op.Sin(op.Sin(b.input("x", "float32", [1])))})

    def refuse(node):
        raise gp.Unsupported("no")

    with pytest.raises(gp.Unsupported) as caught:
        rewrite(graph.copy(), refuse)
    assert [problem.node for problem in caught.value.problems] == ["Sin", "Sin_1"]
    rewrite(graph, lambda node: -gp.ir.Tensor(node.inputs[0]))
    assert [(node.op_type, node.name) for node in graph.nodes()] == [("Neg", "Sin"), ("Neg", "Sin_1")]
    assert gp.Session(graph).run({"x": [3]}) == {"y": [3]}


@pytest.mark.parametrize(("saturate", "expected"), [(1, 57344), (0, np.inf)])
def test_a_cast_to_float8_keeps_its_saturation_whether_run_folded_or_merged(saturate, expected):
    def narrowed(x):
        return op.Cast(x.astype(np.float64), to=ml_dtypes.float8_e5m2, saturate=saturate).astype(np.float32)

    large, zero = np.float32([1e6]), np.float32([0])
    assert evaluate(narrowed, large, dynamic=False) == expected
    assert evaluate(lambda x: x + narrowed(constant(large)), zero, dynamic=False) == expected


def test_a_dimension_named_with_digits_is_not_that_size():
    with GraphBuilder() as b:
        size = b.input("x", np.float32, ["2", 3]).size()
    assert gp.Session(b.build({"size": size})).run({"x": np.zeros((5, 3), np.float32)})["size"] == 15
