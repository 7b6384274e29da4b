import json
import shutil
from pathlib import Path

import pytest

from tests.models import perceptron, saved
from tests.paths import DIGITS

HOSTILE = '</script><img src=x onerror="document.title=1">'


def test_onnx(run):
    found = json.loads(run("inspect", saved(perceptron(10, 2), "m.onnx"), "--json").stdout)
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 10]}]
    assert (found["ops"], found["parameters"]) == ({"MatMul": 2, "Add": 2, "Tanh": 2}, 220)
    assert found["file_bytes"] == Path("m.onnx").stat().st_size


def test_a_saved_model_in_its_own_terms(run):
    printed = run("inspect", DIGITS).stdout
    assert all(text in printed for text in ("Signature serving_default", "image: float32[?, 8, 8, 1]", "Conv2D"))


def test_the_page_in_a_browser(run):
    playwright, chromium = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not installed")
    proto = perceptron(4, 400)
    proto.graph.node[0].name = proto.producer_name = HOSTILE
    run("inspect", saved(proto, "m.onnx"), "--html", "m.html")
    with playwright.sync_playwright() as driver:
        page, requests, errors = driver.chromium.launch(executable_path=chromium).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(Path("m.html").absolute().as_uri())

        page.locator("svg g", has_text="MatMul").first.click()
        assert HOSTILE in page.inner_text("#details")
        assert "tanh350" not in page.text_content("svg")

        page.fill("input", "TANH35")
        page.press("input", "Enter")
        assert page.inner_text("#count") == "2 of 11"
        playwright.expect(page.locator("g.selected")).to_be_in_viewport()
        assert "tanh350" in page.text_content("g.selected")
        page.click("#details button >> text=dense351")
        assert "dense351" in page.text_content("g.selected")
        assert (page.title(), errors, len(requests)) == ("m.onnx", [], 1)
