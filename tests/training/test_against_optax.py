"""The engine against plain loops, and members against themselves."""

import math

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest

from compjax import Task
from compjax.models import MLP
from compjax.tasks import anchor_task
from tests.toys import assert_same_run, assert_trees_close, points


def plain_loop(model, variables, optimizer, batches, **keywords):
    state = {name: tree for name, tree in variables.items() if name != "params"}
    params, opt_state = variables["params"], optimizer.init(variables["params"])

    @jax.jit
    def step(params, state, opt_state, x, y):
        def loss(params):
            logits, new = model.apply(
                {"params": params, **state}, x, mutable=list(state), **keywords
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

        grads, state = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), state, opt_state

    for x, y in batches:
        params, state, opt_state = step(params, state, opt_state, x, y)
    return {"params": params, **state}


def cosine(rate, decay):
    schedule = optax.warmup_cosine_decay_schedule(0.1 * rate, rate, 3, 12, 0.2 * rate)
    return optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(schedule, weight_decay=decay))


def linear_sgd(rate, decay):
    schedule = optax.linear_schedule(rate, 0, 12)
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(schedule, momentum=0.9))


COSINE = {"schedule": "cosine", "warmup": 0.25, "start_factor": 0.1, "end_factor": 0.2}


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        ({}, lambda rate, decay: optax.adamw(rate, weight_decay=decay)),
        (COSINE | {"clip_norm": 0.1}, cosine),
        ({"name": "sgd", "momentum": 0.9, "schedule": "linear"}, linear_sgd),
    ],
    ids=["adamw", "cosine-clipped", "sgd"],
)
def test_members_equal_a_plain_optax_loop(sweep, options, plain):
    settings = {f"optimizer.{name}": value for name, value in options.items()}
    settings |= {"grid.learning_rate": (0.01, 0.03), "grid.weight_decay": (0, 0.5)}
    # Without biases: batch norm leaves theirs a gradient of pure rounding, which Adam amplifies.
    settings |= {"model.batch_norm": True, "model.bias": False, "train.batch_size": 40}
    run = sweep(settings)
    for member in run.results.itertuples():
        optimizer = plain(member.learning_rate, member.weight_decay)
        start, batches = run.variables(member.member, 0), [points(40)] * 12
        expected = plain_loop(run.model, start, optimizer, batches, train=True)
        assert_trees_close(run.variables(member.member), expected)
    x = points(5)[0]
    assert_trees_close(run.apply_fn(3)(run.params(3), x), run.model.apply(expected, x), atol=1e-5)


@pytest.mark.slow
def test_a_transformer_on_minibatches_equals_a_plain_loop(sweep):
    anchor, seen = anchor_task(train_rows=28, id_rows=4, ood_rows=4), []

    def spying_loss(model, batch, context):
        jax.debug.callback(lambda step, batch: seen.append((int(step), batch)), context.step, batch)
        return anchor.loss(model, batch, context)

    task = Task(anchor.splits, spying_loss, anchor.evaluate, sizes=anchor.sizes)
    run = sweep(
        {"model.name": "transformer", "model.depth": 2, "grid.gamma": 0.5},
        task=task,
        optimizer=lambda hyper: optax.sgd(hyper.learning_rate, momentum=hyper["gamma"]),
    )
    batches = [batch for _, batch in sorted(seen, key=lambda item: item[0])]
    assert len(np.unique(np.concatenate([x for x, _ in batches[:3]]), axis=0)) == 24
    expected = plain_loop(run.model, run.variables(0, 0), optax.sgd(0.01, momentum=0.5), batches)
    assert_trees_close(run.variables(0), expected)


NOISY = {"model.dropout": 0.3, "model.batch_norm": True, "model.bias": False}
GRID = NOISY | {"grid.seed": (5, 9), "grid.gamma": (None, 0.3, 0.8), "grid.weight_decay": (0, 1)}


def test_a_member_depends_on_its_own_values_only(sweep):
    run = sweep(GRID)
    assert run.results.train_loss.nunique() == 12
    for name, execution in {
        "one": {"execution.devices": 1, "execution.chunk": 1},
        "waves": {"execution.devices": 2, "execution.chunk": 2, "execution.block": 5},
    }.items():
        assert_same_run(sweep(GRID | execution, out=name), run)

    for gamma in (None, 0.8):
        alone = sweep(
            NOISY | {"grid.seed": 9, "grid.gamma": gamma, "grid.weight_decay": 1}, f"{gamma}"
        )
        (match,) = alone.results[["seed", "gamma", "weight_decay"]].merge(run.results).member
        assert_trees_close(alone.variables(0), run.variables(match))


def test_gamma_sets_the_scale_and_none_keeps_the_models_own(sweep):
    class Own(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.DenseGeneral((8, 100), use_bias=False, kernel_init=nn.initializers.ones)(x)
            return nn.Dense(3, name="head")(h.reshape(len(x), -1))

    settings = {"grid.gamma": ("none", 1.5), "init.overrides": {"head/kernel": 0.25}}
    run = sweep(settings, model=Own())
    assert (run.params(0, 0)["DenseGeneral_0"]["kernel"] == 1).all()
    assert run.params(1, 0)["DenseGeneral_0"]["kernel"].std() == pytest.approx(4**-1.5, rel=0.05)
    assert run.params(1, 0)["head"]["kernel"].std() == pytest.approx(800**-0.25, rel=0.05)
    assert math.isnan(run.results.gamma[0])


def test_dropout_is_fresh_in_training_and_off_in_evaluation(sweep):
    settings = {"grid.learning_rate": 0, "train.batch_size": 40, "eval.every": 1}
    metrics = sweep(settings, model=MLP(3, width=8, dropout=0.5)).metrics
    assert metrics.objective.nunique() == 12
    assert metrics.train_loss.nunique() == 1


def test_a_diverged_member_is_marked_and_changes_no_other(sweep):
    x, y = points(40)
    task = Task.from_arrays(train=(x, y), loss=lambda out, y: (out[:, 0] - y) ** 2)
    settings = {"optimizer.name": "sgd", "train.batch_size": 40, "execution.devices": 1}
    run = sweep(settings | {"grid.learning_rate": (0.01, 50, 0.02)}, task=task)
    healthy = sweep(settings | {"grid.learning_rate": (0.01, 0.02)}, "healthy", task=task)

    assert run.results.status.tolist() == ["ok", "diverged", "ok"]
    kept = run.results.drop(index=1, columns="member").reset_index(drop=True)
    pd.testing.assert_frame_equal(kept, healthy.results.drop(columns="member"))
    assert run.results.filter(like="train_").iloc[1].isna().all()

    def loss(params):
        return ((run.model.apply({"params": params}, x)[:, 0] - y) ** 2).mean()

    params, step, sound = run.params(1, 0), 0, True
    while sound and np.isfinite(loss(params)):
        grads = jax.grad(loss)(params)
        params, step = jax.tree.map(lambda p, g: p - 50 * g, params, grads), step + 1
        sound = np.isfinite(optax.tree.norm(grads))
    assert run.results.diverged_step[1] == step
    assert run.metrics.query("member == 1").step.max() <= step


def test_divergence_in_the_last_update_leaves_no_phase(sweep):
    run = sweep({"train.steps": 1, "grid.learning_rate": (1e-2, 1e38)})
    assert run.results.status.tolist() == ["ok", "diverged"]
    assert run.results.diverged_step[1] == 1
    assert run.results.phase.isna().tolist() == [False, True]
    assert set(run.predictions().member) == {0}


def test_a_sum_that_the_cpus_compiler_can_get_wrong_is_right_in_a_sweep(sweep):
    def pairs(x):  # See `_compiler_options`.
        return (x.reshape(1, 8, 8, 1, 2, 4) * x.reshape(1, 1, 8, 8, 2, 4)).sum(-1).reshape(64, 16)

    x = np.random.default_rng(0).normal(size=(64, 8)).astype("f")
    task = Task(
        {"train": (x, pairs(x))},
        loss=lambda model, batch, _: model(batch[0]).mean(),
        evaluate=lambda model, batch, _: {"error": abs(pairs(batch[0]) - batch[1]).max(axis=1)},
    )
    run = sweep({"eval.batch_size": 64, "train.steps": 1}, task=task, model=nn.Dense(1))
    assert run.results.train_error[0] < 1e-5
