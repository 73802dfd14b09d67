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
from tests.toys import skipping_without_the_hub

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.parent != ROOT))
        for page in PAGES
        if "```python" in page.read_text()
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        with skipping_without_the_hub():
            exec(code, namespace)
    for run in (value for value in namespace.values() if isinstance(value, compjax.Run)):
        assert set(run.results.status) == {"ok"}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_notebooks_run_and_draw(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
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


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_links_lead_to_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)", page.read_text()):
            text = (page.parent / target if target else page).read_text().lower()
            headings = (re.sub(r"[^\w -]", "", h) for h in re.findall(r"^#+ (.+)", text, re.M))
            assert anchor in [heading.replace(" ", "-") for heading in headings], (page, anchor)


def test_the_api_page_lists_exactly_the_public_names():
    sections = re.split(r"^## `(.+)`\n", (ROOT / "docs/api.md").read_text(), flags=re.M)[1:]
    listed = dict(zip(sections[::2], sections[1::2], strict=True))
    assert {f"compjax.{name}" for name in compjax._SUBPACKAGES} <= listed.keys()
    for module, text in listed.items():
        names = re.findall(r"^\| `(\w+)`", text, re.M)
        assert set(names) == set(importlib.import_module(module).__all__) - {"__version__"}


def test_every_config_field_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [path for path in flatten_fields(default_fields()) if f"`{path}`" not in manual] == []
