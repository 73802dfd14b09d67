import pytest

import compjax
from tests.toys import config


@pytest.mark.slow
@pytest.mark.long
def test_the_edge_transformer_fits_unseen_chains_and_beats_its_baseline(tmp_path):
    settings = config({"grid.seed": (0, 1, 2), "train.steps": 1500}, "edge")
    results = compjax.run_sweep(settings, tmp_path).results
    medians = results.groupby("model.name").median(numeric_only=True)
    assert medians.id_accuracy["edge"] > 0.95
    assert medians.ood_accuracy_k5["edge"] > medians.ood_accuracy_k5["relation"] + 0.3
    assert "Accuracy against chain length" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "metric", "floor"),
    [("clutrr", "accuracy_k10", 0.9), ("cogs_tags", "gen_accuracy", 0.874)],
)
@pytest.mark.long
def test_a_preset_on_published_data(public_data, preset, metric, floor, tmp_path):
    results = compjax.run_sweep(compjax.get_config(preset), tmp_path).results
    assert results[metric].median() >= floor
