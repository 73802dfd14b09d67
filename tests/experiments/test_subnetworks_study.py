import pandas as pd
import pytest

from compjax.presets.fields import to_fields, with_values
from compjax.sweep.groups import build_groups
from compjax.sweep.spec import Given, Spec
from experiments import study
from experiments.subnetworks import sweeps
from experiments.subnetworks.parts import PARTS


@pytest.mark.slow
@pytest.mark.compile_bound
def test_the_smoke_scale_runs_and_resumes(tmp_path, no_compiling):
    arguments = ["--scale=smoke", f"--out={tmp_path}", "--part=pp_on_subject", "--part=complexity"]
    assert study.main("subnetworks", PARTS, arguments) == 0
    found = pd.read_csv(tmp_path / "claims.csv")
    assert set(found.verdict) == {study.NOT_RUN}
    assert {path.stem for path in tmp_path.glob("*.png")} == {"pp_on_subject", "complexity"}
    no_compiling()
    assert study.main("subnetworks", PARTS, arguments) == 0
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "claims.csv"), found)


@pytest.mark.slow
def test_the_paper_scale_traces():
    config = sweeps.base("paper", "pp_on_recipient", "logical_form")
    fewer = {f"task.{split}_rows": 1000 for split in ("train", "id", "ood", "scrub")}
    fields = with_values(to_fields(config), fewer)
    (group,) = build_groups(Spec.parse(fields, Given()))
    # Three encoder and three decoder blocks of width 512 have 22.1 million.
    assert 22e6 < group.record.model["parameters"] < 23e6
