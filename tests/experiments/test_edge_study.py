import pandas as pd
import pytest

import compjax
from compjax.presets.fields import to_fields, with_values
from compjax.sweep.groups import build_groups
from compjax.sweep.spec import Given, Spec
from experiments import study
from experiments.edge_transformer import stand_ins
from experiments.edge_transformer.parts import PARTS


def run(out, *arguments, scale="smoke"):
    return study.main("edge_transformer", PARTS, [f"--scale={scale}", f"--out={out}", *arguments])


@pytest.mark.slow
@pytest.mark.compile_bound
def test_the_smoke_scale_runs_a_part_at_a_time_and_resumes(tmp_path, capsys, no_compiling):
    assert run(tmp_path, "--part=scan") == 0
    assert set(pd.read_csv(tmp_path / "claims.csv").dropna().part) == {"scan"}
    assert run(tmp_path) == 0
    claims = pd.read_csv(tmp_path / "claims.csv")
    assert list(claims.columns[:3]) == ["claim", "measured", "verdict"]
    assert (set(claims.part), set(claims.verdict)) == (set(PARTS), {study.NOT_RUN})
    assert set(claims.part[claims.measured.isna()]) == {"cfq", "scan_search"}
    figures = {path.stem for path in tmp_path.glob("*.png")}
    assert figures == {"clutrr_lengths", "clutrr_pivots", "cogs_cases", "lexicon_cases"}

    no_compiling()
    assert run(tmp_path, "--part=cogs") == 0
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "claims.csv"), claims)
    assert run(tmp_path, scale="cpu") == 2
    assert "holds the smoke scale" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("part", [name for name, part in PARTS.items() if "paper" in part.scales])
def test_the_paper_scale_traces(part, tmp_path):
    stand_ins.write_clutrr(tmp_path)
    stand_ins.write_clutrr(tmp_path, name="089907f8")
    stand_ins.write_cogs(tmp_path)
    stand_ins.write_scan(tmp_path, "mcd2")
    data = {"task.data": stand_ins.write_cfq(tmp_path), "train.buckets": 1}
    data |= {"task.validation_rows": 0} if part in ("scan", "cfq") else {}
    widths = []
    for config, task, _ in PARTS[part].planned("paper", tmp_path).values():
        fields = with_values(to_fields(config), data)
        if "task.split" in fields["grid"]["axes"]:
            fields["grid"]["axes"]["task.split"] = ("mcd2",)
        group, *_ = build_groups(Spec.parse(fields, Given(task)))
        params = group.state.params
        widths.append(params.get("tokens", params.get("edges"))["embedding"].shape[1])
    published = {"clutrr": [200] * 4, "cogs": [64], "cfq": [256, 64]}
    published |= {"scan": [256] * 2, "cogs_forms": [256] * 2}
    assert widths == published.get(part, [compjax.get_config("clutrr").model.width])


def test_missing_data_stops_the_study_before_any_part(tmp_path, monkeypatch, capsys, no_compiling):
    no_compiling()
    monkeypatch.setenv("COMPJAX_DATA", str(tmp_path))
    assert run(tmp_path / "out", scale="cpu") == 2
    assert "data_db9b8f04.zip does not exist" in capsys.readouterr().err
