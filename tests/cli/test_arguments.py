import subprocess
import sys

import pytest

from compjax.cli.main import main

MISTAKES = {
    "ancor": "did you mean 'anchor'",
    "missing.py": "no config file missing.py",
    "anchor --config.train.stepz=5": "did you mean 'train.steps'",
    "anchor --config.gamma=5": "did you mean 'grid.gamma'",
    "anchor --config.grid.gamma=0.3,oops": "grid.gamma holds 'oops'",
    "anchor --config.grid.gamma=0.3,nan": "grid.gamma holds nan",
    "anchor --config.grid.gamma=0.3,0.30": "twice",
    "anchor --config.grid.gamma=": "grid.gamma is empty",
    "anchor --config.grid.seed=[]": "grid.seed is empty",
    "anchor --config.grid.seed=0.5": "whole numbers",
    "anchor --config.grid.weight_decay=0,-1": "negative",
    "anchor --config.grid.learning_rate=inf": "finite",
    "anchor --config.train.steps=0": "train.steps must be at least 1",
    "anchor --config.train.steps 2.5": "whole number",
    "anchor --config.train.steps=1,2": "--config.grid.axes.train.steps=",
    "anchor --config.train.steps": "needs a value",
    "anchor --config.optimizer.name=adam": "did you mean 'adamw'",
    "anchor --config.optimizer.warmup=150": "fraction",
    "anchor --config.model.name=transfomer": "did you mean 'transformer'",
    "anchor --config.model.batch_norm=true": "not an option of transformer",
    "anchor --config.model.heads=5": "not a multiple",
    "anchor --config.model.num_outputs=10": "label 69 is out of range",
    "anchor --config.model.vocab_size=30": "token id",
    "anchor --config.model.width=65536": "one member needs about",
    "anchor --config.execution.memory_gb=0.001": "one member needs about",
    "anchor --config.execution.devices=99": "JAX sees 3",
    "anchor --config.grid.axes.model.widht=1,2": "did you mean 'model.width'",
    "anchor --config.grid.axes.model.width=": "is empty",
    "anchor --config.grid.axes.model.width=8,oops": "model.width must be a whole number",
    "anchor --config.grid.axes.execution.chunk=1,2": "does not change results",
    "anchor --config.init.overrides.nothing=1": "parameter pattern 'nothing'",
    "anchor --config.grid.axes=1": "set an entry with",
    "anchor --flagfile=nothing": "flagfile nothing does not exist",
    "anchor --flagfile": "needs a file",
    "anchor --out=": "is empty; name a folder",
    "anchor --outt x": "unrecognized arguments",
    "": "required: CONFIG",
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, no_compiling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    no_compiling()


@pytest.mark.parametrize("arguments", MISTAKES)
def test_a_mistake_is_one_line_and_status_2(arguments, capsys, tmp_path):
    assert main(["sweep", "--config.model.depth=1", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert MISTAKES[arguments] in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "does not define get_config"),
        ("def get_config(:", "SyntaxError"),
        ("x = 1\nimport nothing_like_it", "my config.py, line 2)"),
        ("def get_config(): pass", "must be a ConfigDict"),
        ("import compjax\ndef get_config():\n  compjax.get_config().train.stepz = 1", "stepz"),
        ("from compjax import get_config", "there is no task"),
    ],
)
def test_a_broken_config_file(source, message, capsys, tmp_path):
    (tmp_path / "my config.py").write_text(source)
    assert main(["sweep", "my config.py"]) == 2
    assert message in capsys.readouterr().err


def test_presets_are_listed_and_print_as_overrides(capsys):
    assert main(["presets"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == [
        "sequences",
        "graphs",
        "graphs_edge",
        "table",
        "anchor",
        "anchor_paper_s",
        "anchor_paper_g",
        "concepts",
        "edge",
        "clutrr",
        "cogs_tags",
        "scan",
        "cfq",
        "grammar",
    ]
    assert main(["presets", "clutrr", "--config.task.train_set=523348e6"]) == 0
    assert "task.train_set = 523348e6" in capsys.readouterr().out.splitlines()
    assert main(["presets", "anchor", "--config.train.steps=1e3"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"grid.gamma = 0.3,0.5,0.8", "model.heads = 4", "task.modulus = 3"} <= set(lines)


def test_help_loads_nothing_slow():
    code = """if True:
        import contextlib, sys
        from compjax.cli.main import main
        for argv in (["--help"], ["sweep", "--help"]):
            with contextlib.suppress(SystemExit):
                main(argv)
        assert not {"jax", "matplotlib", "numpy"} & set(sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).count("examples:") == 2


@pytest.mark.slow
def test_importing_changes_no_setting_and_starts_no_back_end():
    code = """if True:
        import jax
        settings = dict(jax.config.values)
        import compjax
        [getattr(compjax, name) for name in dir(compjax)]
        assert {name: jax.config.values[name] for name in settings} == settings
        cores = compjax.use_all_cores()  # Raises if a back end has started.
        assert jax.device_count("cpu") == cores == compjax.use_all_cores()
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flagfile_stands_for_its_arguments(encoding, tmp_path, capsys):
    lines = [
        "--config.train.steps=7",
        "",
        "  # A comment; --config.train.steps=8",
        "// Another",
        "--config.train.batch_size 5  # And a third",
        "--config.grid.seed='1, 2' --config.grid.gamma = 0.4 \\",
        "--flagfile=more flags",
    ]
    (tmp_path / "flags").write_text("\r\n".join(lines), encoding)
    (tmp_path / "more flags").write_text("clutrr\n--config.task.data=Ada's data#2\n")
    typed = ["train.steps=7", "train.batch_size=5", "grid.seed=1,2", "task.data=Ada's data#2"]
    before, after = "--config.train.steps=3", "--config.grid.gamma=0.9"
    assert main(["presets", "clutrr", *(f"--config.{each}" for each in typed), after]) == 0
    expected = capsys.readouterr().out
    assert main(["presets", before, "--flagfile", "flags", after]) == 0
    assert capsys.readouterr().out == expected


def test_a_flagfile_may_not_include_itself(tmp_path, capsys):
    (tmp_path / "flags").write_text("--flagfile=./flags")
    assert main(["presets", "--flagfile=flags"]) == 2
    assert "includes itself" in capsys.readouterr().err
