import numpy as np
import pandas as pd
import pytest

from compjax.presets.fields import to_fields
from compjax.pretrained import load
from compjax.sweep.groups import build_groups
from compjax.sweep.spec import Given, Spec
from experiments import study
from experiments.priming import claims
from experiments.priming import parts as priming
from experiments.retrieval import parts as retrieval

STUDIES = {"priming": priming.PARTS, "retrieval": retrieval.PARTS}


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.compile_bound
def test_the_smoke_scale_runs_and_resumes(name, tmp_path, no_compiling):
    parts, arguments = STUDIES[name], ["--scale=smoke", f"--out={tmp_path}"]
    assert study.main(name, parts, arguments) == 0
    found = pd.read_csv(tmp_path / "claims.csv")
    assert set(found.verdict) == {study.NOT_RUN}
    assert {path.stem for path in tmp_path.glob("*.png")} == set(found.part) == set(parts)
    no_compiling()
    (tmp_path / f"{next(iter(parts))}.csv").unlink()
    assert study.main(name, parts, arguments) == 0
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "claims.csv"), found)


class Traced(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part", "kind", "sizes", "parameters"),
    [
        ("priming", "threshold", "gpt2", (50257, 1024, 1280, 36, 20, 5120), 774_030_080),
        ("retrieval", "whole", "bert", (30522, 512, 384, 6, 12, 1536), 22_565_376),
    ],
)
def test_the_paper_scale_traces(
    name, part, kind, sizes, parameters, checkpoint, monkeypatch, tmp_path
):
    def trace(config, out, task, model, **others):
        names = ("vocab_size", "max_length", "width", "depth", "heads", "mlp_width")
        fields, whole = to_fields(config), model.clone(**dict(zip(names, sizes, strict=True)))
        (group,) = build_groups(Spec.parse(fields, Given(task, whole)))
        raise Traced(group.record.model["parameters"])

    tiny = load(checkpoint(kind))
    monkeypatch.setattr("compjax.pretrained.loading.load", lambda name: tiny)
    monkeypatch.setattr("compjax.instruments.retrieve.workflow.as_collection", lambda name: None)
    for instrument in ("prime", "retrieve"):
        monkeypatch.setattr(f"compjax.instruments.{instrument}.workflow.run_sweep", trace)
    with pytest.raises(Traced, match=str(parameters)):
        STUDIES[name][part].work("paper", tmp_path)


def test_a_correlation_between_keywords_is_none_within_them():
    generator = np.random.default_rng(0)
    words = np.tile(np.arange(12), 5)
    index = pd.MultiIndex.from_arrays([words, np.arange(60)], names=["keyword", "kind"])
    own, noise = generator.normal(size=(2, 60))

    def holds(priming):
        rows = pd.DataFrame({"log10_probability": own - words, "priming": priming}, index)
        return [bool(claim.holds) for claim in claims._probability("", rows)]

    assert holds(words + noise) == [True, False]
    assert holds(words + noise - own) == [True, True]
    assert holds(own - words) == [False, False]
