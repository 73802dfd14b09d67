"""The three sweeps on a user's files give those files' text, and answer as they were scored."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import compjax
from compjax.cli.main import main
from tests.toys import config

pytestmark = [pytest.mark.slow, pytest.mark.compile_bound]

SMALL = {"grid.seed": 0, "grid.gamma": 0.5, "grid.weight_decay": 0.0, "train.steps": 20}
SMALL |= {"model.width": 8, "model.depth": 1, "train.buckets": 1, "task.data": "data"}


def sequences(rng, count):
    rows = [rng.choice(["<b>", "été", "go"], 2).tolist() for _ in range(count)]
    return "".join(f"{' '.join(row)}\t{row[1]} {row[0]}\n" for row in rows), [
        f"{b} {a}" for a, b in rows
    ]


def graphs(rng, count):
    rows = [
        {"edges": [["a", f"r{i}", "b"], ["b", f"r{j}", "c"]], "query": ["a", "c"]}
        | {"target": f"r{(i + j) % 3}"}
        for i, j in rng.integers(3, size=(count, 2))
    ]
    return "\n".join(map(json.dumps, rows)), [row["target"] for row in rows]


def table(rng, count):
    rows = pd.DataFrame({"size": rng.random(count).round(3), "kind": rng.choice([*"ab"], count)})
    rows["price"] = (rows["size"] * 100 + 7.25).round(2)
    return rows.to_csv(index=False), [f"{price:g}" for price in rows.price]


@pytest.mark.usefixtures("undrawn")
@pytest.mark.filterwarnings("ignore:size is outside its training range")
@pytest.mark.parametrize(
    ("write", "suffix", "settings"),
    [
        (sequences, "tsv", {}),
        (graphs, "jsonl", {"model.width": None}),
        (table, "csv", {"task.target": "price"}),
    ],
    ids=["sequences", "graphs", "table"],
)
def test_a_sweep_reads_as_text_and_answers(write, suffix, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "data").mkdir()
    for split, count in [("train", 60), ("test", 12)]:
        text, targets = write(np.random.default_rng(count), count)
        (data / f"{split}.{suffix}").write_text(text, "utf-8")
    compjax.run_sweep(config(SMALL | settings, write.__name__), "run", progress=False, report=False)

    monkeypatch.chdir(tmp_path.parent)
    arguments = [
        "answer",
        str(tmp_path / "run"),
        str(shutil.copy(data / f"test.{suffix}", tmp_path)),
    ]
    assert main([*arguments, "--out", str(tmp_path / "answers.csv")]) == 0
    answers = pd.read_csv(tmp_path / "answers.csv", dtype=str, keep_default_na=False)
    shutil.rmtree(data)
    assert main(arguments) == 2

    run = compjax.load_run(tmp_path / "run")
    saved = run.predictions(0, "test")
    assert (saved.accuracy if "accuracy" in saved else -saved.mse).is_monotonic_increasing
    assert "<h2>Answers</h2>" in run.write_report().read_text("utf-8")
    saved = saved.sort_index()
    assert saved.target.tolist() == targets
    assert answers.input.tolist() == saved.input.tolist()
    assert answers.row.astype(int).tolist() == saved.row.tolist()
    if write is table:
        np.testing.assert_allclose(answers.output.astype(float), saved.output.astype(float), 1e-4)
    else:
        assert answers.output.tolist() == saved.output.tolist()
        assert (saved.output == saved.target).tolist() == saved.accuracy.tolist()
