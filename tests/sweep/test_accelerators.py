"""What can be checked of accelerators without one: lowering, sharding and memory."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compjax import InputError, Task, compiler, models
from compjax.devices import Hardware
from compjax.jaxprs import equations
from compjax.kernels import empirical_ntk
from compjax.models.registry import MODELS
from compjax.presets.sections import ExecutionSettings
from compjax.sweep.engine import Engine
from compjax.sweep.plan import Footprint, Plan, choose_plan
from compjax.sweep.population import Population
from compjax.tasks.rows import take_rows
from compjax.training import steps
from compjax.training.hyper import as_arrays
from experiments.edge_transformer import stand_ins
from experiments.kernel_theory.stand_ins import write_images
from tests.toys import assert_trees_close, config, group, lookup_task

AUTO = ExecutionSettings(None, None, None, None)
STEP = np.int32(0)


def arguments(group, engine):
    values = engine.scatter(as_arrays(group.members[:1] * engine.plan.per_call))
    return engine.init.eval_shape(values, {}), values, engine.shared


# The task that each model is lowered on. A model that is missing here fails the tests.
TASKS = {
    "anchor": ["mlp", "one_hot_mlp", "transformer"],
    "edge": ["edge", "relation", "relation_updating", "composition"],
    "cogs_tags": ["edge_tagger", "edge_lexicon_tagger", "universal_tagger", "transformer_tagger"],
    "scan": ["edge_seq2seq", "universal_seq2seq", "transformer_seq2seq", "decoder_seq2seq"],
    "images": ["convnet", "resnet", "vit"],
    "concepts": ["unet"],
}


def family_config(family, folder):
    """The model at its smallest, since tracing takes the time and one layer has every operation."""
    name = family["model.name"]
    (preset,) = (task for task, names in TASKS.items() if name in names)
    small = {"model.width": 8, "model.depth": 1, "grid.axes": {}, "grid.seed": 0}
    small |= {"train.buckets": 2 if name == "relation" else 1}
    if hasattr(MODELS[name], "heads"):
        small["model.heads"] = 2
    if name == "composition":
        small |= {"model.width": None, "model.heads": None}
    if preset == "cogs_tags":
        small["task.data"] = stand_ins.write_cogs(folder)
    elif preset == "scan":
        small |= {"task.data": stand_ins.write_scan(folder, "length"), "task.validation_rows": 0}
    elif preset == "images":
        small |= {"task.name": "invariance", "task.inputs": "cifar10", "task.train_rows": 8}
        small |= {
            "task.data": write_images(folder),
            "model.depth": None if name == "convnet" else 1,
        }
    elif preset == "concepts":
        small["task.rows_per_cell"] = 16
    elif preset == "edge":
        small |= {"task.rows_per_hop": 8, "task.test_rows_per_hop": 2}
    else:
        small |= {"task.train_rows": 64, "task.id_rows": 64, "task.ood_rows": 64}
    return config(small | family, None if preset == "images" else preset)


FAMILIES = [
    {"model.name": name, "model.dropout": 0.1 if hasattr(kind, "dropout") else None}
    for name, kind in MODELS.items()
]
FAMILIES += [{"model.name": "mlp", "model.batch_norm": True}]
PENALISED = {"model.name": "transformer", "model.norm": "post", "penalty.name": "stable_rank"}


def marked(families, quick, *marks):
    """The `quick` models run with the default tests, and the rest with these marks."""
    return [f if f["model.name"] in quick else pytest.param(f, marks=marks) for f in families]


LOWERED = marked([*FAMILIES, PENALISED], ["mlp"], pytest.mark.slow)
HALVED = marked(
    FAMILIES, ["mlp", "transformer", "edge", "convnet"], pytest.mark.slow, pytest.mark.long
)


def test_no_model_escapes_the_lowering():
    assert sorted(name for names in TASKS.values() for name in names) == sorted(MODELS)
    public = [getattr(models, name) for name in models.__all__]
    modules = {kind for kind in public if isinstance(kind, type) and issubclass(kind, nn.Module)}
    assert modules - set(MODELS.values()) == {models.Site}


@pytest.fixture
def off_a_cpu(monkeypatch):
    """An engine then makes a GPU's programs, without the forms that suit a CPU."""
    monkeypatch.setattr("compjax.sweep.engine._platform", lambda: "gpu")


# Never `long`: the README says that CI lowers them all.
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("family", LOWERED, ids=str)
def test_every_model_and_its_ntk_lower_for_cuda_and_tpu(family, tmp_path, off_a_cpu):
    only = group(family_config(family, tmp_path))
    recipe, state = only.recipe, only.state
    engine = Engine(recipe, Plan(devices=3, chunk=2, block=6))
    common = arguments(only, engine)
    *_, split = recipe.task.splits
    *_, batch = recipe.batcher.examples(split)

    def ntk(params, rest, x):
        return empirical_ntk(
            lambda p, x: recipe.model.module.apply({"params": p, **rest}, x), params, x
        )

    x = recipe.task.inputs(take_rows(batch, slice(2)))
    for program, args, devices in [
        (engine.advance, (*common, STEP, STEP), 3),
        (engine.init, (common[1], {}), 3),
        (engine.evaluate[split], (*common, batch, STEP), 3),
        (compiler.jit(ntk), (state.params, state.model_state, x), 1),
    ]:
        exported = jax.export.export(program, platforms=["cuda", "tpu"])(*args)
        assert (exported.platforms, exported.nr_devices) == (("cuda", "tpu"), devices)
        assert "lapack" not in exported.mlir_module()


@pytest.mark.parametrize("family", HALVED, ids=str)
def test_under_bfloat16_every_model_multiplies_its_weights_in_it(family, tmp_path):
    only = group(family_config(family | {"train.compute_dtype": "bfloat16"}, tmp_path))
    recipe, values = only.recipe, take_rows(as_arrays(only.members), 0)
    step = jax.make_jaxpr(functools.partial(steps.advance, recipe))(
        only.state, values, recipe.shared, STEP, STEP
    )
    # Triangular attention keeps float32 inside, and its products have batch axes.
    products = [
        eqn
        for eqn in equations(step.jaxpr)
        if eqn.primitive.name == "conv_general_dilated"
        or (eqn.primitive.name == "dot_general" and not eqn.params["dimension_numbers"][1][0])
    ]
    assert {str(v.aval.dtype) for eqn in products for v in eqn.invars} == {"bfloat16"}
    assert {str(w.dtype) for w in jax.tree.leaves(only.state.params)} == {"float32"}


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_the_matmul_precision_reaches_every_product(precision, tmp_path, off_a_cpu):
    family = {"model.name": "transformer", "train.matmul_precision": precision}
    only = group(family_config(family, tmp_path))
    engine = Engine(only.recipe, Plan(1, 2, 2))
    text = engine.advance.lower(*arguments(only, engine), STEP, STEP).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {precision == "highest"}
    assert only.record.settings["train.matmul_precision"] == precision


def test_a_gpus_programs_train_the_same_weights(tmp_path, request):
    """A CPU's compiler knows the options too, and refuses one that its XLA has dropped."""
    only = group(family_config({"model.name": "transformer", "optimizer.eps": 1e-3}, tmp_path))

    def trained():
        population = Population(Engine(only.recipe, Plan(1, 2, 2)), only.members[:2])
        population.initialize()
        population.advance(0, 5)
        return population.states[0].params

    expected = trained()
    request.getfixturevalue("off_a_cpu")
    assert_trees_close(trained(), expected, atol=1e-5)


def test_the_options_for_quick_compiling_on_a_gpu_exist(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    options = compiler.quickly()
    assert options
    assert compiler.jit(lambda x: x + 1, compiler_options=options)(1) == 2


def test_members_are_spread_over_devices_that_never_communicate():
    only = group(config({"grid.seed": range(7), "grid.gamma": 0.5}), task=lookup_task())
    population = Population(Engine(only.recipe, Plan(3, 2, 7)), only.members)
    population.initialize()
    for state in population.states:
        shards = state.params["head"]["kernel"].addressable_shards
        assert [(s.device.id, len(s.data)) for s in shards] == [(0, 2), (1, 2), (2, 2)]
    engine = population.engine
    text = engine.advance.lower(*arguments(only, engine), STEP, STEP).compile().as_text()
    assert not any(op in text for op in ("all-reduce", "all-gather", "collective-permute"))
    assert len(population.objectives()) == 7


def compiled_memory(only, plan):
    engine = Engine(only.recipe, plan)
    return engine.advance.lower(*arguments(only, engine), STEP, STEP).compile().memory_analysis()


@pytest.mark.slow
@pytest.mark.compile_bound
def test_the_chosen_chunk_fills_a_stated_budget_but_stays_inside():
    only, budget = group(config(None, "anchor")), 100_000_000
    plan = choose_plan(1000, only.footprint, Hardware("gpu", 1, budget, 0), AUTO)
    memory = compiled_memory(only, plan)
    waiting = (plan.block - plan.per_call) * only.footprint.state
    used = memory.temp_size_in_bytes + memory.argument_size_in_bytes + waiting
    assert budget / 3 < used <= budget


@pytest.mark.slow
@pytest.mark.compile_bound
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
    calls = -(-plan.block // plan.per_call)
    per_device = size.shared + plan.chunk * (size.working(plan.shards) + calls * held)
    assert per_device * (plan.devices if on_cpu else 1) <= memory
    assert 1 <= plan.block <= members
    assert 1 <= plan.devices <= min(devices, members * plan.shards)


def test_a_cpu_follows_its_cache_and_an_accelerator_its_memory():
    size = Footprint(state=10**5, training=2 * 10**5, evaluation=0, shared=0)
    cpu, gpu = (Hardware(platform, 2, 10**10, 10**6) for platform in ("cpu", "gpu"))
    assert choose_plan(1000, size, cpu, AUTO) == Plan(2, 10, 1000)
    assert choose_plan(22, size, cpu, AUTO).chunk == 6  # Two even calls, not 10 and 1.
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
    plan = choose_plan(100, only.footprint, cpu, AUTO)
    assert (plan.chunk, plan.stepwise) == (1, True)
    assert not choose_plan(100, only.footprint, gpu, AUTO).stepwise

    def trained(engine):
        population = Population(engine, only.members)
        population.initialize()
        population.advance(0, 5)
        return population.export(optimizer=True)

    stepwise, looped = Engine(only.recipe, plan), Engine(only.recipe, Plan(1, 1, 1))
    state, values, shared = arguments(only, stepwise)
    assert "while" not in stepwise.advance_once.lower(state, values, None, shared, STEP).as_text()
    assert_trees_close(trained(stepwise), trained(looped))
