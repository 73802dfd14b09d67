"""The command in real processes: signals, locks, and the installed wheel."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

from compjax import load_run
from tests.cli.forks import Command
from tests.toys import assert_same_run

ROOT = Path(__file__).parents[2]
CONFIG = """
import os, pathlib, time
import compjax

def get_config():
    config = compjax.get_config()
    config.task.update(name="anchor", train_rows=60, id_rows=20, ood_rows=20)
    config.model.update(width=8, depth=1, dropout=0.1)
    config.grid.update(seed=(0, 1, 2), gamma=0.5)
    config.train.update(steps=40, batch_size=8, checkpoint_every=20)
    config.eval.every = 5
    return config

def on_metrics(row):
    # Waits at one step until the test has acted, so that no test depends on timing.
    if (row["member"], str(row["step"])) == (0, os.environ.get("PAUSE_AT")):
        pathlib.Path("paused").touch()
        while pathlib.Path("paused").exists():
            time.sleep(0.01)
"""


SWEEP = ["sweep", "my config.py", "--out", "my run"]


def start(folder, *arguments, devices=2, **environment):
    (folder / "my config.py").write_text(CONFIG)
    return Command(folder, [*SWEEP, *arguments], devices, **environment)


def from_scratch(folder, **environment):
    """The standard output and error of a sweep in a new interpreter."""
    (folder / "my config.py").write_text(CONFIG)
    command, environment = [sys.executable, "-m", "compjax", *SWEEP], os.environ | environment
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.fixture
def paused(tmp_path):
    processes = []

    def pause_at(step):
        processes.append(start(tmp_path, PAUSE_AT=str(step)))
        deadline = time.monotonic() + 300
        while not (tmp_path / "paused").exists():
            assert processes[-1].is_alive(), processes[-1].finish()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return processes[-1]

    yield pause_at
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    out, err = from_scratch(folder)
    assert str(folder / "my run" / "report.html") in out
    assert "120 of 120 member-steps" in err
    assert "\x1b" not in err
    assert "WARNING" not in err
    return load_run(folder / "my run")


@pytest.mark.slow
@pytest.mark.compile_bound
def test_kill_then_terminate_then_finish_on_another_device_count(tmp_path, paused, whole):
    first = paused(25)
    status, _, err = start(tmp_path).finish()
    assert (status, err.count("\n")) == (2, 1)
    assert "in use" in err
    first.kill()
    first.join()
    (tmp_path / "paused").unlink()

    second = paused(30)
    second.terminate()
    (tmp_path / "paused").unlink()
    status, _, err = second.finish()
    assert status == 128 + signal.SIGTERM
    assert "resuming from step 20" in err
    assert "Traceback" not in err

    status, _, err = start(tmp_path, devices=1).finish()
    assert status == 0, err
    assert "resuming from step 30" in err
    assert_same_run(load_run(tmp_path / "my run"), whole)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.slow
@pytest.mark.compile_bound
def test_a_save_that_the_system_refuses_fails_the_command(tmp_path, paused):
    process = paused(15)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (12_000, 12_000))
    (tmp_path / "paused").unlink()
    status, _, err = process.finish()
    assert status == 1
    assert "could not save checkpoint" in err
    assert load_run(tmp_path / "my run").steps == [0]


@pytest.mark.slow
@pytest.mark.compile_bound
def test_a_second_start_compiles_nothing_that_the_first_did(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    # Otherwise the machine's speed decides whether a small program is kept.
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    environment = {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "true"}

    def hits(**more):
        _, err = from_scratch(tmp_path, **environment, **more)
        shutil.rmtree(tmp_path / "my run")
        return err.count("cache hit for 'jit_program'")

    assert hits(JAX_ENABLE_COMPILATION_CACHE="false") == 0
    assert not (tmp_path / "compjax").exists()
    assert hits(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="1000") == 0
    assert not list(tmp_path.glob("compjax/xla/*-cache"))
    assert hits() == 0
    assert hits() == len(list(tmp_path.glob("compjax/xla/jit_program*-cache"))) > 0


@pytest.mark.slow
@pytest.mark.compile_bound
@pytest.mark.long
def test_a_wheel_and_a_git_url_install_into_an_empty_environment(tmp_path):
    def run(*command, cwd=tmp_path):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=cwd, env=clean, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    repository, programs = tmp_path / "repository", tmp_path / "environment/bin"
    shutil.copytree(ROOT / "compjax", repository / "compjax")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *words, cwd=repository)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, repository)
    run(sys.executable, "-m", "venv", programs.parent)
    pd.read_csv(ROOT / "examples/menu_train.csv").to_excel(tmp_path / "train.xlsx", index=False)
    pd.read_csv(ROOT / "examples/menu_test.csv").to_parquet(tmp_path / "test.parquet")

    for source in (next(tmp_path.glob("*.whl")), f"git+{repository.as_uri()}"):
        run(programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", source)
        compjax, short = programs / "compjax", "--config.train.steps=2"
        run(compjax, "sweep", "anchor", short)
        assert pd.read_csv(tmp_path / "runs/anchor/results.csv").status.tolist() == ["ok"] * 18
        printed = run(compjax, "diagnose", "train.xlsx", "test.parquet", "--target=price", short)
        assert "A memorization leak" in printed
        assert len(list(tmp_path.glob("runs/*/report.html"))) == 2
        refused = subprocess.run([compjax, "prime"], cwd=tmp_path, capture_output=True, text=True)
        assert (refused.returncode, "compjax[pretrained]" in refused.stderr) == (2, True)
        run(programs / "pip", "uninstall", "--yes", "compjax")
        shutil.rmtree(tmp_path / "runs")


@pytest.mark.slow
@pytest.mark.long
def test_kills_at_arbitrary_moments_change_nothing(tmp_path, whole):
    """Kills 0 to 0.5 s after each new file appears, mostly in the middle of a save."""
    arguments = "--config.train.checkpoint_every=1", "--config.checkpoint.keep=1"
    kills = 0
    for delay in (0, 0.02, 0.05, 0.11, 0.17, 0.23, 0.31, 0.5):
        known, process = set(tmp_path.glob("my run/blocks/*.json")), start(tmp_path, *arguments)
        while process.is_alive() and set(tmp_path.glob("my run/blocks/*.json")) <= known:
            time.sleep(0.005)
        time.sleep(delay)
        process.kill()
        kills += process.finish()[0] == -signal.SIGKILL
    assert kills >= 4
    status, _, err = start(tmp_path, *arguments).finish()
    assert status == 0, err
    run = load_run(tmp_path / "my run")
    pd.testing.assert_frame_equal(run.results, whole.results)
    pd.testing.assert_frame_equal(run.metrics, whole.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("too_late", [False, True])
@pytest.mark.compile_bound
def test_a_script_gets_every_core_or_is_told_once(too_late, tmp_path):
    script = f"""
import compjax.devices, jax, numpy as np
compjax.devices.core_count = lambda: 4
if {too_late}:
    jax.numpy.ones(1)
x = np.eye(4)
task, config = compjax.Task.from_arrays(train=(x, x.argmax(1))), compjax.get_config()
config.train.update(steps=1, checkpoint_every=0)
config.grid.seed = (0, 1)
for _ in range(2):
    compjax.run_sweep(config, "run", task=task, progress=False, report=False)
print(jax.device_count())
"""
    command = [sys.executable, "-W", "always", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert int(done.stdout) == (1 if too_late else 4)
    assert done.stderr.count("call compjax.use_all_cores() before") == too_late
