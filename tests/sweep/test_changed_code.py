"""A folder knows its code by what it does, and makes lost predictions again."""

import dataclasses
import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import compjax
from compjax import InputError, Task
from tests.marks import slow
from tests.toys import config, points, snapshot

X, Y = points(600)
Y[555] = 3  # A class with one row.


def code(std=0.1, act=nn.relu, rate=0.1, weights=(1, 1, 1, 1), decay=6, b2=0.99, top=jnp.max):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            h = act(nn.Dense(8, kernel_init=nn.initializers.normal(std))(x))
            h = nn.Dropout(rate, deterministic=not train)(h)
            return nn.Dense(4, kernel_init=nn.initializers.zeros)(h)

    def loss(logits, y):
        return jnp.array(weights)[y] * optax.softmax_cross_entropy_with_integer_labels(logits, y)

    def optimizer(hyper):
        late = optax.piecewise_constant_schedule(1.0, {decay: 0.1})
        return optax.adam(lambda step: hyper.learning_rate * late(step), b2=b2)

    task = Task.from_arrays(train=(X, Y), loss=loss, metrics={"top": lambda out, y: top(out)})
    return {"model": Net(), "task": task, "optimizer": optimizer}


def grow(folder, seeds=(0, 1), settings=None, **edits):
    settings = config({"grid.seed": seeds} | (settings or {}))
    return compjax.run_sweep(settings, folder, progress=False, report=False, **code(**edits))


def rewrite(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = grow(tmp_path_factory.mktemp("trained"))
    rewrite(run.path, lambda manifest: manifest["versions"].update(jax="0.1"))
    return run


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained.path, tmp_path / "run")


@pytest.mark.parametrize(
    ("edit", "aspect"),
    [
        ({"std": 0.11}, "initial weights"),
        slow({"act": nn.gelu}, "outputs"),
        slow({"rate": 0.2}, "losses"),
        ({"weights": (1, 1, 1, 1.1)}, "losses"),
        slow({"decay": 9}, "updates"),
        ({"b2": 0.9}, "updates"),
        slow({"top": jnp.min}, "metrics"),
    ],
)
def test_an_edit_is_refused_whatever_the_libraries_versions(folder, edit, aspect):
    before = snapshot(folder)
    with pytest.raises(InputError, match=f"the code, which now gives other .*{aspect}"):
        grow(folder, (0, 1, 2), **edit)
    assert snapshot(folder) == before


def test_code_that_differs_only_by_rounding_goes_on(folder):
    assert len(grow(folder, (0, 1, 2), act=lambda h: (h * 3 + abs(h * 3)) / 6).results) == 3


def test_a_batch_norm_on_few_rows_goes_on_when_it_rounds_otherwise(sweep):
    """An upgrade or another device changes the rounding, which a variance near 0 would amplify."""

    def model(fast):
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x, train):
                norm = nn.BatchNorm(not train, use_fast_variance=fast)
                return nn.Dense(4)(norm(3 + nn.Dense(16)(x)))

        return Net()

    sweep({"grid.seed": 0}, model=model(True))
    assert len(sweep({"grid.seed": (0, 1)}, model=model(False)).results) == 2


def test_a_run_opens_with_its_model_and_with_no_other(trained):
    run = compjax.load_run(trained.path, model=code()["model"])
    guesses = run.apply_fn(0)(run.params(0), X).argmax(axis=1)
    np.testing.assert_array_equal(guesses, run.predictions(0).prediction)
    with pytest.raises(InputError, match="not the model that the run was trained with"):
        compjax.load_run(trained.path, model=code(act=nn.tanh)["model"])


@pytest.mark.slow
@pytest.mark.compile_bound
def test_a_folder_of_format_1_is_checked_against_its_metrics(folder):
    def as_format_1(manifest):
        manifest["format_version"] = 1
        for group in manifest["groups"]:
            del group["behaviour"], group["layout"]
            group["program"] = "0" * 64

    rewrite(folder, as_format_1)
    for edit in ({"std": 3.0}, {"weights": (1, 2, 1, 1)}):
        with pytest.raises(InputError, match="member 0 has another train_loss"):
            grow(folder, (0, 1, 2), **edit)
    task = code()["task"]
    with pytest.raises(InputError, match="not the model that the run was trained with"):
        compjax.load_run(folder, model=code(act=jnp.cos)["model"], task=task)
    assert compjax.load_run(folder, model=code()["model"], task=task).results.status[0] == "ok"
    assert grow(folder, (0, 1, 2)).manifest.groups[0].behaviour


@pytest.mark.parametrize("checkpoints", ["kept", slow("deleted")])
def test_lost_predictions_are_named_and_made_again(trained, folder, checkpoints):
    (folder / "predictions/0.npz").unlink()
    with pytest.raises(InputError, match="member 0 has no predictions"):
        compjax.load_run(folder).predictions()
    (folder / "predictions/1.npz").write_bytes(b"PK")
    if checkpoints == "deleted":
        shutil.rmtree(folder / "checkpoints")
    run = grow(folder)
    pd.testing.assert_frame_equal(run.predictions(), trained.predictions(), atol=1e-5)
    pd.testing.assert_frame_equal(run.metrics, trained.metrics, atol=1e-5)
    assert len(list((folder / "blocks").iterdir())) == 1 + (checkpoints == "deleted")


def sampled_task(scale=1.0, wrong_row=None, shift=0):
    def sample(key, n):
        assert jax.config.values["jax_default_matmul_precision"] == "highest"
        x = jax.random.normal(key, (n, X.shape[1])) * scale
        return x, (x[:, 0] > 0).astype(int) + shift

    x = X.copy()
    if wrong_row:
        x[wrong_row] += 0.01
    plain = Task.from_arrays(train=(X, Y), test=(x * np.float32(scale), Y))
    return dataclasses.replace(plain, splits=plain.splits | {"train": sample}, summarize=None)


def test_sampled_rows_may_round_as_another_machine_does(sweep):
    run, rounded = sweep({"train.steps": 2}, task=sampled_task()), sampled_task(1 + 2e-7)
    assert rounded.fingerprint != run.task.fingerprint
    assert compjax.load_run(run.path, task=rounded).task is rounded  # With no warning.
    assert set(sweep({"train.steps": 4}, task=rounded).results.step) == {4}
    for other in (sampled_task(1.001), sampled_task(wrong_row=300), sampled_task(shift=1)):
        with pytest.raises(InputError, match="differs in the task's data"):
            sweep({"train.steps": 4}, task=other)
