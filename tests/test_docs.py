import doctest
import importlib
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import compjax
from compjax.cli.main import main
from compjax.presets.defaults import default_fields
from compjax.presets.fields import flatten_fields
from docs import generate_api
from tests.test_public_api import MODULES
from tests.toys import skipping_without_the_hub

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [*MANUAL, *ROOT.glob("docs/api/*.md"), *ROOT.glob("experiments/**/*.md")]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("compjax/**/*.py"))
    if ">>> " in path.read_text()
]

# A first cell, under which a notebook runs all its code and spends little time in training.
SHORTENED = """
import compjax

def shortened(config, *args, run_sweep=compjax.run_sweep, **kwargs):
    config.train.steps = min(config.train.steps, 20)
    return run_sweep(config, *args, **kwargs)

compjax.run_sweep = shortened
"""


def follow(page):
    """Runs a page's examples in order, and returns the names that they define."""
    namespace = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        with skipping_without_the_hub():
            exec(code, namespace)
    return namespace


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.parent != ROOT))
        for page in MANUAL
        if "```python" in page.read_text() and page != TUTORIAL
    ],
)
@pytest.mark.compile_bound
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in (value for value in follow(page).values() if isinstance(value, compjax.Run)):
        assert set(run.results.status) == {"ok"}


@pytest.mark.slow
@pytest.mark.compile_bound
def test_the_tutorial_shows_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = follow(TUTORIAL)
    assert seen["scores"]["train_accuracy"] == 1
    assert seen["scores"]["test_accuracy"] < 0.4
    assert seen["by_gamma"]["train_accuracy"].min() == 1
    assert (seen["by_gamma"]["test_accuracy"] > 0.85).tolist() == [False, False, True, True]
    assert seen["slope"] < 0

    members = seen["run"].results.merge(seen["ranks"][["member", "stable_rank"]])
    by_decay = members[members.gamma == 0.3].groupby("weight_decay").test_accuracy.median()
    assert by_decay[1.0] > by_decay[0.0] + 0.1
    shown = members.groupby(["gamma", "weight_decay"])[["test_accuracy", "stable_rank"]].median()
    assert shown.stable_rank[shown.test_accuracy < 0.5].min() > 4
    assert shown.stable_rank[shown.test_accuracy > 0.9].max() < 3
    assert (tmp_path / "runs/tutorial/analysis.csv").exists()


@pytest.mark.slow
@pytest.mark.compile_bound
@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DebugRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    # With no globals, an example must import what it uses, as its reader will have to.
    for test in doctest.DocTestFinder().find(importlib.import_module(module), globs={}):
        with skipping_without_the_hub():
            try:
                runner.run(test)
            except doctest.UnexpectedException as error:
                raise error.exc_info[1] from None
            except doctest.DocTestFailure as error:
                pytest.fail(f"{test.name}: {error.example.source}gave {error.got}")
    assert runner.tries > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "first_cell",
    [
        pytest.param(SHORTENED, id="shortened", marks=pytest.mark.compile_bound),
        pytest.param("", id="whole", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebooks_run_and_draw(path, first_cell, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(first_cell))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
@pytest.mark.compile_bound
def test_the_example_config_runs_with_an_axis_of_its_own(tmp_path):
    overrides = ["--config.train.steps=3", "--config.grid.axes.model.width=4,6"]
    assert (
        main(["sweep", str(ROOT / "examples/own_model.py"), f"--out={tmp_path}", *overrides]) == 0
    )
    run = compjax.load_run(tmp_path)
    assert run.params(len(run.results) - 1)["Embed_0"]["embedding"].shape == (30, 6)
    assert main(["report", str(tmp_path)]) == 0


def links(page):
    """The `(file, heading)` of each link and picture, outside of code."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, heading in re.findall(r'(?:\]\(|src=")([^)#"\s]*)#?([^)"\s]*)', prose):
        yield page.parent / target if target else page, heading


def test_links_lead_to_files():
    broken = [(p, file) for p in [*PAGES, *NOTEBOOKS] for file, _ in links(p) if not file.exists()]
    assert broken == []


def test_links_lead_to_headings():
    def headings(file):
        titles = re.findall(r"^#+ (.+)", file.read_text().lower(), re.M)
        return [re.sub(r"\]\(.*?\)|[^\w -]", "", title).replace(" ", "-") for title in titles]

    wanted = [(page, *link) for page in [*PAGES, *NOTEBOOKS] for link in links(page) if link[1]]
    assert [(page, name) for page, file, name in wanted if name not in headings(file)] == []


def test_the_api_pages_are_current():
    committed = {path.name: path.read_text() for path in generate_api.FOLDER.glob("*.md")}
    fresh = generate_api.pages()
    stale = [name for name in committed | fresh if committed.get(name) != fresh.get(name)]
    assert stale == [], "run `make docs`"


@pytest.mark.parametrize("module", MODULES)
def test_the_api_pages_have_exactly_the_public_names(module):
    module = importlib.import_module(module)
    text = (generate_api.FOLDER / f"{module.__name__}.md").read_text()
    names = {name for name in module.__all__ if callable(getattr(module, name))}
    assert set(re.findall(r"^## `(\w+)`", text, re.M)) == names


def test_every_config_field_is_documented():
    manual = "".join(page.read_text() for page in MANUAL)
    assert [path for path in flatten_fields(default_fields()) if f"`{path}`" not in manual] == []
