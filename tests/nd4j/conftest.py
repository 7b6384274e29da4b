import numpy as np
import pytest

import graphport as gp
from tests.nd4j import zips
from tests.nd4j.zips import sequence


@pytest.fixture
def check(tmp_path):
    """Writes a network, and compares what it gives here and as ONNX with what PyTorch gave."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    def compare(network, coefficients, inputs, expected, entries=None, **options):
        if "@class" in network:
            network = sequence(network)
        feeds = inputs if isinstance(inputs, dict) else {"input": inputs}
        feeds = {name: x.numpy() for name, x in feeds.items()}
        model = gp.load(zips.write(tmp_path / "model.zip", network, coefficients, entries=entries), **options)
        gp.save(model, tmp_path / "model.onnx")
        for each in (model, gp.load(tmp_path / "model.onnx")):
            [found] = gp.Session(each).run(feeds).values()
            np.testing.assert_allclose(found, expected.numpy(), rtol=2e-4, atol=2e-5, strict=True)
        return model

    with torch.no_grad():
        yield compare
