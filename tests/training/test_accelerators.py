"""What can be checked of accelerators without one: lowering, sharding and memory."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compjax import InputError, Task
from compjax.models.registry import MODELS
from compjax.tasks.rows import take_rows
from compjax.training.devices import Hardware
from compjax.training.engine import Engine
from compjax.training.grid import as_arrays
from compjax.training.jaxprs import equations
from compjax.training.plan import Footprint, Plan, choose_plan
from compjax.training.population import Population
from compjax.training.settings import ExecutionSettings
from experiments.edge_transformer import stand_ins
from experiments.kernel_theory.stand_ins import write_images
from tests.toys import assert_trees_close, config, group

AUTO = ExecutionSettings(None, None, None, None)
STEP = np.int32(0)


def arguments(group, engine):
    values = engine.scatter(as_arrays(group.members[:1] * engine.plan.slab))
    return jax.eval_shape(engine.init, values, {}), values, engine.shared


def family_config(family, folder):
    name = family["model.name"]
    if name.endswith("_tagger"):
        preset, task = "cogs_tags", {"task.data": stand_ins.write_cogs(folder)}
    elif name.endswith("_seq2seq"):
        data = stand_ins.write_scan(folder, "length")
        preset, task = "scan", {"task.data": data, "task.validation_rows": 0}
    elif name in ("convnet", "resnet", "vit"):
        images = {"task.inputs": "cifar10", "task.data": write_images(folder), "task.train_rows": 8}
        preset, task = None, images | {"task.name": "invariance", "model.depth": None}
    elif name == "unet":
        preset, task = "concepts", {"task.rows_per_cell": 16, "model.width": 4}
    else:
        preset, task = "anchor" if name.endswith(("mlp", "transformer")) else "edge", {}
    buckets = {"train.buckets": 2 if name == "relation" else 1}
    return config(family | task | buckets | {"grid.axes": {}}, preset)


FAMILIES = [
    {"model.name": name, "model.dropout": 0.1 if hasattr(kind, "dropout") else None}
    for name, kind in MODELS.items()
]
FAMILIES += [{"model.name": "mlp", "model.batch_norm": True}]
FAMILIES += [{"model.name": "transformer", "model.norm": "post", "penalty.name": "stable_rank"}]
QUICK = ("mlp", "transformer", "edge", "convnet")
LONG = [pytest.mark.slow, pytest.mark.long]
FAMILIES = [f if f["model.name"] in QUICK else pytest.param(f, marks=LONG) for f in FAMILIES]


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_every_model_lowers_for_cuda_and_tpu(family, tmp_path):
    only = group(family_config(family, tmp_path))
    engine = Engine(only.learner, Plan(devices=3, chunk=2, block=6))
    common = arguments(only, engine)
    *_, split = only.learner.task.splits
    *_, batch = only.learner.batcher.examples(split)
    for program, args in [
        (engine.advance, (*common, STEP, STEP)),
        (engine.init, (common[1], {})),
        (engine.evaluate[split], (*common, STEP, batch, STEP)),
    ]:
        exported = jax.export.export(program, platforms=["cuda", "tpu"])(*args)
        assert (exported.platforms, exported.nr_devices) == (("cuda", "tpu"), 3)
        assert "lapack" not in exported.mlir_module()


@pytest.mark.parametrize("family", FAMILIES[:-1], ids=str)
def test_under_bfloat16_every_model_multiplies_its_weights_in_it(family, tmp_path):
    only = group(family_config(family | {"train.compute_dtype": "bfloat16"}, tmp_path))
    learner, values = only.learner, take_rows(as_arrays(only.members), 0)
    step = jax.make_jaxpr(learner.advance)(only.traced.state, values, learner.shared, STEP, STEP)
    # Triangular attention keeps float32 inside, and its products have batch axes.
    products = [
        eqn
        for eqn in equations(step.jaxpr)
        if eqn.primitive.name == "conv_general_dilated"
        or (eqn.primitive.name == "dot_general" and not eqn.params["dimension_numbers"][1][0])
    ]
    assert {str(v.aval.dtype) for eqn in products for v in eqn.invars} == {"bfloat16"}
    assert {str(w.dtype) for w in jax.tree.leaves(only.traced.state.params)} == {"float32"}


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_the_matmul_precision_reaches_every_product(precision):
    only = group(config({"train.matmul_precision": precision}, "anchor"))
    engine = Engine(only.learner, Plan(1, 2, 2))
    text = engine.advance.lower(*arguments(only, engine), STEP, STEP).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {precision == "highest"}
    assert only.record.settings["train.matmul_precision"] == precision


def test_members_are_spread_over_devices_that_never_communicate():
    only = group(config({"model.name": "mlp", "model.width": 4}, "anchor"))
    population = Population(Engine(only.learner, Plan(3, 2, 7)), only.members[:7])
    population.initialize()
    for state in population.states:
        shards = state.params["head"]["kernel"].addressable_shards
        assert [(s.device.id, len(s.data)) for s in shards] == [(0, 2), (1, 2), (2, 2)]
    engine = population.engine
    text = engine.advance.lower(*arguments(only, engine), STEP, STEP).compile().as_text()
    assert not any(op in text for op in ("all-reduce", "all-gather", "collective-permute"))
    assert len(population.objectives()) == 7


def compiled_memory(only, plan):
    engine = Engine(only.learner, plan)
    return engine.advance.lower(*arguments(only, engine), STEP, STEP).compile().memory_analysis()


def test_the_chosen_chunk_fills_a_stated_budget_but_stays_inside():
    only, budget = group(config(None, "anchor")), 100_000_000
    plan = choose_plan(1000, only.traced.footprint, Hardware("gpu", 1, budget, 0), AUTO)
    memory = compiled_memory(only, plan)
    waiting = (plan.block - plan.slab) * only.traced.footprint.state
    used = memory.temp_size_in_bytes + memory.argument_size_in_bytes + waiting
    assert budget / 3 < used <= budget


@pytest.mark.slow
def test_temporaries_follow_the_chunk_and_not_the_steps_or_the_data():
    def temporaries(chunk, **settings):
        small = {"model.name": "mlp", "model.width": 16}
        only = group(config(small | settings, "anchor"))
        return compiled_memory(only, Plan(1, chunk, chunk)).temp_size_in_bytes

    base = temporaries(4)
    assert temporaries(4, **{"train.steps": 10**8, "task.train_rows": 400_000}) < 1.05 * base
    assert 3 * base < temporaries(16) < 5 * base


@given(
    members=st.integers(1, 5000),
    sizes=st.tuples(*[st.integers(1, 10**8)] * 4),
    platform=st.sampled_from(["cpu", "gpu"]),
    devices=st.integers(1, 9),
    memory=st.integers(10**6, 10**11),
)
def test_any_plan_fits(members, sizes, platform, devices, memory):
    size, on_cpu = Footprint(*sizes), platform == "cpu"
    hardware = Hardware(platform, devices, memory, 1 << 20)
    held = size.state * (4 if on_cpu else 1)
    if size.shared + size.working(1 if on_cpu else devices) + held > memory:
        with pytest.raises(InputError, match="one member needs about"):
            choose_plan(members, size, hardware, AUTO)
        return
    plan = choose_plan(members, size, hardware, AUTO)
    slabs = -(-plan.block // plan.slab)
    per_device = size.shared + plan.chunk * (size.working(plan.shards) + slabs * held)
    assert per_device * (plan.devices if on_cpu else 1) <= memory
    assert 1 <= plan.block <= members
    assert 1 <= plan.devices <= min(devices, members * plan.shards)


def test_a_cpu_follows_its_cache_and_an_accelerator_its_memory():
    size = Footprint(state=10**5, training=2 * 10**5, evaluation=0, shared=0)
    cpu, gpu = (Hardware(platform, 2, 10**10, 10**6) for platform in ("cpu", "gpu"))
    assert choose_plan(1000, size, cpu, AUTO) == Plan(2, 10, 1000)
    assert choose_plan(22, size, cpu, AUTO).chunk == 6  # Two even slabs, not 10 and 1.
    assert choose_plan(1000, size, gpu, AUTO) == Plan(2, 500, 1000)
    assert choose_plan(1000, size, gpu, ExecutionSettings(None, 7, 28, None)) == Plan(2, 7, 28)
    with pytest.raises(InputError, match=r"lower execution\.chunk"):
        choose_plan(10**6, size, gpu, ExecutionSettings(None, 10**5, None, None))


def test_a_cpu_neither_vmaps_nor_loops_convolutions():
    model = nn.Sequential([nn.Conv(2, (3,)), lambda h: h.mean(axis=1)])
    task = Task.from_arrays(
        train=(np.random.default_rng(0).normal(size=(4, 5, 1)), np.arange(4) % 2)
    )
    only = group(config(), task=task, model=model)
    cpu, gpu = (Hardware(platform, 1, 10**10, 10**7) for platform in ("cpu", "gpu"))
    plan = choose_plan(100, only.traced.footprint, cpu, AUTO)
    assert (plan.chunk, plan.stepwise) == (1, True)
    assert not choose_plan(100, only.traced.footprint, gpu, AUTO).stepwise

    def trained(engine):
        population = Population(engine, only.members)
        population.initialize()
        population.advance(0, 5)
        return population.export(optimizer=True)

    stepwise, looped = Engine(only.learner, plan), Engine(only.learner, Plan(1, 1, 1))
    assert "while" not in stepwise.advance.lower(*arguments(only, stepwise), STEP, STEP).as_text()
    assert_trees_close(trained(stepwise), trained(looped))
