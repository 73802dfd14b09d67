"""What a task may ask of the trainer beyond `(x, y)` arrays."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from compjax import InputError, Task, load_run, make_trainer
from compjax.errors import RunWarning
from compjax.models import MLP
from tests.toys import Crash, assert_same_run, assert_trees_close, crash_at, members, points

SGD = {"optimizer.name": "sgd", "grid.learning_rate": 0.1, "grid.seed": (0, 1, 2)}


class Scalar(nn.Module):
    @nn.compact
    def __call__(self, x):
        return self.param("w", nn.initializers.zeros, ()) * jnp.ones(len(x))


def scalar_task(loss, **fields):
    def evaluate(model, batch, context):
        return {"w": model(batch[0])}

    return Task({"train": (np.zeros(4),)}, loss, evaluate, **fields)


def test_pytree_batches():
    class TwoInputs(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x["left"]) + nn.Embed(3, 1)(x["right"][0])

    x, ids = points(50)
    task = Task.from_arrays(train=({"left": x, "right": (ids,)}, x[:, 3] + ids))
    _, scores = members(make_trainer(task, TwoInputs(), optax.sgd(0.1), 200, 8))
    assert np.median(scores["train_r2"]) > 0.99


def test_data_from_a_key_is_fresh_each_step_and_fixed_for_evaluation():
    def sample(key, n):
        x = jax.random.normal(key, (n, 3))
        return {"x": x, "y": x @ jnp.array([1.0, -2.0, 0.5])}

    def errors(model, batch, context):
        return (model(batch["x"])[:, 0] - batch["y"]) ** 2

    task = Task(
        splits={"train": sample, "test": sample},
        loss=errors,
        evaluate=lambda *args: {"mse": errors(*args), "target": args[1]["y"]},
        inputs=lambda batch: batch["x"],
        sample_rows=50,
    )
    # With one row a step, three weights are found only if the rows differ.
    states, scores = members(make_trainer(task, nn.Dense(1), optax.sgd(0.1), 200, 1))
    kernel = np.median(states.params["kernel"], axis=0).ravel()
    np.testing.assert_allclose(kernel, [1, -2, 0.5], atol=1e-3)
    assert len(set(scores["test_target"])) == 1
    assert scores["test_target"][0] == pytest.approx(task.rows["test"]["y"].mean(), abs=1e-6)
    assert scores["test_target"][0] != scores["train_target"][0]


def test_the_loss_gets_the_step_and_further_traced_scalars(sweep):
    def loss(model, batch, context):
        return -model(batch[0]) * (context.hyper.pull * context.step + context.hyper["push"])

    task = scalar_task(loss, scalars={"pull": 0.0, "push": 2.0})
    run = sweep(SGD | {"grid.seed": 0, "grid.scalars.pull": (1, 3)}, task=task, model=Scalar())
    assert run.results[["pull", "push"]].to_numpy().tolist() == [[1, 2], [3, 2]]
    expected = [0.1 * sum(pull * step + 2 for step in range(12)) for pull in (1, 3)]
    assert run.results.train_w.tolist() == pytest.approx(expected)
    with pytest.raises(InputError, match="did you mean 'pull'"):
        sweep({"grid.scalars.pul": 1}, "other", task=task, model=Scalar())


def test_the_key_follows_the_seed_and_the_step_alone():
    task = scalar_task(lambda model, batch, context: jax.random.uniform(context.key))
    trainer = make_trainer(task, Scalar())

    def draws(hyper):
        state = trainer.init(hyper)
        return [float((state := trainer.step(state, hyper)).objective) for _ in range(12)]

    assert draws({"seed": 1}) == draws({"seed": 1, "weight_decay": 1})
    assert len({*draws({"seed": 0}), *draws({"seed": 1})}) == 24


@pytest.mark.usefixtures("unobserved")
def test_a_switch_on_the_step_runs_one_branch_under_vmap(sweep):
    taken = []

    def loss(model, batch, context):
        branches = [lambda i=i: jax.debug.callback(lambda: taken.append(i)) for i in range(3)]
        jax.lax.switch(context.step % 3, branches)
        return model(batch[0])

    sweep(SGD | {"execution.devices": 1}, task=scalar_task(loss), model=Scalar())
    assert sorted(taken) == [0] * 4 + [1] * 4 + [2] * 4


def test_frozen_parameters_are_shared_untouched_and_saved_once(sweep, tmp_path):
    kernel = np.random.default_rng(0).normal(size=(4, 8)).astype("f")
    run = sweep(SGD | {"grid.weight_decay": 0.5}, frozen={"layer_0": {"kernel": kernel}})
    for member in range(3):
        first, last = (load_run(run.path).params(member, step)["layer_0"] for step in (0, 12))
        np.testing.assert_array_equal(last["kernel"], kernel)
        assert not np.allclose(first["bias"], last["bias"])
    indexes = (tmp_path / "run" / "checkpoints").rglob("weights/index.json")
    assert {"layer_0/kernel" in index.read_text() for index in indexes} == {False}


def test_a_mask_can_be_learned_over_frozen_weights():
    class Masked(nn.Module):
        @nn.compact
        def __call__(self, x):
            gates = nn.sigmoid(self.param("logits", nn.initializers.zeros, (1, 4)))
            return nn.Dense(1, use_bias=False, name="base")(x * gates)

    x, _ = points(50)
    task, frozen = (
        Task.from_arrays(train=(x, x[:, 0] + x[:, 2])),
        {"base": {"kernel": np.ones((4, 1))}},
    )
    states, _ = members(
        make_trainer(task, Masked(), None, 200, 8, frozen=frozen), learning_rate=0.1
    )
    logits = np.median(states.params["logits"][:, 0], axis=0)
    assert (logits * [1, -1, 1, -1] > 2).all()


def test_a_start_from_given_weights_continues_another_run(sweep):
    settings = {"optimizer.name": "sgd", "train.batch_size": 40, "model.batch_norm": True}
    whole = sweep(settings)
    rest = settings | {"train.steps": 4, "grid.seed": 7, "grid.gamma": 0.9}
    continued = sweep(rest, "rest", initial=whole.variables(0, 8))
    assert_trees_close(continued.variables(0), whole.variables(0))


def test_the_task_defines_its_evaluation(sweep):
    def roll_out(model, batch, context):
        return {
            "prediction": jax.lax.scan(lambda h, _: (h + model(h),) * 2, batch[0], length=3)[1].T
        }

    def summarize(values, rows):
        return {f"gain_{len(rows[0])}": values["prediction"].max() - rows[0].max()}

    start = (np.arange(5.0),)
    task = Task({"train": start}, lambda model, batch, _: -model(batch[0]), roll_out, summarize)
    run = sweep(SGD | {"grid.seed": 0, "eval.batch_size": 2}, task=task, model=Scalar())
    assert run.results.train_gain_5[0] == pytest.approx(3 * 1.2)
    np.testing.assert_allclose(run.predictions(0).prediction[4], [5.2, 6.4, 7.6], rtol=1e-5)


@pytest.mark.slow
def test_unusual_modules_and_optimizers_resume(sweep):
    class Unusual(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic):
            self.sow("losses", "size", x.sum())
            self.param("empty", nn.initializers.zeros, (0, 3))
            x += 0.1 * jax.random.normal(self.make_rng("noise"), x.shape)
            boxed = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
            h = nn.Dense(8, kernel_init=boxed, param_dtype=jnp.bfloat16, name="a.b c")(x)
            h = nn.WeightNorm(nn.Dense(8))(h.astype(float))  # Its names hold slashes.
            return MLP(3, width=4, depth=0)(nn.Dropout(0.5)(h, deterministic))

    def optimizer(hyper):
        return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.adam(hyper.learning_rate))

    own = {"model": Unusual(), "optimizer": optimizer}
    with pytest.raises(Crash):
        sweep(callback=crash_at(8), **own)
    run = sweep(**own)
    assert run.params(0)["a.b c"]["kernel"].dtype == jnp.bfloat16
    assert_same_run(run, sweep(out="whole", **own))


def test_large_float16_gradients_are_not_divergence():
    x, _ = points(20)
    task = Task.from_arrays(train=(x, 500 * x[:, 0]))
    trainer = make_trainer(task, nn.Dense(1, param_dtype=jnp.float16), optax.sgd(0.01), 12, 8)
    assert trainer.train().diverged_step == -1


def test_an_axis_that_changes_nothing_is_pointed_out(sweep):
    with pytest.warns(RunWarning, match="weight_decay has several values") as caught:
        sweep(
            {"grid.weight_decay": (0, 1), "grid.learning_rate": (0.1, 0.2), "grid.gamma": (0.3, 1)},
            optimizer=lambda hyper: optax.sgd(hyper.learning_rate),
        )
    assert [w.category for w in caught].count(RunWarning) == 1
