import numpy as np
import pandas as pd
import pytest

from compjax.presets.fields import to_fields, with_values
from compjax.sweep.groups import build_groups
from compjax.sweep.spec import Given, Spec
from experiments import study
from experiments.kernel_theory.images import NAMES
from experiments.kernel_theory.parts import PARTS
from experiments.kernel_theory.stand_ins import write_images

pytestmark = pytest.mark.slow


def run(out, *arguments, scale="smoke"):
    return study.main("kernel_theory", PARTS, [f"--scale={scale}", f"--out={out}", *arguments])


@pytest.mark.compile_bound
def test_the_smoke_scale_runs_a_part_at_a_time_and_resumes(tmp_path, no_compiling, capsys):
    assert run(tmp_path, "--part=leak") == 0
    assert set(pd.read_csv(tmp_path / "claims.csv").dropna().part) == {"leak"}
    assert run(tmp_path) == 0
    claims = pd.read_csv(tmp_path / "claims.csv")
    assert (set(claims.part), set(claims.verdict)) == (set(PARTS), {study.NOT_RUN})
    assert {path.stem for path in tmp_path.glob("*.png")} == set(PARTS)

    no_compiling()
    capsys.readouterr()
    assert run(tmp_path, "--part=regimes") == 0
    assert "Measuring" not in capsys.readouterr().err
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "claims.csv"), claims)


@pytest.mark.long
def test_the_parts_without_images_reproduce_their_claims(tmp_path):
    assert run(tmp_path, *(f"--part={p}" for p in PARTS if p not in NAMES), scale="cpu") == 0
    assert set(pd.read_csv(tmp_path / "claims.csv").dropna().verdict) == {"reproduced"}


@pytest.mark.parametrize(
    ("part", "layer", "shape"),
    [
        ("regimes", "layer_0", (8, 10_000)),
        ("convnet", "dense_1", (512, 1024)),
        ("resnet", "head", (128, 1)),
        ("vit", "head", (256, 1)),
    ],
)
def test_the_paper_scale_traces(part, layer, shape, tmp_path):
    data = {"task.data": write_images(tmp_path), "task.train_rows": 256, "task.rows_per_cell": 1}
    for config in PARTS[part].sweeps("paper", tmp_path).values():
        fields = with_values(to_fields(config), data if part in NAMES else {})
        fields["grid"]["axes"] = {path: v[-1:] for path, v in fields["grid"]["axes"].items()}
        (group,) = build_groups(Spec.parse(fields, Given()))
        assert group.state.params[layer]["kernel"].shape == shape


@pytest.mark.long
def test_the_benchmarks_baselines_compute_the_same_kernel():
    pytest.importorskip("torch")
    from experiments.benchmarks import kernel_speed

    for model, x in kernel_speed.cases().values():
        ways = kernel_speed.kernels(model, x[:3])
        ours, *others = (np.asarray(way()) for way in ways.values())
        np.testing.assert_allclose(others, [ours] * 3, rtol=2e-3)
