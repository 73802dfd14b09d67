import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import NearestNeighbors

import compjax
from compjax import analysis
from compjax.presets.fields import to_fields, with_values
from compjax.sweep.groups import build_groups
from compjax.sweep.spec import Given, Spec
from experiments import study
from experiments.complexity_control.networks import ExpertTransformer, authors_unet, imbalance
from experiments.complexity_control.parts import PARTS
from experiments.complexity_control.retrieval import nearest
from experiments.edge_transformer import stand_ins
from tests.toys import random_variables


@pytest.mark.slow
@pytest.mark.compile_bound
def test_the_smoke_scale_runs_and_resumes(tmp_path, no_compiling):
    arguments = ["--scale=smoke", f"--out={tmp_path}"]
    assert study.main("complexity_control", PARTS, arguments) == 0
    claims = pd.read_csv(tmp_path / "claims.csv")
    assert (set(claims.part), set(claims.verdict)) == (set(PARTS), {study.NOT_RUN})
    assert set(claims.dropna().part) == set(PARTS)
    drawn = {path.stem for path in tmp_path.glob("*.png")}
    assert drawn >= {"phases", "solution_map", "experts", "forecast", "diffusion_samples"}
    no_compiling()
    assert study.main("complexity_control", PARTS, [*arguments, "--part=experts"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "claims.csv"), claims)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "least"),
    [
        ("phases", 33_109_961),
        *((part, 2_732_201) for part in ("solutions", "complexity", "penalties", "retrieval")),
        ("experts", 8_000_000),
        ("scan", 85_000_000),
        ("cogs", 85_000_000),
        ("addition", 2_500_000),
        ("diffusion", 23_000_000),
    ],
)
def test_the_paper_scale_traces(part, least, tmp_path):
    stand_ins.write_cogs(tmp_path)
    data = {"task.data": stand_ins.write_scan(tmp_path, turning=True), "grid.axes": {}}
    changes = {
        "scan": data | {"task.validation_rows": 0},
        "cogs": data,
    } | {name: {"grid.axes": {}} for name in ("solutions", "complexity", "diffusion")}
    config, task, model = next(iter(PARTS[part].planned("paper", tmp_path).values()))
    fields = with_values(to_fields(config), changes.get(part, {}))
    (group,) = build_groups(Spec.parse(fields, Given(task, model)))
    assert least <= group.record.model["parameters"] < 1.5 * least


def test_the_nearest_rows_match_scikit_learn():
    queries, store = np.random.default_rng(0).normal(size=(2, 300, 6)).astype("f")
    expected = NearestNeighbors(n_neighbors=16, metric="cosine").fit(store).kneighbors(queries)[1]
    assert (nearest(queries, store) == expected).mean() > 0.999


def test_each_token_takes_its_two_likeliest_experts():
    model, x = ExpertTransformer(9, 4, 1, 4), np.random.default_rng(0).integers(9, size=(20, 3))
    sites = analysis.activations(model.apply, random_variables(model, x), x, "experts_0/*")
    chances, gates = sites["experts_0/router"], sites["experts_0/gates"]
    top = chances * (chances >= np.sort(chances)[..., 2:3])
    np.testing.assert_allclose(gates, top / top.sum(axis=-1, keepdims=True), atol=1e-6)
    even = np.array([[[0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]]])
    assert imbalance({"a/router": even, "a/gates": even}) == 1
    assert imbalance({"a/router": even[:, :1], "a/gates": even[:, :1]}) == 2


def test_the_authors_unet_draws_weights_and_biases_uniformly():
    x = {"image": np.zeros((1, 4, 4, 3)), "time": np.ones(1), "concepts": np.ones((1, 3, 2))}
    params = compjax.jit(authors_unet(16, 1, 0.8).init)(jax.random.key(0), x)["params"]
    for layer, fan_in in {"middle_again": 9 * 32, "concept_2_in": 1}.items():
        for weights in params[layer].values():
            assert 0.6 < np.abs(weights).max() * fan_in**0.8 <= 1
    assert params["middle_again"]["kernel"].std() * 288**0.8 == pytest.approx(3**-0.5, rel=0.03)
