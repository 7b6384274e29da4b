"""What 0.1.0 documented still works.

Its files are tested with their readers: `.gport` in core/test_gport.py, and checkpoints in training/test_fit.py.
"""

import inspect
from pathlib import Path

import numpy as np
import pytest

import graphport as gp
from graphport.cli import cli
from tests.manual.pages import run_examples
from tests.models import stock
from tests.paths import FIXTURES

_, *SECTIONS = (FIXTURES / "programs-0.1.0.md").read_text("utf-8").split("\n## ")
PROGRAMS = dict(section.split("\n", 1) for section in SECTIONS)

SELECTION = "--inputs --outputs --shape --signature --tag --from"
TARGET = "--to --lower --opset"
OPTIONS = {
    "convert": f"{SELECTION} {TARGET} --inputs-as-nchw --outputs-as-nchw --rename-inputs --rename-outputs --float32",
    "execute": f"{SELECTION} -i --input -o --output --random --seed --batch-size --threads --provider --profile",
    "validate": f"{SELECTION} {TARGET} --json",
    "inspect": f"{SELECTION} --json --html",
    "compare": f"{SELECTION} -i --input --seed --rtol --atol --reference --json",
    "grad": f"{SELECTION} {TARGET} --of --wrt --seed",
    "train": f"{SELECTION} --data --target --loss --of --class-axis --optimizer --lr --momentum --weight-decay "
    "--epochs --batch-size --trainable --validation --validation-split --checkpoint --export-step --seed --threads "
    "--to",
    "ops": "--json",
}
POSITIONAL_PARAMETERS = {
    "load": "path inputs outputs signature",
    "save": "graph path format lower opset",
    "Session": "graph threads provider",
    "validate": "path_or_graph to",
    "compare": "model other feeds",
    "grad": "graph of wrt seed",
    "Trainer": "graph loss optimizer lr threads",
    "fit": "trainer data target",
}


@pytest.mark.parametrize("page", sorted(set(PROGRAMS) - {"README"}))
def test_its_programs_run(page, run):
    run_examples(PROGRAMS[page], run)


def test_its_readme_gives_the_results_that_it_promised(run):
    names = run_examples(PROGRAMS["README"], run)
    feeds = {"image": names["image"]}
    assert names["scores"].argmax() == 7
    np.testing.assert_allclose(stock("digits.onnx", feeds)["output_0"], names["scores"], atol=1e-6)
    assert names["loss"] == pytest.approx(-np.log(names["scores"][0, 7]), abs=1e-5)
    assert stock("tuned.onnx", feeds)["output_0"][0, 7] > names["scores"][0, 7]
    assert Path("back", "saved_model.pb").exists()


@pytest.mark.parametrize("command", OPTIONS)
def test_its_options_remain(command):
    present = {option for parameter in cli.commands[command].params for option in parameter.opts}
    assert set(OPTIONS[command].split()) <= present


@pytest.mark.parametrize("function", POSITIONAL_PARAMETERS)
def test_its_parameters_keep_their_names_and_places(function):
    expected = POSITIONAL_PARAMETERS[function].split()
    parameters = inspect.signature(getattr(gp, function)).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional[: len(expected)] == expected
