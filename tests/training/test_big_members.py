"""Shards, streaming, microbatches and bfloat16, each against the plain way."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compjax import InputError, Task
from compjax.tasks import Padding
from compjax.training.devices import Hardware
from compjax.training.engine import Engine
from compjax.training.grid import as_arrays
from compjax.training.plan import Footprint, Plan, choose_plan
from compjax.training.population import Population
from compjax.training.settings import ExecutionSettings
from tests.toys import assert_same_run, assert_trees_close, config, group, lookup_task, points

# Each of these would give other numbers if a device saw only its own rows.
ACROSS_ROWS = {"model.batch_norm": True, "model.dropout": 0.3, "model.bias": False}
STEP = np.int32(0)


def trained(only, plan, steps=12):
    population = Population(Engine(only.learner, plan), only.members)
    population.initialize()
    population.advance(0, steps)
    return population.export(optimizer=True)


def test_sharded_and_streamed_sweeps_equal_a_plain_one(sweep, capsys):
    task = lookup_task(loss=lambda out, y: nn.logsumexp(out, 0).sum() - out[jnp.arange(len(y)), y])
    plain = sweep(ACROSS_ROWS, task=task)
    execution = {"execution.shards": 3, "execution.stream": True}  # 8 rows on 3 devices.
    assert_same_run(sweep(ACROSS_ROWS | execution, "other", task=task, progress=True), plain)
    assert "each batch over 3, chunks of 1, 1 in memory, rows streamed" in capsys.readouterr().err


def test_each_shard_holds_its_part_of_the_temporaries():
    task = Task.from_arrays(train=points(6000))
    only = group(config({"train.batch_size": 3000, "model.width": 64, "model.depth": 3}), task=task)

    def compiled(shards):
        engine = Engine(only.learner, Plan(shards, 1, 1, shards=shards))
        values = engine.scatter(as_arrays(only.members))
        state = jax.eval_shape(engine.init, values, {})
        return engine.advance.lower(state, values, engine.shared, STEP, STEP).compile()

    one, three = compiled(1), compiled(3)
    assert "all-reduce" in three.as_text()
    sizes = [program.memory_analysis().temp_size_in_bytes for program in (one, three)]
    assert sizes[1] < 0.45 * sizes[0]


def test_a_stream_follows_buckets_and_keeps_the_rows_off_the_devices():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 6, 1)) * (np.arange(6)[None] < rng.integers(1, 7, (50, 1)))[..., None]
    padding = Padding(lambda rows: (rows[0] != 0).sum((1, 2)), lambda r, n: (r[0][:, :n], r[1]))
    task = dataclasses.replace(Task.from_arrays(train=(x, np.arange(50) % 2)), padding=padding)
    model = nn.Sequential([nn.Dense(2), lambda h: h.sum(axis=1)])
    only = group(config({"grid.seed": (0, 1, 2), "train.buckets": 2}), task=task, model=model)
    streamed = Plan(1, 2, 3, stream=True)
    assert len(only.learner.shared.data) == 2
    assert not jax.tree.leaves(Engine(only.learner, streamed).shared)
    assert_trees_close(trained(only, streamed, 70), trained(only, Plan(1, 2, 3), 70), atol=1e-5)


def test_microbatches_give_the_whole_batchs_update_in_less_memory():
    def with_parts(parts, **settings):
        sgd = {"optimizer.name": "sgd", "train.batch_size": 40, "train.microbatches": parts}
        return group(config(sgd | settings), task=Task.from_arrays(train=points(4000)))

    whole, uneven = (trained(with_parts(parts), Plan(1, 1, 1)) for parts in (1, 3))
    assert_trees_close(uneven, whole)
    large = {"train.batch_size": 4000, "model.width": 64}
    one, eight = (with_parts(parts, **large).traced.footprint.training for parts in (1, 8))
    assert eight < one / 5


def test_batch_statistics_pass_through_each_microbatch():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(3)(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))

    x, y = points(8)
    settings = config({"train.microbatches": 2})
    only = group(settings, task=Task.from_arrays(train=(x, y)), model=Model())
    mean = trained(only, Plan(1, 1, 1), steps=1)["weights"]["batch_stats/BatchNorm_0/mean"]
    np.testing.assert_allclose(mean[0], x[:4].mean(0) / 4 + x[4:].mean(0) / 2, atol=1e-6)


def test_bfloat16_computes_in_it_and_keeps_float32_weights(sweep):
    settings = {"train.steps": 200, "train.checkpoint_every": 200, "eval.every": 200}
    settings |= {"grid.seed": (0, 1, 2)}
    half = sweep(settings | {"train.compute_dtype": "bfloat16"})
    full = sweep(settings, "full")
    assert half.results.train_accuracy.median() >= full.results.train_accuracy.median() - 0.05
    assert not half.results.train_loss.equals(full.results.train_loss)

    params = half.params(0)
    for weight in jax.tree.leaves(params):
        assert weight.dtype == jnp.float32
        assert (weight != weight.astype(jnp.bfloat16)).any()
    x, y = points(40)
    loss = -nn.log_softmax(half.apply_fn(0)(params, x))[np.arange(40), y].mean()
    assert half.results.train_loss[0] == pytest.approx(float(loss), abs=1e-6)


GPUS = Hardware("gpu", 8, 10**10, 0)
LARGE = Footprint(state=10**7, training=10**9, evaluation=0, shared=0)


@pytest.mark.parametrize(
    ("members", "footprint", "hardware", "expected"),
    [
        (2, LARGE, GPUS, (8, 4)),
        (3, LARGE, GPUS, (6, 2)),
        (8, LARGE, GPUS, (8, 1)),
        (2, dataclasses.replace(LARGE, training=10**7), GPUS, (2, 1)),  # Not worth it.
        (50, dataclasses.replace(LARGE, training=3 * 10**10), GPUS, (8, 4)),  # Only so it fits.
        (3, LARGE, dataclasses.replace(GPUS, hosts=2), (16, 4)),
    ],
)
def test_batches_are_sharded_over_spare_devices(members, footprint, hardware, expected):
    plan = choose_plan(members, footprint, hardware, ExecutionSettings())
    assert (plan.devices, plan.shards) == expected


def test_a_cpu_never_shards_to_save_memory_since_its_devices_share_it():
    gpt2 = Footprint(state=1_493_000_000, training=2_491_000_000, evaluation=0, shared=498_000_000)
    for memory in range(9 * 10**9, 20 * 10**9, 10**8):
        plan = choose_plan(1, gpt2, Hardware("cpu", 2, memory, 1 << 20), ExecutionSettings())
        assert (plan.devices, plan.shards) == (1, 1)


def test_rows_are_streamed_when_they_crowd_the_device():
    def plan(data, **execution):
        footprint = dataclasses.replace(LARGE, shared=data, data=data, batch=10**5)
        return choose_plan(8, footprint, GPUS, ExecutionSettings(**execution))

    assert [plan(size).stream for size in (10**9, 6 * 10**9, 10**12)] == [False, True, True]
    with pytest.raises(InputError, match="one member needs about 1,0"):
        plan(10**12, stream=False)
    with pytest.raises(InputError, match=r"execution\.shards is 9, but 8 devices"):
        plan(0, shards=9)
