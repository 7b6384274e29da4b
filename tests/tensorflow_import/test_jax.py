"""Functions and Flax models that JAX exports to TensorFlow, against JAX itself."""

import importlib.util

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import assert_close, load, load_graph_def, run, tf
from tests.tensorflow_import.sweep import Dice

jax = pytest.importorskip("jax")
nn = pytest.importorskip("flax.linen")
jax2tf = pytest.importorskip("jax.experimental.jax2tf")
xla = pytest.importorskip("tensorflow.compiler.tf2xla.python.xla")
xla_data = pytest.importorskip("tensorflow.compiler.xla.xla_data_pb2")
jnp = jax.numpy
lax = jax.lax

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 6)).astype(np.float32)
IMAGES = RNG.standard_normal((2, 8, 9, 4)).astype(np.float32)
KERNEL = RNG.standard_normal((3, 2, 4, 4)).astype(np.float32)
TOKENS = RNG.integers(0, 11, (3, 5)).astype(np.int32)
HOSTILE = np.array([[np.nan, 1, -np.inf, np.inf], [0, -0.0, 3e9, -3e9], [2, np.inf, np.nan, 2]], np.float32)
INTEGERS = np.array([[-(2**31), -7, 0, 7], [2**31 - 1, -1, 33, 1], [5, 0, -1, 2]], np.int32)
NHWC = ("NHWC", "HWIO", "NHWC")


def imported(function, *arrays, shapes=None, **options):
    """`shapes` are JAX's polymorphic ones, such as "b, _"."""
    converted = jax2tf.convert(function, polymorphic_shapes=shapes, with_gradient=False, **options)
    specs = [x.shape for x in arrays]
    if shapes:
        specs = [
            [n if word == "_" else None for n, word in zip(x.shape, s.split(", "))] for x, s in zip(arrays, shapes)
        ]
    return load(converted, *arrays, shapes=specs)


def agrees(function, *arrays, tol=None, **options):
    graph = imported(function, *arrays, **options)
    expected = [np.asarray(y) for y in jax.tree.leaves(jax.jit(function)(*arrays))]
    for results in run(graph, {port.name: x for port, x in zip(graph.inputs, arrays)}):
        assert_close(results, expected, tol)
    return graph


def batched(x):
    return ["b" + ", _" * (x.ndim - 1)]


def conv(x, w=KERNEL, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=NHWC, **options)


def pool(x, init, combine, padding="SAME", **options):
    return lax.reduce_window(x, init, combine, (1, 3, 2, 1), (1, 2, 2, 1), padding, **options)


def linear_algebra(x):
    a = x[:, :4, :4, 0]
    definite = a @ a.mT + jnp.eye(4)
    u, s, vt = jnp.linalg.svd(x[..., 0], full_matrices=False)
    values, vectors = jnp.linalg.eigh(definite)
    return [
        jnp.linalg.solve(a, x[:, :4, 5]),
        jnp.linalg.inv(definite),
        *jnp.linalg.slogdet(a),
        jnp.linalg.cholesky(definite),
        jnp.linalg.cholesky(-definite),
        jnp.linalg.svdvals(x[..., 1]),
        u * s[:, None] ** 2 @ vt,
        vectors / values[:, None] @ vectors.mT,
    ]


ROWS = np.array([2, -1, 0, 9, 2], np.int32)
FUNCTIONS = {
    "elementary": (
        lambda x: [f(x) for f in (jnp.tan, jnp.arcsinh, jnp.expm1, jnp.cbrt, jnp.round, jax.nn.gelu, jax.nn.softplus)],
        X,
    ),
    "special": (lambda x: [f(abs(x) / 5) for f in (lax.erf, lax.erfc, lax.erf_inv, lax.lgamma, lax.digamma)], X),
    "hostile": (
        lambda x: [x.astype(int), x.astype(jnp.uint8), jnp.argmax(x, 1), jnp.argmin(x, 0), x.max(1), jnp.argsort(x)],
        HOSTILE,
    ),
    "integers": (
        lambda x: [lax.div(x[:1], x), lax.rem(x[:1], x), x // 3, x << x, x >> x, lax.shift_right_logical(x, x)],
        INTEGERS,
    ),
    "bits": (lambda x: [lax.clz(x), lax.population_count(x), ~x ^ 5, x**3, x.sum(0), (x > 0).any(1)], INTEGERS),
    "slices": (
        lambda x: [x[1:, ::-2], x[:, None, 2], jnp.roll(x, 2, 1), lax.pad(x, 7.0, [(1, -1, 2), (-2, 3, 0)])],
        X,
    ),
    "moving slices": (
        lambda x: [
            lax.dynamic_slice(x, (x.argmax(), 1), (1, 3)),
            lax.dynamic_update_slice(x, x[:1, :2], (x.argmin() % 3, 9)),
        ],
        X,
    ),
    "gathers": (
        lambda x: [
            x[ROWS],
            x[:, ROWS],
            x[ROWS, ROWS],
            jnp.take(x, ROWS, 0),
            jnp.take_along_axis(x, x.argsort(1), 1),
            jax.vmap(lambda row: lax.dynamic_slice(row, (row.argmax(),), (3,)))(x),
        ],
        X,
    ),
    "scatters": (
        lambda x: [
            x.at[ROWS].add(x[0]),
            x.at[:, ROWS[1:]].set(x[:, :4]),
            x.at[ROWS, ROWS].max(0.3),
            x.at[1, 1:4].multiply(2),
            jax.vmap(lambda row: row.at[row.argmax()].min(-1))(x),
        ],
        X,
    ),
    "products": (
        lambda x: [
            jnp.einsum("bhwc,bhvc->bvhw", x, x),
            jnp.einsum("bhwc,wc->hb", x, x[0, 0]),
            jnp.einsum("bhwc,bhwc->b", x, x),
            jnp.vdot(x, x),
            lax.dot_general(x[0, 0], x[0, 1, 0], (((), ()), ((), ()))),
        ],
        IMAGES,
    ),
    "convolutions": (
        lambda x: [
            conv(x, strides=(2, 1), rhs_dilation=(1, 2)),
            conv(x, KERNEL[:, :, :2], feature_group_count=2),
            conv(x, padding=[(2, 3), (0, 1)], lhs_dilation=(2, 3)),
            conv(x, strides=(2, 2), padding=[(-1, 4), (3, 0)], lhs_dilation=(2, 1)),
            jax.grad(lambda w: (conv(x, w, feature_group_count=4) ** 2).mean())(KERNEL[:, :, :1]),
        ],
        IMAGES,
    ),
    "windows": (
        lambda x: [
            pool(x, -np.inf, lax.max),
            pool(x, np.inf, lax.min, "VALID", window_dilation=(1, 2, 1, 1)),
            pool(x, 0.0, lax.add),
            pool(x, 1.0, lambda a, b: a * b * 1, "VALID"),
            jax.grad(lambda x: (pool(x, -np.inf, lax.max) ** 2).sum())(x),
        ],
        IMAGES,
    ),
    "running totals": (lambda x: [x.cumsum(0), lax.cumsum(x, 1, reverse=True), lax.cummax(x, 0), x.cumprod(1)], X),
    "any reduction": (
        lambda x: [lax.reduce(x, 0, lax.bitwise_xor, (0,)), lax.reduce(x, 0, lax.bitwise_or, (0, 1))],
        INTEGERS,
    ),
    "sorting": (lambda x: [jnp.sort(x, 0), *lax.top_k(x, 2), jnp.lexsort((x[0], jnp.round(x[1])))], X),
    "control flow": (
        lambda x: [
            *lax.scan(lambda total, row: (jnp.tanh(total + row), total), x[0], x),
            lax.while_loop(lambda y: abs(y).sum() < 99, lambda y: y * 2, x),
            lax.switch(x.argmax() % 3, [jnp.sin, jnp.cos, jnp.negative], x),
        ],
        X,
    ),
    "spectra": (lambda x: [abs(jnp.fft.rfft(x)), jnp.fft.irfft(jnp.fft.rfft(x) * (1 + 2j)), jnp.fft.fft(x).imag], X),
    "linear algebra": (linear_algebra, IMAGES),
    "random numbers": (lambda x: x + jax.random.normal(jax.random.key(1), x.shape), X),
    "half precision": (lambda x: (x.astype(jnp.bfloat16) * jnp.arange(6, dtype=jnp.bfloat16)).astype(jnp.float32), X),
    "resize": (lambda x: jax.image.resize(x, (x.shape[0], 5, 12, 4), "bilinear"), IMAGES),
}
QUICK = ("gathers", "convolutions")


@pytest.mark.parametrize("is_polymorphic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in FUNCTIONS])
def test_functions(name, is_polymorphic):
    function, x = FUNCTIONS[name]
    options = {"shapes": batched(x), "polymorphic_constraints": ["b >= 2"]} if is_polymorphic else {}
    agrees(function, x, tol=1e-2 if name == "half precision" else None, **options)


def some(dice, items, count=None):
    """A sorted sample."""
    items = list(items)
    count = dice.int(0, len(items)) if count is None else count
    return tuple(sorted(dice.rng.permutation(items)[:count].astype(int).tolist()))


def any_gather_and_scatter(dice):
    x = dice.normal(*dice.ints(2, 4, dice.int(1, 4)))
    collapsed = some(dice, range(x.ndim))
    sizes = [1 if axis in collapsed else dice.pick(size, dice.int(1, size)) for axis, size in enumerate(x.shape)]
    index_map = tuple(dice.rng.permutation(x.ndim)[: dice.int(1, x.ndim)].tolist())
    indices = dice.rng.integers(-1, 4, (*dice.ints(1, 3, dice.int(0, 2)), len(index_map)), np.int32)
    spanned = x.ndim - len(collapsed)
    numbers = some(dice, range(indices.ndim - 1 + spanned), spanned), collapsed, index_map

    def function(x, indices):
        slices = lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), sizes, mode="promise_in_bounds")
        return slices, lax.scatter_add(x, indices, slices, lax.ScatterDimensionNumbers(*numbers), mode="drop")

    return function, x, indices


def any_dot(dice):
    batch, shared, rows, columns = ("".join(letters[: dice.int(0, 2)]) for letters in ("ab", "cd", "ef", "gh"))
    terms = ["".join(dice.rng.permutation(list(batch + shared + free))) for free in (rows, columns)]
    size = dict(zip("abcdefgh", dice.ints(1, 3, 8)))
    numbers = [[[term.index(letter) for letter in group] for term in terms] for group in (shared, batch)]
    return lambda a, b: lax.dot_general(a, b, numbers), *(dice.normal(*map(size.get, term)) for term in terms)


def any_convolution(dice):
    rank = dice.int(1, 3)
    groups = dice.int(1, 2)
    pads = [dice.ints(-1, 3, 2) for _ in range(rank)]
    steps = [dice.pick([1] * rank, dice.ints(1, 3, rank)) for _ in range(2)]
    dilations = dice.ints(1, 2, rank)

    def function(x, w):
        return lax.conv_general_dilated(x, w, steps[0], pads, steps[1], dilations, feature_group_count=groups)

    return (
        function,
        dice.normal(2, 2 * groups, *dice.ints(7, 8, rank)),
        dice.normal(3 * groups, 2, *dice.ints(1, 3, rank)),
    )


def any_window(dice):
    x = dice.normal(*dice.ints(5, 6, dice.int(1, 4)), dtype=dice.pick("float32", "float32", "int32"))
    lowest = np.iinfo(np.int32).min if x.dtype == np.int32 else -np.inf
    init, combine = dice.pick((0, lax.add), (lowest, lax.max))
    kernel, strides, base, dilations = ([dice.pick(1, 1, most) for _ in x.shape] for most in (3, 2, 2, 2))
    pads = [dice.pick((0, 0), tuple(dice.ints(0, 3, 2))) for _ in x.shape]

    def function(x):
        features = x @ np.eye(x.shape[-1], dtype=x.dtype)
        return [
            lax.reduce_window(y, x.dtype.type(init), combine, kernel, strides, pads, base, dilations)
            for y in (x, features)
        ]

    return function, x


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("draw", [any_gather_and_scatter, any_dot, any_convolution, any_window])
def test_any_dimension_numbers(draw, seed):
    """Four cases share a module, since reading one takes longer than running it."""
    cases = [draw(Dice(4 * seed + k)) for k in range(4)]
    ends = np.cumsum([len(case) - 1 for case in cases])

    def together(*arrays):
        return [function(*arrays[end - len(own) : end]) for (function, *own), end in zip(cases, ends)]

    agrees(together, *(x for _, *arrays in cases for x in arrays))


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(6, (3, 3))(x)))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = x + nn.Conv(6, (3, 3), feature_group_count=6)(x)
        x = nn.avg_pool(x, (2, 2), (2, 2), "SAME")
        return nn.log_softmax(nn.Dense(3)(x.reshape(x.shape[0], -1)))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 8)(tokens) + nn.Embed(16, 8)(jnp.arange(tokens.shape[1]))
        mask = nn.combine_masks(nn.make_causal_mask(tokens), nn.make_attention_mask(tokens >= 0, tokens >= 0))
        for _ in range(2):
            x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
            x = x + nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.RMSNorm()(x))))
        logits = nn.Dense(11)(x)
        return logits, logits[:, -1].argmax(-1)


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skip = nn.silu(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x[:, :, :8])))
        x = nn.ConvTranspose(4, (3, 3), (2, 2))(nn.Conv(8, (3, 3), 2)(skip))
        return nn.sigmoid(nn.Conv(1, (1, 1))(jnp.concatenate([x, skip], -1)))


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 4)(tokens)
        lengths = (tokens > 1).sum(1)
        return nn.Bidirectional(nn.RNN(nn.LSTMCell(3)), nn.RNN(nn.GRUCell(3)))(x, seq_lengths=lengths)


class Experts(nn.Module):
    @nn.compact
    def __call__(self, x):
        gates, chosen = lax.top_k(nn.softmax(nn.Dense(4)(x)), 2)
        experts = self.param("experts", nn.initializers.normal(1), (4, 6, 5))
        return jnp.einsum("bk,bd,bkdf->bf", gates, x, experts[chosen])


MODELS = {
    "cnn": (CNN, IMAGES, "b, _, _, _"),
    "transformer": (Transformer, TOKENS, "b, n"),
    "unet": (UNet, IMAGES, "b, _, _, _"),
    "tagger": (Tagger, TOKENS, "b, _"),
    "experts": (Experts, X, "b, _"),
}


def trained(name):
    """A model as a function. Its fresh zeros and ones are disturbed, so that no layer is an identity."""
    model, x, _ = MODELS[name]
    shapes = jax.eval_shape(model().init, jax.random.key(0), x)
    parameters = jax.tree.map(lambda p: RNG.uniform(0.1, 0.5, p.shape).astype(np.float32), shapes)
    parameters["params"] = jax.tree.map(lambda p: p * RNG.choice(np.float32([-1, 1]), p.shape), parameters["params"])
    return model().apply, parameters


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n == "cnn" else pytest.mark.slow) for n in MODELS])
def test_saved_flax_models(name, tmp_path):
    _, x, shape = MODELS[name]
    apply, parameters = trained(name)
    module = tf.Module()
    variables = tf.nest.map_structure(tf.Variable, parameters)
    module.weights = tf.nest.flatten(variables)
    converted = jax2tf.convert(apply, polymorphic_shapes=[None, shape], with_gradient=False)
    spec = tf.TensorSpec([n if word == "_" else None for n, word in zip(x.shape, shape.split(", "))], x.dtype, "x")
    module.serve = tf.function(lambda x: converted(variables, x), input_signature=[spec], autograph=False)
    tf.saved_model.save(module, tmp_path / "jax", signatures=module.serve)

    graph = gp.load(tmp_path / "jax")
    expected = [np.asarray(y) for y in jax.tree.leaves(jax.jit(apply)(parameters, x))]
    for results in run(graph, {"x": x}):
        assert_close(results, expected)
    gp.save(graph, tmp_path / "plain", "savedmodel")
    served = tf.saved_model.load(tmp_path / "plain").signatures["serving_default"](x=x)
    assert_close([served[port.name].numpy() for port in graph.outputs], expected)


def test_broadcasts_are_not_carried_out():
    graph = agrees(lambda x: jax.nn.softmax(x * X[0] + 1), X, shapes=batched(X))
    assert "Expand" not in {node.op_type for node in graph.nodes()}


@pytest.mark.slow
@pytest.mark.parametrize(("function", "op_type"), [(jax.nn.softmax, "Softmax"), (jax.nn.log_softmax, "LogSoftmax")])
def test_softmax_is_one_op(function, op_type, tmp_path):
    logits = np.concatenate(
        [X[:, :4], HOSTILE, [[np.nan, 1, 2, 3], [-np.inf] * 4, [-np.inf, 0, 1, 2]]], dtype=np.float32
    )
    gp.save(agrees(function, logits), tmp_path / "model.onnx")
    assert {node.op_type for node in gp.load(tmp_path / "model.onnx").nodes()} - {"Identity"} == {op_type}


@pytest.mark.slow
def test_gradients_follow_the_saved_backward_function(tmp_path):
    apply, parameters = trained("cnn")
    module = tf.Module()
    converted = jax2tf.convert(lambda x: apply(parameters, x))
    module.serve = tf.function(converted, input_signature=[tf.TensorSpec(IMAGES.shape, name="x")], autograph=False)
    tf.saved_model.save(module, tmp_path / "jax", signatures=module.serve)
    backward = gp.grad(gp.load(tmp_path / "jax"), of="output_0", wrt=["x"])
    found = gp.Session(backward).run({"x": IMAGES})["x_grad"]
    expected = jax.grad(lambda x: apply(parameters, x).sum())(IMAGES)
    assert_close([found], [np.asarray(expected)])


@pytest.mark.slow
def test_a_module_for_several_platforms():
    def function(x):
        return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)

    agrees(function, X, native_serialization_platforms=["cuda", "cpu"])


@pytest.mark.slow
def test_shapes_that_it_was_not_exported_for_fail():
    graph = imported(lambda x: x.reshape(-1, 12), X, shapes=["2*b, _"])
    with pytest.raises(gp.GraphportError):
        run(graph, {graph.inputs[0].name: X[:3]}, export=False)
    graph = imported(lambda x, y: x + y, X, X, shapes=["b, _", "b, _"])
    with pytest.raises(gp.GraphportError, match="exported for"):
        run(graph, {graph.inputs[0].name: X, graph.inputs[1].name: X[:1]}, export=False)


@pytest.mark.slow
def test_every_unknown_operation_is_named():
    with pytest.raises(gp.Unsupported, match=r"lapack_sgeev.*lapack_sgeqrf"):
        imported(lambda x: [jnp.linalg.qr(x)[1], abs(jnp.linalg.eigvals(x[:, :4]))], X)


def test_without_jax_the_error_says_how_to_get_it(monkeypatch):
    converted = tf.function(jax2tf.convert(jnp.sin), autograph=False).get_concrete_function(tf.TensorSpec([2]))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(gp.GraphportError, match=r"graphport\[jax\]"):
        load_graph_def(converted.graph.as_graph_def())


def test_a_damaged_module_is_refused():
    converted = tf.function(jax2tf.convert(jnp.sin), autograph=False).get_concrete_function(tf.TensorSpec([2]))
    graph_def = converted.graph.as_graph_def()
    [module] = [node.attr["module"] for node in graph_def.node if node.op == "XlaCallModule"]
    module.s = module.s[:-40]
    with pytest.raises(gp.InvalidModel, match="damaged"):
        load_graph_def(graph_def)


# The single instructions of JAX's earlier converter, against TensorFlow's own compiler.


def scalars(function, *dtypes):
    return tf.function(function, autograph=False).get_concrete_function(*(tf.TensorSpec([], t) for t in dtypes))


def xla_conv(x):
    numbers = xla_data.ConvolutionDimensionNumbers(
        input_feature_dimension=3,
        output_feature_dimension=1,
        kernel_input_feature_dimension=2,
        kernel_output_feature_dimension=3,
        input_spatial_dimensions=[1, 2],
        kernel_spatial_dimensions=[0, 1],
        output_spatial_dimensions=[3, 2],
    )
    return xla.conv(x, KERNEL, [1, 1], [[1, 2], [0, 1]], [2, 1], [1, 2], numbers, use_v2=True)


def xla_dot(x):
    numbers = xla_data.DotDimensionNumbers(
        lhs_contracting_dimensions=[3],
        rhs_contracting_dimensions=[3],
        lhs_batch_dimensions=[1],
        rhs_batch_dimensions=[1],
    )
    small = tf.cast(x * 20, tf.int8)
    return xla.dot_general(small, small, numbers, preferred_element_type=tf.int32)


def xla_gather_and_scatter(x):
    gather = xla_data.GatherDimensionNumbers(
        offset_dims=[0, 2, 3], collapsed_slice_dims=[1], start_index_map=[1], index_vector_dim=1
    )
    scatter = xla_data.ScatterDimensionNumbers(
        update_window_dims=[0, 2, 3], inserted_window_dims=[1], scatter_dims_to_operand_dims=[1], index_vector_dim=1
    )
    slices = xla.gather(x, ROWS[:, None], gather, [2, 1, 5, 4])
    return xla.scatter(x, ROWS[:, None], slices, scalars(tf.add, tf.float32, tf.float32), scatter)


def xla_pools(x):
    f32 = tf.float32
    window = [1, 2, 3, 1], [1, 2, 2, 1]
    pads = [[0, 0], [0, 1], [1, 1], [0, 0]]
    y = xla.reduce_window(x, -np.inf, scalars(tf.maximum, f32, f32), *window, padding=pads)
    routed = xla.select_and_scatter(
        x, *window, pads, y, 0.0, scalars(tf.greater_equal, f32, f32), scalars(tf.add, f32, f32)
    )
    return y, routed


def xla_argmax_and_sort(x):
    def larger(a, i, b, j):
        return tf.where(a > b, a, b), tf.where(a > b, i, j)

    f32 = tf.float32
    places = tf.broadcast_to(tf.range(4), IMAGES.shape)
    best = xla.variadic_reduce([x, places], [-np.inf, 0], [3], scalars(larger, f32, tf.int32, f32, tf.int32))
    by_size = scalars(lambda a, b: abs(a) < abs(b), f32, f32)
    return best, xla.variadic_sort([x], dimension=2, comparator=by_size, is_stable=True)


def xla_slices(x):
    padded = xla.pad(x, 1.0, [0, 1, -1, 0], [0, 2, 0, 1], [0, 0, 1, 0])
    return xla.dynamic_update_slice(padded, xla.dynamic_slice(x, [1, 7, 2, 0], [1, 3, 3, 4]), [0, 1, 30, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [xla_conv, xla_dot, xla_gather_and_scatter, xla_pools, xla_argmax_and_sort, xla_slices]
)
def test_single_instructions(function):
    expected = tf.function(function, jit_compile=True, autograph=False)(IMAGES)
    for shapes in ("static", "dynamic"):
        graph = load(function, IMAGES, shapes=shapes)
        for results in run(graph, {graph.inputs[0].name: IMAGES}):
            assert_close(results, [y.numpy() for y in tf.nest.flatten(expected)])
