import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from tests.paths import ROOT

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def shared():
    """The folder of conformance cases that may lie beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "cases").is_dir():
        pytest.skip("the conformance cases are not beside this checkout (../shared)")
    return folder


@pytest.fixture(scope="session")
def hub():
    """Fetches a file of a public model, or skips the test."""
    client = pytest.importorskip("huggingface_hub")

    def fetch(repository, name):
        try:
            return Path(client.hf_hub_download(repository, name))
        except (OSError, client.errors.HfHubHTTPError) as error:
            pytest.skip(f"{repository} cannot be downloaded: {error}")

    return fetch


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command line in an empty folder, and checks its exit status."""
    from graphport.cli import cli

    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


def pytest_make_parametrize_id(val, argname):
    """Serialized messages differ from one process to the next, and every worker must collect the same names."""
    return argname if isinstance(val, bytes) else None
