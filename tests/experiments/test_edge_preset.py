import pytest

import compjax
from tests.toys import config


@pytest.mark.slow
def test_the_edge_transformer_fits_unseen_chains_and_beats_its_baseline(tmp_path):
    settings = config({"grid.seed": (0, 1, 2), "train.steps": 1500}, "edge")
    results = compjax.run_sweep(settings, tmp_path).results
    medians = results.groupby("model.name").median(numeric_only=True)
    assert medians.id_accuracy["edge"] > 0.95
    assert medians.ood_accuracy_k5["edge"] > medians.ood_accuracy_k5["relation"] + 0.3
    assert "Accuracy against chain length" in (tmp_path / "report.html").read_text()
