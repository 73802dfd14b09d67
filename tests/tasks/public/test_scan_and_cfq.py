import json
import tracemalloc

import pytest

from compjax import InputError
from compjax.tasks.public.cfq import cfq_dependencies_task, cfq_task
from compjax.tasks.public.scan import scan_task
from experiments.edge_transformer.stand_ins import write_cfq, write_scan


def text(task, split, side, row):
    return " ".join(task.vocabularies["tokens"][i] for i in task.splits[split][0][side][row] if i)


def test_scan_as_windows_saves_it_and_with_a_bad_row(tmp_path):
    data, path = write_scan(tmp_path), tmp_path / "tasks_train_simple.txt"
    task = scan_task(data=data, validation_rows=2)
    assert text(task, "test", "source", 2) == "jump twice [EOS]"
    assert text(task, "test", "target", 2) == "I_JUMP I_JUMP [EOS]"
    assert sorted(task.row_ids["train"] + task.row_ids["validation"]) == [*range(1, 11)]
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert scan_task(data=data, validation_rows=2).fingerprint == task.fingerprint
    with pytest.raises(InputError, match="validation_rows must be from 0 to 9, not 500"):
        scan_task(data=data)
    path.write_text("IN: walk OUT: I_WALK\nIN: run OUT:")
    with pytest.raises(InputError, match=r"tasks_train_simple\.txt, row 2: write it as"):
        scan_task(data=data)


@pytest.mark.parametrize(
    ("split", "rows"),
    [
        ("simple", (16_728, 4182)),
        ("length", (16_990, 3920)),
        ("addprim_jump", (14_670, 7706)),
        ("addprim_turn_left", (21_890, 1208)),
        ("mcd1", (8365, 1045)),
        ("mcd2", (8365, 1045)),
    ],
)
def test_the_published_scan_splits(public_data, split, rows):
    task = scan_task(split=split)
    assert (task.size("train") + task.size("validation"), task.size("test")) == rows
    assert task.sizes == {"vocab_size": 3 + 13 + 6, "max_length": (9 + 1) + (48 + 1)}
    sources = [set(map(bytes, task.splits[s][0]["source"])) for s in ("train", "validation")]
    assert not sources[0] & sources[1]


def test_turn_left_is_trained_only_alone_and_a_smaller_training_set_is_nested(tmp_path):
    options = {"split": "addprim_turn_left", "validation_rows": 0}
    task = scan_task(data=write_scan(tmp_path, turning=True), **options)
    commands = [text(task, "train", "source", row) for row in range(task.size("train"))]
    assert [command for command in commands if "turn" in command] == ["turn left [EOS]"]
    assert (task.size("test"), text(task, "test", "source", 0)) == (1, "turn left twice [EOS]")
    few, more = (scan_task(data=str(tmp_path), train_rows=n, **options).row_ids for n in (3, 9))
    assert (len(few["train"]), len(more["train"])) == (3, 9)
    assert set(few["train"]) < set(more["train"]) < set(task.row_ids["train"])
    with pytest.raises(InputError, match="train_rows must be from 1 to 15"):
        scan_task(data=str(tmp_path), train_rows=16, **options)
    with pytest.raises(InputError, match="alone and in longer commands"):
        scan_task(data=write_scan(tmp_path), **options)


def test_cfq_packed_or_not(tmp_path):
    options = {"validation_rows": 2, "longest_train_output": 8}
    task = cfq_task(data=write_cfq(tmp_path / "a"), **options)
    assert cfq_task(data=write_cfq(tmp_path / "b", True), **options).fingerprint == task.fingerprint
    assert [task.size(split) for split in task.splits] == [9, 2, 2, 3]
    assert task.row_ids["test"] == [17, 15, 16]
    assert text(task, "test", "source", 1) == "did m2 direct m0 [EOS]"
    assert text(task, "test", "target", 1) == "select count(*) where { m2 ns:film.direct m0 } [EOS]"
    assert task.notes[0].startswith("1 of the 12 training rows are left out")


def test_cfq_is_streamed(tmp_path):
    data, path = write_cfq(tmp_path), tmp_path / "dataset.json"
    entries = [entry | {"ruleTree": ["x" * 1000] * 10} for entry in json.loads(path.read_text())]
    path.write_text(json.dumps(entries * 100), encoding="utf-8-sig")
    tracemalloc.start()
    try:
        cfq_task(data=data, validation_rows=0)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


def test_cfq_trees(tmp_path):
    task = cfq_dependencies_task(data=write_cfq(tmp_path, True), validation_rows=0)
    tokens, labels, _ = task.splits["test"]
    assert [task.vocabularies["tokens"][i] for i in tokens[1]] == ["Did", "M2", "direct", "M0"]
    assert labels["parent"][1].tolist() == [2, 2, 2, 2]
    assert [task.vocabularies["arc"][i] for i in labels["arc"][1]] == [
        "aux",
        "nsubj",
        "root",
        "obj",
    ]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("cfq.tar.gz", lambda b: b[: len(b) // 2], r"cfq\.tar\.gz is truncated"),
        ("dataset.json", lambda b: b[:-20], r"dataset\.json is truncated"),
        ("dataset.json", lambda b: b.replace(b"sparql", b"", 1), "row 0: .* no text in sparql"),
        ("splits/mcd1.json", lambda b: b.replace(b"17", b"18"), "position 18, which is past"),
        ("splits/mcd1.json", lambda b: b.replace(b"dev", b""), r"mcd1\.json must have devIdxs"),
        ("parsed-CFQ-corpus.conllu", lambda b: b[:-6], "conllu, row 107: it has 8 tab"),
        ("parsed-CFQ-corpus.conllu", lambda b: b.replace(b"\t0\t", b"\t9\t"), "row 4: its HEAD"),
        ("parsed-CFQ-corpus.conllu", lambda b: b.replace(b"\t0\t", b"\t1\t"), "row 2: .* a cycle"),
        ("parsed-CFQ-corpus.conllu", lambda b: b.replace(b"M1", b"\xe9"), "row 11: .* not UTF-8"),
        ("splits/mcd1.json", lambda b: b.replace(b"17", b"3"), "position 3 more than once"),
    ],
)
def test_damaged_cfq_files(file, damage, message, tmp_path):
    data, path = write_cfq(tmp_path, packed=file.endswith("gz")), tmp_path / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        (cfq_dependencies_task if file.endswith("conllu") else cfq_task)(data=data)
