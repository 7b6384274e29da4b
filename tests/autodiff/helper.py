"""Checks a gradient graph against central differences of its own forward pass."""

from dataclasses import dataclass, field

import numpy as np
import onnx

import graphport as gp
from graphport.autodiff import differentiable_copy, parameters
from graphport.ir import op, values
from tests.models import stock


@dataclass
class Row:
    """An op on inputs that are differentiated (a tuple for a random array of that shape, or `Varied`) or constant."""

    op_type: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    function: object = None
    dtype: type = np.float64


@dataclass
class Varied:
    array: np.ndarray


@dataclass
class Fed:
    """An input that has no gradient, and that the rule cannot see."""

    array: object


def row(op_type, *inputs, dtype=np.float64, **attributes):
    return Row(op_type, inputs, attributes, dtype=dtype)


def program(op_type, function, *inputs, dtype=np.float64):
    return Row(op_type, inputs, function=function, dtype=dtype)


def between(low, high, *shape):
    return Varied(np.random.default_rng(len(shape)).uniform(low, high, shape))


def exactly(numbers):
    return Varied(np.array(numbers, np.float64))


def of_vector(function, size="n", dtype="float32"):
    with gp.GraphBuilder() as builder:
        return builder.build({"y": function(builder.input("x", dtype, [size]))})


def build(case, rng, dynamic):
    """The graph, with all float results flattened into the output "y"; its feeds; and the names that vary."""
    feeds, varied, arguments = {}, [], []
    with gp.GraphBuilder() as builder:
        for index, given in enumerate(case.inputs):
            name = f"x{index}"
            if isinstance(given, tuple | Varied):
                feeds[name] = np.asarray(
                    rng.normal(size=given) if isinstance(given, tuple) else given.array, case.dtype
                )
                varied.append(name)
            elif isinstance(given, Fed):
                feeds[name] = np.asarray(given.array)
            else:
                arguments.append(given)
                continue
            hidden = dynamic and name in varied
            shape = [None if hidden else size for size in feeds[name].shape]
            arguments.append(builder.input(name, feeds[name].dtype, shape))
        results = (case.function or getattr(op, case.op_type))(*arguments, **case.attributes)
        results = [y for y in (results if isinstance(results, tuple | list) else [results]) if values.is_float(y.dtype)]
        flat = [op.Reshape(y, [-1]).astype(case.dtype) for y in results]
        return builder.build({"y": op.Concat(*flat, axis=0)}), feeds, varied


def with_weights_as_inputs(graph):
    """A copy in which the parameters can be moved, and their values."""
    copy = differentiable_copy(graph)
    main, weights = copy.model.graph, {name: copy.weights[name] for name in parameters(copy)}
    for name in weights:
        main.inputs.append(main.initializers.pop(name))
        main.inputs[-1].const_value = None
    return copy, weights


def check_differences(graph, feeds, wrt, rng, of="y", step=1e-6, tolerance=1e-5):
    """Compare each gradient with the change of `y · seed` along a random direction."""
    session = gp.Session(gp.grad(graph, of=of, wrt=wrt, seed=True), threads=1)
    forward = gp.Session(graph, threads=1)

    def copies(changes):  # onnxruntime updates the statistics of a batch normalization in place
        return {name: array.copy() for name, array in (feeds | changes).items()}

    results = forward.run(copies({}))
    seed = rng.normal(size=results[of].shape).astype(results[of].dtype)
    found = session.run(copies({f"{of}_grad": seed}))
    np.testing.assert_allclose(next(iter(found.values())), next(iter(results.values())), rtol=1e-5, atol=1e-5)
    for name in wrt:
        x, gradient = feeds[name], found[f"{name}_grad"]
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        direction = rng.normal(size=x.shape)
        moved = [np.asarray(x + sign * step * direction, x.dtype) for sign in (1, -1)]
        above, below = (forward.run(copies({name: each}))[of].astype(np.float64) for each in moved)
        expected, terms = np.sum((above - below) * seed) / (2 * step), gradient * direction
        assert abs(terms.sum() - expected) <= tolerance * (np.linalg.norm(terms) + 1e-2), (name, terms.sum(), expected)


def check_gradients(graph, of, feeds, seed, expected, folder):
    """Compare with a framework's gradients, natively and lowered on stock onnxruntime."""
    backward, path = gp.grad(graph, of=of, wrt=list(expected), seed=True), folder / "lowered.onnx"
    feeds = feeds | {f"{of}_grad": seed}
    gp.save(backward, path, lower=True)
    onnx.checker.check_model(path, full_check=True)
    # Some gradients are zero but for rounding, such as that of a bias ahead of a normalization.
    noise = 1e-6 * max(np.abs(gradient).max() for gradient in expected.values())
    for found in (gp.Session(backward, threads=1).run(feeds), stock(path, feeds)):
        for name, gradient in expected.items():
            atol = 2e-5 * np.abs(gradient).max() + noise
            np.testing.assert_allclose(found[f"{name}_grad"], gradient, 1e-3, atol, strict=True, err_msg=name)
