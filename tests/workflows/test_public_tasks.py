"""Each loader's files, through the trainer, to a results table."""

import pytest

import compjax
from compjax import InputError
from compjax.cli.main import main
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


@pytest.mark.parametrize(
    "model", ["universal_seq2seq", pytest.param("edge_seq2seq", marks=pytest.mark.slow)]
)
def test_cfq_is_learnt_and_decoded(model, tmp_path):
    data = stand_ins.write_cfq(tmp_path / "cfq", packed=True)
    run, found = medians(tmp_path, "cfq", model, data, **{"task.validation_rows": 0})
    assert found.train_accuracy == 1
    saved, targets = run.predictions(0, "test"), run.task.splits["test"][0]["target"]
    assert saved.row.tolist() == [17, 15, 16]
    right = [(a == b[: len(a)]).all() for a, b in zip(saved.prediction, targets, strict=True)]
    assert saved.accuracy.tolist() == right


def test_cfq_trees_are_learnt(tmp_path):
    data, settings = stand_ins.write_cfq(tmp_path / "cfq"), {"task.validation_rows": 2}
    _, found = medians(tmp_path, "cfq_dependencies", "transformer_tagger", data, **settings)
    assert found.test_accuracy == found.test_token_accuracy == found.test_content_accuracy == 1


@pytest.mark.slow
def test_cogs_reports_its_cases_and_unseen_words(tmp_path, capsys):
    run, found = medians(tmp_path, "cogs_tags", "edge_tagger", stand_ins.write_cogs(tmp_path / "c"))
    assert (
        found.dev_accuracy == found.gen_accuracy_structural == found.gen_accuracy_pp_recursion == 1
    )
    assert found.gen_accuracy_lexical == found.gen_accuracy_prim_to_subj_common
    assert "emu (1)" in capsys.readouterr().err
    assert "emu (1)" in run.write_report().read_text()


def test_a_sequence_too_long_for_memory_is_refused_with_its_size(tmp_path, no_compiling):
    no_compiling()
    data = stand_ins.write_scan(tmp_path / "scan")
    with (tmp_path / "scan/tasks_test_simple.txt").open("a") as file:
        file.write("IN: walk OUT:" + " I_WALK" * 29_997)
    with pytest.raises(InputError, match=r"about [\d,.]+ GB of memory for rows of length 30000"):
        medians(tmp_path, "scan", "edge_seq2seq", data, **{"task.validation_rows": 0})
    assert not (tmp_path / "run").exists()


def test_the_wrong_kind_of_model_and_missing_data_are_the_users_mistakes(
    tmp_path, monkeypatch, capsys
):
    with pytest.raises(InputError, match="an encoder-decoder takes"):
        medians(tmp_path, "cogs_tags", "edge_seq2seq", stand_ins.write_cogs(tmp_path / "cogs"))
    monkeypatch.setenv("COMPJAX_DATA", str(tmp_path))
    assert main(["sweep", "clutrr", f"--out={tmp_path / 'run'}"]) == 2
    assert str(tmp_path / "clutrr/data_db9b8f04.zip") in capsys.readouterr().err
