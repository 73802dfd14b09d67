"""What the `anchor` preset claims."""

import pytest

import compjax
from tests.toys import config


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 15), marks=pytest.mark.long)], ids=["preset", "fresh"]
)
def test_the_preset_shows_all_three_phases(tmp_path, seeds):
    run = compjax.run_sweep(config({"grid.seed": seeds}, "anchor"), tmp_path, report=False)
    medians = run.results.groupby(["gamma", "weight_decay"]).median(numeric_only=True)
    phases = medians.id_accuracy.combine(medians.ood_accuracy, run.task.phases.classify)
    assert [phases[0.3, 0.01], phases[0.5, 0.01], phases[0.8, 1.0]] == [1, 2, 3]
    assert medians.train_accuracy.min() > 0.98

    weights = compjax.analyze(run, steps=-1, progress=False).weights.merge(
        run.results[["member", "phase"]]
    )
    ranks = weights.groupby(["phase", "parameter"]).stable_rank.median()
    assert (ranks[3] < ranks[1]).all()
    assert ranks[3].mean() < 0.6 * ranks[1].mean()
