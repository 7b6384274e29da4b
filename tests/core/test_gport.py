"""A `.gport` file that a release wrote opens whole in every later one. The fixtures are never written again."""

import numpy as np

import graphport as gp
from tests.paths import FIXTURES


def test_version_1(rng):
    graph = gp.load(FIXTURES / "version1.gport")
    x = rng.random((3, 2, 2, 4), "f")
    w = np.linspace(-1, 1, 4096, dtype="f").reshape(4, 1024)
    assert [str(port) for port in graph.inputs] == ["x: float32[batch, 2, 2, 4]"]
    assert (list(graph.weights), graph.model.metadata_props) == (["w", "k"], {"note": "kept"})
    expected = {
        "product": x @ w,
        "lrn_bp": gp.ops.lrn_bp(x, x, depth=1, alpha=0.1, beta=0.75),
        "conv3dnew_bp": x @ np.full((4, 4), 0.5),
        "squaredsubtract_bp": 2 * (x**3 - x) * x,
        "cubederivative": 3 * x**2,
    }
    results = gp.Session(graph).run({"x": x})
    assert list(results) == list(expected)
    for name, result in results.items():
        np.testing.assert_allclose(result, expected[name], atol=1e-5)
