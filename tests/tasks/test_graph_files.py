import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.sparse.csgraph import shortest_path

import compjax
from compjax import InputError
from compjax.models import EdgeTransformer
from compjax.tasks.graph_files import graphs_task
from compjax.tasks.public.clutrr import clutrr_task
from compjax.tasks.rows import take_rows
from experiments.edge_transformer.stand_ins import story, write_clutrr
from tests.toys import random_variables


def row(edges, query, target="t", **more):
    """Each edge is three letters."""
    return {
        "edges": [list(e) for e in edges.split()],
        "query": list(query),
        "target": target,
    } | more


def write(folder, **splits):
    folder.mkdir(exist_ok=True)
    for name, rows in splits.items():
        lines = (each if isinstance(each, str) else json.dumps(each) for each in rows)
        (folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
    return str(folder)


def edges_of(task, split, position):
    edges, names = task.splits[split][0]["edges"][position], task.vocabularies["edges"]
    return {(at[0], names[edges[*at]], at[1]) for at in np.argwhere(edges).tolist()}


ROWS = [
    {"edges": [[7, "is in", 1], [1, "né, à", 3]], "query": [7, 3], "target": "is in"},
    {"edges": [[1, "is in", 2], [0, "is in", 1], [2, 5, 4]], "query": [0, 4], "target": 5},
]
TRIPLES = pd.DataFrame(ROWS).astype({"target": str})
STAR = pd.DataFrame(
    {
        "edges": [[(a, b) for a, _, b in each["edges"]] for each in ROWS],
        "edge_labels": [[str(r) for _, r, _ in each["edges"]] for each in ROWS],
        "query_edge": [tuple(each["query"]) for each in ROWS],
        "query_label": TRIPLES.target,
    }
)
SAVED = {
    "STaR": lambda path: STAR.to_csv(path),
    "CLUTRR": lambda path: (
        STAR.set_axis(["story_edges", "edge_types", "query_edge", "target"], axis=1)
        .assign(query="('Ann', 'Bo')", text_query="")
        .to_csv(path)
    ),
    "triples": lambda path: TRIPLES.rename(columns=str.title).to_csv(path, index=False),
    "Excel's CSV": lambda path: STAR.to_csv(
        path, sep=";", index=False, encoding="cp1252", lineterminator="\r\n"
    ),
    "NumPy's numbers": lambda path: STAR.assign(
        query_edge=[tuple(np.array(pair)) for pair in STAR.query_edge]
    ).to_csv(path),
    "Parquet": lambda path: STAR.to_parquet(path),
    "one JSON array": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "UTF-16": lambda path: path.write_text(
        "\r\n".join(json.dumps(each, ensure_ascii=False) for each in ROWS) + "\r\n\r\n", "utf-16"
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_layout_gives_the_same_rows(form, tmp_path):
    SAVED[form](tmp_path / "train")
    task = graphs_task(data=str(tmp_path))
    assert edges_of(task, "train", 0) == {(0, "is in", 1), (1, "né, à", 2)}
    assert edges_of(task, "train", 1) == {(0, "is in", 1), (1, "is in", 2), (2, "5", 3)}
    graph, labels, hops = task.splits["train"]
    assert (graph["query"].tolist(), hops.tolist()) == ([[0, 2], [0, 3]], [2, 3])
    texts = task.transcript.texts("train")
    assert task.transcript.outputs(labels) == texts.target.tolist() == ["is in", "5"]
    assert texts.input[0] == "7 -is in-> 1, 1 -né, à-> 3; 7 -?-> 3"


def test_hops_are_scipys_shortest_paths_and_no_edge_is_lost(tmp_path):
    rng, rows, expected = np.random.default_rng(0), [], []
    for _ in range(200):
        pairs, (a, b) = rng.integers(7, size=(8, 2)).tolist(), rng.integers(7, size=2).tolist()
        edges = [[i, str(rng.choice(list("pqr"))), j] for i, j in pairs]
        rows.append({"edges": edges, "nodes": list(range(7)), "query": [a, b], "target": "t"})
        joined = np.zeros((7, 7))
        joined[*np.transpose(pairs)] = 1
        lengths = [shortest_path(joined, directed=way)[a, b] for way in (True, False)]
        expected.append(next((k for k in lengths if k < np.inf), -1))
    task = graphs_task(data=write(tmp_path, train=rows), inverse_edges=False)
    graph, _, hops = task.splits["train"]
    assert hops.tolist() == expected
    assert {-1, 0, 3} <= set(expected)
    distinct = [len(set(map(tuple, each["edges"]))) for each in rows]
    assert (graph["edges"] > 0).sum(axis=(1, 2, 3)).tolist() == distinct


def test_edges_get_inverses_only_if_training_reads_one_backwards(tmp_path):
    along, against = row("apb bqc", "ac"), row("apb cqb", "ac")
    task = graphs_task(data=write(tmp_path, train=[along], test=[against]))
    assert task.vocabularies["edges"] == ("none", "p", "q")
    assert "test.jsonl: 1 of 1 rows have a path that goes against an edge" in task.notes[0]
    task = graphs_task(data=write(tmp_path, train=[along, against]))
    assert edges_of(task, "test", 0) == {(0, "p", 1), (1, "p^-1", 0), (2, "q", 1), (1, "q^-1", 2)}
    assert task.transcript.texts("test").path[0] == "p q^-1"


def test_parallel_edges_add_up_and_leave_other_graphs_as_they_were(tmp_path):
    rows = [row("apb bqc", "ac"), row("apb aqb bqc", "ac", "u"), row("bqc aqb apb apb", "ac")]
    task = graphs_task(data=write(tmp_path, train=rows))
    graph = task.splits["train"][0]
    np.testing.assert_array_equal(graph["edges"][1], graph["edges"][2])
    model = EdgeTransformer(**task.sizes, width=8, depth=1, heads=2)
    variables = random_variables(model, graph)
    _, sites = compjax.analysis.with_sites(model.apply)(variables, graph)
    none, p, q = variables["params"]["edges"]["embedding"]
    expected = [[none, p, none], [none, p + q, none]]
    np.testing.assert_allclose(sites["input"][:2, 0], np.array(expected), atol=1e-6)


def test_what_training_lacks_is_noted_and_never_right(tmp_path):
    train = [row("apb", "ab"), row("aqb", "ab", "u")]
    test = [row("apb bzc", "ab"), row("apb", "ab", "new"), row("apb cpd", "ad")]
    task = graphs_task(data=write(tmp_path, train=train, test=test))
    assert edges_of(task, "test", 0) == {(0, "p", 1)}
    for note, words in zip(task.notes, ("lacks (z)", "lacks (new)", "no path"), strict=True):
        assert note.startswith("test.jsonl: 1 of 3 rows")
        assert words in note
    rows = task.splits["test"]
    values = task.evaluate(lambda graph: jax.numpy.full((3, 2), -5.0), rows, None)
    assert np.isfinite(values["loss"]).all()
    assert task.summarize(values, rows) == {"accuracy_no_path": 1, "accuracy_k1": 0.5}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row("apb", "az"), "the query names 'z', which is in no edge"),
        (row("ab", "ab"), "edges needs triples"),
        (row("apb", "abc"), "query needs two nodes"),
        (row("apb", "ab", None), "there is no target"),
        (row("apb", "ab", ["t"]), r"target holds \['t'\]"),
        (row("apb", "ab", hops="far"), "hops must be a whole number"),
        (row("ab", "ab", edge_labels=["p", "q"]), "edges has 1 entries but edge_labels has 2"),
        (row("", "ab") | {"edges": [["a", None, "b"]]}, "edges holds None"),
        (row("", "ab") | {"edges": "[print()]"}, "edges must be a literal"),
        ({"edges": [], "answer": "t"}, "there is no query among edges, answer"),
        ('{"edges": [["a", "p"', "not one whole JSON object"),
    ],
)
def test_a_bad_row_is_named(bad, message, tmp_path):
    with pytest.raises(InputError, match=rf"train\.jsonl, row 3\b.*{message}"):
        graphs_task(data=write(tmp_path, train=[row("apb", "ab"), "", bad]))


def test_many_relations_fit_and_a_graph_too_large_is_named(tmp_path):
    rows = [{"edges": [[0, f"r{i:03}", 1]], "query": [0, 1], "target": i} for i in range(300)]
    task = graphs_task(data=write(tmp_path, train=rows))
    assert task.splits["train"][0]["edges"][:, 0, 1].tolist() == list(range(1, 301))
    huge = rows[0] | {"nodes": list(range(100_000))}
    with pytest.raises(InputError, match=r"split 'test', row 2 .* GB"):
        graphs_task(data=write(tmp_path, test=[rows[0], huge]))


def test_clutrrs_files_give_its_loaders_graphs(tmp_path):
    rows = [story(2), story(4, "sister"), story(3) | {"task_name": "task_1.5"}]
    files = {"1.2_train.csv": rows, "1.2_test.csv": rows}
    public = clutrr_task(data=write_clutrr(tmp_path / "zip", files), validation_set="db9b8f04")
    pd.DataFrame(rows).to_csv(tmp_path / "train.csv", index=False)
    own = graphs_task(data=str(tmp_path))
    assert all(edges_of(own, "train", i) == edges_of(public, "train", i) for i in range(3))
    assert own.splits["train"][2].tolist() == public.splits["train"][2].tolist() == [2, 4, 5]


def test_new_rows_are_read_as_the_splits_are(tmp_path):
    task = graphs_task(data=write(tmp_path, train=ROWS))
    bare = [{key: each[key] for key in ("edges", "query")} for each in ROWS]
    for rows in (tmp_path / "train.jsonl", STAR, bare, list(map(json.dumps, bare))):
        questions = task.transcript.questions(rows)
        jax.tree.map(np.testing.assert_array_equal, questions.inputs, task.splits["train"][0])
        assert questions.texts.index.tolist() == [1, 2]
        assert ("target" in questions.texts) != isinstance(rows, list)
    first = take_rows(task.splits["train"][0], slice(1))
    assert task.transcript.questions(bare[0]).inputs["query"].tolist() == first["query"].tolist()
    with pytest.raises(InputError, match="the new rows, row 2 must be a dict"):
        task.transcript.questions([bare[0], "a p b"])


def test_the_audit_reads_paths_and_finds_a_leak_under_other_names(tmp_path):
    train = [row("apb bqc", "ac"), row("aqb bqc", "ac")]
    task = graphs_task(
        data=write(tmp_path, train=train, test=[row("yqz xpy", "xz"), row("aqb bpc", "ac")])
    )
    queries = compjax.exposure.audit_task(task, "test").queries
    assert queries.seen_in_train.tolist() == [True, False]
    assert queries.first_unseen.tolist() == ["", "q p"]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["graphs", "graphs_edge"])
def test_a_sweep_learns_a_rule_that_needs_direction_and_parallel_edges(preset, tmp_path):
    kinds = {"p": "apb", "q": "aqb", "back p": "bpa", "back q": "bqa", "both": "apb aqb"}
    train = [row(edges, "ab", target) for target, edges in kinds.items()]
    train += [row("apa bpb", "ab", "apart")]
    test = [row("xqy xpy", "xy", "both"), row("ypy xpx", "xy", "apart"), row("yqx", "xy", "new")]
    config = compjax.get_config(preset)
    config.task.data = write(tmp_path / "data", train=train, test=test)
    if preset == "graphs_edge":
        config.model.update(width=16, depth=1, dropout=0.0)
    config.grid.seed, config.train.steps = (0,), 200
    run = compjax.run_sweep(config, tmp_path / "run", progress=False)
    (found,) = run.results.itertuples()
    assert (found.train_accuracy, found.test_accuracy_no_path, found.test_accuracy_k1) == (
        1,
        1,
        0.5,
    )
    assert preset == "graphs" or "no path" in (tmp_path / "run/pivots.json").read_text()
    queries = compjax.audit_run(run, save=False).queries
    assert (queries.row.tolist(), queries.score.tolist()) == ([1, 2, 3], [1, 1, 0])
    new = [row("kqm", "mk", None), row("kpm kqm mpn", "km", None), row("kpm", "km", None)]
    assert run.member(0).answer(new).output[[0, 2]].tolist() == ["back q", "p"]
    wrong = run.predictions(split="test").iloc[0]
    assert (wrong.input, wrong.target, wrong.output) == ("y -q-> x; x -?-> y", "new", "back q")
