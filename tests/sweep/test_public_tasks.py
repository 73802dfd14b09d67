"""Each loader's files, through the trainer, to a results table."""

import functools
import shutil

import numpy as np
import pytest

import compjax
from compjax import InputError
from compjax.cli.main import main
from compjax.ops import greedy_decode
from compjax.tasks.translation import Pair, translation_task
from experiments.edge_transformer import stand_ins
from tests.toys import config

SMALL = {
    "model.width": 16,
    "model.depth": 2,
    "model.heads": 2,
    "train.buckets": 1,
    "train.checkpoint_every": 0,
}
LEARN = SMALL | {"train.steps": 300, "eval.every": 300, "grid.seed": (0, 1, 2)}


def medians(tmp_path, task, model, data, **settings):
    chosen = {"task.name": task, "model.name": model, "task.data": data}
    run = compjax.run_sweep(config(LEARN | chosen | settings), tmp_path / "run", report=False)
    return run, run.results.median(numeric_only=True)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["universal_seq2seq", "edge_seq2seq"])
@pytest.mark.long
def test_cfq_is_learnt_and_decoded(model, tmp_path):
    data = stand_ins.write_cfq(tmp_path / "cfq", packed=True)
    settings = {"task.validation_rows": 0, "train.checkpoint_every": 1500}
    if model == "edge_seq2seq":  # It needs more layers and steps to start reading its source.
        settings |= {"model.depth": 3, "grid.gamma": 0.5, "grid.learning_rate": 3e-3}
        settings |= {"train.steps": 1500, "optimizer.schedule": "linear", "optimizer.clip_norm": 1}
    run, found = medians(tmp_path, "cfq", model, data, **settings)
    assert found.train_accuracy == 1
    saved, targets = run.predictions(0, "test"), run.task.splits["test"][0]["target"]
    assert saved.row.tolist() == [17, 15, 16]
    right = (np.stack(saved.prediction) == targets).all(axis=1)
    assert saved.accuracy.tolist() == right.tolist()
    apply = functools.partial(run.model.apply, run.variables(0))
    seen = run.task.splits["train"][0]
    decoded = greedy_decode(apply, seen["source"], seen["target"].shape[1])
    assert (decoded == seen["target"]).all(axis=1).tolist() == run.predictions(
        0, "train"
    ).accuracy.tolist()


@pytest.mark.slow
@pytest.mark.long
def test_cfq_trees_are_learnt(tmp_path):
    data, settings = stand_ins.write_cfq(tmp_path / "cfq"), {"task.validation_rows": 2}
    _, found = medians(tmp_path, "cfq_dependencies", "transformer_tagger", data, **settings)
    assert found.train_accuracy == found.train_token_accuracy == found.train_content_accuracy == 1
    assert found.test_token_accuracy > 0.8


@pytest.mark.slow
@pytest.mark.long
def test_cogs_reports_its_cases_and_unseen_words(tmp_path, capsys):
    run, found = medians(tmp_path, "cogs_tags", "edge_tagger", stand_ins.write_cogs(tmp_path / "c"))
    assert (
        found.dev_accuracy == found.gen_accuracy_structural == found.gen_accuracy_pp_recursion == 1
    )
    assert found.gen_accuracy_lexical == found.gen_accuracy_prim_to_subj_common
    assert "emu (1)" in capsys.readouterr().err
    assert "emu (1)" in run.write_report().read_text()


@pytest.mark.slow
@pytest.mark.compile_bound
def test_a_clutrr_run_has_bare_columns_and_a_report_that_needs_no_data(tmp_path, no_compiling):
    for name in ("db9b8f04", "089907f8"):
        data = stand_ins.write_clutrr(tmp_path / "data", name=name)
    small = {
        "model.width": 8,
        "model.dropout": 0,
        "grid.seed": 0,
        "train.steps": 2,
        "train.buckets": 1,
    }
    run = compjax.run_sweep(
        config(small | {"task.data": data}, "clutrr"), tmp_path / "run", report=False
    )
    saved = run.predictions(0, "test")
    assert run.results.accuracy_k10[0] == saved.accuracy[saved.row.str.startswith("1.10_")].mean()
    assert {"accuracy_k2", "validation_accuracy_k10"} <= set(run.results)

    no_compiling()
    moved = {"task.data": shutil.move(data, str(tmp_path / "moved"))}
    compjax.run_sweep(config(small | moved, "clutrr"), tmp_path / "run", report=False)
    shutil.rmtree(tmp_path / "moved")
    page = compjax.load_run(tmp_path / "run").write_report().read_text()
    assert "Accuracy against chain length" in page
    assert "Attention to each pivot" in page


def test_a_row_too_long_to_pad_the_others_to_is_refused():
    pairs = [Pair("a", "b")] * 10**5 + [Pair("a", "b" * 10**7)]
    with pytest.raises(
        InputError, match=r"'train', row 100000 has length 10000001.* 12,000\.\d GB"
    ):
        translation_task({"train": pairs})


def test_a_sequence_too_long_for_memory_is_refused_with_its_size(tmp_path, no_compiling):
    no_compiling()
    data = stand_ins.write_scan(tmp_path / "scan")
    settings = {"task.validation_rows": 0, "model.depth": 1}
    with (tmp_path / "scan/tasks_test_simple.txt").open("a") as file:
        file.write("IN: walk OUT:" + " I_WALK" * 29_997)
    with pytest.raises(
        InputError, match=r"about [\d,.]+ GB of memory for rows of length 30000 .*'test', row 5"
    ):
        medians(tmp_path, "scan", "edge_seq2seq", data, **settings)
    assert not (tmp_path / "run").exists()


def test_the_wrong_kind_of_model_and_missing_data_are_the_users_mistakes(
    tmp_path, monkeypatch, capsys
):
    with pytest.raises(InputError, match="an encoder-decoder takes"):
        medians(tmp_path, "cogs_tags", "edge_seq2seq", stand_ins.write_cogs(tmp_path / "cogs"))
    with pytest.raises(InputError, match="suits the data: edge_tagger, edge_lexicon_tagger"):
        medians(tmp_path, "cogs_tags", "edge", str(tmp_path / "cogs"))
    monkeypatch.setenv("COMPJAX_DATA", str(tmp_path))
    assert main(["sweep", "clutrr", f"--out={tmp_path / 'run'}"]) == 2
    assert str(tmp_path / "clutrr/data_db9b8f04.zip") in capsys.readouterr().err
