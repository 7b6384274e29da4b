"""The manual is true: its examples run, what it points to exists, and what it says of the code is current."""

import inspect
import re

import pytest

import graphport as gp
from graphport.cli import cli
from graphport.formats import FORMATS
from tests.manual.pages import MANUAL, blocks, examples, run_examples
from tests.paths import ROOT
from tests.test_architecture import LAYERS
from tools.make_docs import PAGES

TEXTS = {page: page.read_text("utf-8") for page in MANUAL}
WITH_EXAMPLES = [page for page in MANUAL if examples(TEXTS[page])]


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@for_each(WITH_EXAMPLES)
def test_the_examples_run(page, run):
    run_examples(TEXTS[page], run)


@for_each(MANUAL)
def test_no_example_passes_for_plain_text(page):
    for block in blocks(TEXTS[page]):
        assert block.language in ("sh", "python", "text")
        if block.language == "text":
            assert not re.search(r"^(graphport|python|pip|import|def) ", block.code, re.MULTILINE)


@for_each(MANUAL)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", TEXTS[page]):
        target, _, anchor = link.partition("#")
        path = page.parent / target if target else page
        assert path.exists(), link
        assert not anchor or anchor in anchors(path), link


@for_each(MANUAL)
def test_the_files_that_are_named_exist(page):
    for path in re.findall(r"(?<![\w/])(?:benchmarks|graphport|tests|tools)/[\w/]+(?:\.\w+)?", TEXTS[page]):
        assert (ROOT / path).exists(), path


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", TEXTS[ROOT / "README.md"]))
    assert linked == {page.name for page in (ROOT / "docs").iterdir()}


def test_the_table_of_formats_is_whole():
    rows = re.findall(r"^\| `(\w+)` \|.*\| (.*) \| (yes|no) \|$", TEXTS[ROOT / "README.md"], re.MULTILINE)
    assert {name for name, _, _ in rows} == set(FORMATS)
    for name, files, written in rows:
        assert all(suffix in files for suffix in FORMATS[name].suffixes)
        assert (written == "yes") == (FORMATS[name].writer is not None)


def test_the_library_page_has_every_name_with_its_true_parameters():
    page = TEXTS[ROOT / "docs" / "library.md"]
    errors = TEXTS[ROOT / "docs" / "diagnosing.md"]
    for name in gp.__all__:
        assert re.search(rf"`(gp\.)?{name}\b", page + errors), name
    for name, listed in re.findall(r"^\| `(\w+)\(([^)]*)\)", page, re.MULTILINE):
        documented = re.findall(r"\w+", listed)
        actual = inspect.signature(getattr(gp, name)).parameters
        assert documented == [parameter for parameter in actual if parameter in documented], name


def test_the_options_that_are_named_exist():
    options = set()
    for command in cli.commands.values():
        for parameter in command.params:
            options.update(parameter.opts, parameter.secondary_opts)
    for page in set(MANUAL) - {ROOT / "docs" / "performance.md"}:
        text = TEXTS[page].partition("## Moving from tf2onnx")[0]
        assert set(re.findall(r"`(--[\w-]+)", text)) <= options, page.name


def test_the_architecture_page_has_the_layers_that_are_enforced():
    table = TEXTS[ROOT / "docs" / "architecture.md"].partition("| In `graphport/` |")[2].partition("\n\n")[0]
    first_cells = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)
    documented = [set(re.findall(r"`(\w+)/?`", cell)) for cell in first_cells]
    assert documented == [layer for layer in LAYERS if layer not in ({""}, {"__main__"})]


@pytest.mark.parametrize("name", PAGES)
def test_the_generated_pages_are_current(name):
    assert TEXTS[ROOT / "docs" / name] == PAGES[name](), "run tools/make_docs.py"
