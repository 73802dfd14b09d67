import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compjax.priming import ignore_topk
from compjax.priming.updates import mitigated


@given(st.integers(0, 2**31), st.floats(0, 1), st.booleans())
def test_ignore_topk_undoes_exactly_the_largest_of_each_tensor(seed, share, tied):
    generator = np.random.default_rng(seed)
    before = {"a": np.zeros((7, 5)), "b": np.ones(9)}
    changes = {
        name: (1 + generator.random(x.shape)) * generator.choice([-1, 1], x.shape)
        for name, x in before.items()
    }
    changes = {name: np.sign(c) if tied else c for name, c in changes.items()}
    after = {name: before[name] + changes[name] for name in before}
    for name, kept in ignore_topk(before, after, share).items():
        undone, sizes = kept == before[name], abs(changes[name])
        assert undone.sum() == round(share * kept.size)
        assert (kept[~undone] == after[name][~undone]).all()
        assert sizes[undone].min(initial=2) >= sizes[~undone].max(initial=1)


def test_the_controls_match_ignore_topk_in_count_and_in_norm():
    before, after = ({"w": np.random.default_rng(i).normal(size=50_000)} for i in (0, 1))
    changes = {name: x["w"] - before["w"] for name, x in mitigated(before, after, 0.08, 0)}
    assert (changes["random"] == 0).mean() == pytest.approx(0.08, abs=0.005)
    norms = {name: np.linalg.norm(change) for name, change in changes.items()}
    assert norms["shrunk"] == pytest.approx(norms["ignore_topk"])
    assert norms["random"] > 1.1 * norms["ignore_topk"]
    assert np.corrcoef(changes["shrunk"], after["w"] - before["w"])[0, 1] == pytest.approx(1)
