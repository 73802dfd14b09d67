import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compjax
from compjax.models import UNet
from compjax.ops.diffusion import Diffusion
from compjax.tasks.concepts import concepts_task, judge, render
from tests.toys import config, random_variables

CLASSES = np.array(list(itertools.product((0, 1), repeat=3)))


def test_shapes_of_a_size_have_equal_areas():
    images = render(CLASSES, np.zeros((8, 2)), 64)
    areas = (images.max(axis=-1) + 1).sum(axis=(1, 2)) / 1.8 / 16
    np.testing.assert_allclose(areas, np.where(CLASSES[:, 2], 28, 64), rtol=0.02)
    np.testing.assert_array_equal(images.sum(axis=(1, 2)).argmax(axis=1), 2 * CLASSES[:, 1])
    top, bottom = (images[:, half].sum(axis=(1, 2, 3)) for half in (slice(32), slice(32, None)))
    np.testing.assert_array_equal(bottom > top + 1, CLASSES[:, 0])


def test_the_judge_accepts_every_rendered_image_but_no_blank_or_noise():
    rng, bits = np.random.default_rng(0), np.repeat(CLASSES, 45, axis=0)
    images = render(bits, rng.integers(-1, 2, (360, 2)), 16, rng.uniform(-0.05, 0.05, (360, 3)))
    found, near = judge(images)
    np.testing.assert_array_equal(found, bits)
    assert near.all()
    assert not judge(np.stack([-np.ones((16, 16, 3)), rng.uniform(-1, 1, (16, 16, 3))]))[1].any()


@pytest.mark.parametrize(("split", "seen"), [("hard", {0, 4, 2, 7}), ("easy", {0, 4, 2, 1})])
def test_the_splits_share_no_class(split, seen):
    rows = concepts_task(split=split, rows_per_cell=2, samples=3).rows
    classes = {name: set(bits @ [4, 2, 1]) for name, (_, bits) in rows.items()}
    assert classes == {"train": seen, "id": seen, "ood": set(range(8)) - seen}
    np.testing.assert_array_equal(judge(rows["train"][0]["image"])[0], rows["train"][1])
    assert not rows["ood"][0]["image"].any()


@pytest.mark.parametrize(
    ("process", "spread"),
    [(Diffusion.ddpm(), 0.01), (Diffusion.ddim(), 0.04)],
    ids=["ddpm", "ddim"],
)
def test_the_ideal_denoiser_of_a_gaussian_samples_it_and_has_the_least_loss(process, spread):
    mean, std = 0.3, 0.15

    def ideal(x, time):
        a = jnp.asarray(process.signal)[jnp.round(time * len(process.signal)).astype(int) - 1][
            :, None
        ]
        clean = mean + jnp.sqrt(a) * std**2 * (x - jnp.sqrt(a) * mean) / (a * std**2 + 1 - a)
        return clean if process.predicts == "clean" else (x - jnp.sqrt(a) * clean) / jnp.sqrt(1 - a)

    samples = jax.jit(lambda key: process.sample(ideal, key, (4000, 1)))(jax.random.key(0))
    assert samples.mean() == pytest.approx(mean, abs=0.01)
    assert samples.std() == pytest.approx(std, abs=spread)

    data, a = np.random.default_rng(0).normal(mean, std, (20_000, 4)), process.signal
    least = std**2 * (1 - a if process.predicts == "clean" else a) / (a * std**2 + 1 - a)
    loss = jax.jit(lambda key: process.loss(ideal, key, data))(jax.random.key(0))
    assert loss.mean() == pytest.approx(least.mean(), rel=0.05)


def test_the_unet_reads_every_input_of_its_own_row():
    model = UNet(width=4, depth=2)
    inputs = jax.tree.map(lambda a: a[:2], concepts_task(size=8, rows_per_cell=1).rows["train"][0])
    variables, apply = random_variables(model, inputs), jax.jit(model.apply)
    outputs = apply(variables, inputs)
    assert outputs.shape == (2, 8, 8, 3)
    for name, value in inputs.items():
        other = apply(variables, inputs | {name: np.stack([value[0], 0.5 * value[1]])})
        assert [np.allclose(*pair) for pair in zip(other, outputs, strict=True)] == [True, False]


@pytest.mark.slow
@pytest.mark.long
def test_the_preset_learns_to_draw_the_classes_that_it_saw(tmp_path):
    settings = {"grid.seed": (0, 1, 2), "grid.gamma": 0.8, "train.steps": 600, "task.samples": 8}
    run = compjax.run_sweep(config(settings, "concepts"), tmp_path)
    assert run.metrics.query("step == 0").id_accuracy.max() == 0
    assert run.results.id_accuracy.median() > 0.9
    assert run.predictions(0, "ood").prediction[0].shape == (16, 16, 3)
    assert len(compjax.analyze(run, members=0).weights)
