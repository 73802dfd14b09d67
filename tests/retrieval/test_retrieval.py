import json
import math
import re
from collections import Counter

import jax
import numpy as np
import pandas as pd
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_softmax

import compjax
from compjax import InputError
from compjax.cli.main import main
from compjax.pretrained import load
from compjax.priming.texts import filler_texts
from compjax.retrieval import Collection, evaluate, read_collection, structural_triplets
from compjax.retrieval.lexical import bm25
from compjax.retrieval.metrics import drop_interval, ndcg
from tests.pretrained.references import bert_states, unit

DOCUMENTS = {f"d{i}": text for i, text in enumerate(filler_texts("training")[:20])}
QUERIES = {f"q{i}": " ".join(DOCUMENTS[f"d{i}"].split()[1:5]) for i in range(6)}
JUDGMENTS = {f"q{i}": {f"d{i}": 2, f"d{i + 1}": 1, f"d{i + 7}": 1, "d19": 0} for i in range(6)}
COLLECTION = Collection(DOCUMENTS, QUERIES, JUDGMENTS)


def trec(judgments, scores):
    """By query, from `trec_eval`. `scores` is queries by documents."""
    run = {
        q: dict(zip(DOCUMENTS, map(float, row), strict=True))
        for q, row in zip(QUERIES, scores, strict=True)
    }
    found = pytrec_eval.RelevanceEvaluator(judgments, {"ndcg_cut.10"}).evaluate(run)
    return [found[query]["ndcg_cut_10"] for query in QUERIES]


def all_bm25(queries, documents):
    return np.hstack([scores for _, scores in bm25(queries, documents)])


@pytest.fixture
def beir(tmp_path):
    folder = tmp_path / "beir"
    (folder / "qrels").mkdir(parents=True)
    halves = {key: text.split(" ", 1) for key, text in DOCUMENTS.items()}
    files = {
        "corpus.jsonl": [
            json.dumps({"_id": k, "title": a, "text": b}) for k, (a, b) in halves.items()
        ],
        "queries.jsonl": [
            json.dumps({"_id": k, "text": t}) for k, t in (QUERIES | {"x": "y"}).items()
        ],
        "qrels/test.tsv": ["query-id\tcorpus-id\tscore"]
        + [f"{q}\t{d}\t{grade}" for q, grades in JUDGMENTS.items() for d, grade in grades.items()],
    }
    for name, lines in files.items():
        (folder / name).write_text("\r\n".join(lines) + "\r\n", "utf-8-sig")
    return folder


@given(
    st.permutations(range(25)), st.dictionaries(st.integers(0, 29), st.integers(0, 3), min_size=1)
)
def test_ndcg_is_that_of_trec_eval(order, grades):
    ranking, grades = list(map(str, order)), {str(d): grade for d, grade in grades.items()}
    run = {"q": {document: float(-rank) for rank, document in enumerate(ranking)}}
    expected = pytrec_eval.RelevanceEvaluator({"q": grades}, {"ndcg_cut.10"}).evaluate(run)
    assert ndcg(ranking, grades) == pytest.approx(expected["q"]["ndcg_cut_10"])


def test_bm25_follows_its_formula_and_ties_on_swapped_words():
    documents = ["The dog bit the man", "the man bit the dog!", "", "a dog, a cat and 2 mice"]
    words = [re.findall("[a-z0-9]+", text.lower()) for text in documents]
    mean = sum(map(len, words)) / 4

    def term(word, own):
        df, tf = sum(word in w for w in words), Counter(own)[word]
        return (
            math.log(1 + (4.5 - df) / (df + 0.5))
            * tf
            * 2.2
            / (tf + 1.2 * (0.25 + 0.75 * len(own) / mean))
        )

    (scores,) = all_bm25(["The the dog 2 zebra"], documents)
    np.testing.assert_allclose(
        scores, [sum(term(w, own) for w in ("the", "the", "dog", "2")) for own in words]
    )
    assert scores[0] == scores[1]


def test_bm25_on_cranfield(public_data):
    found = read_collection("cranfield")
    assert (len(found.documents), len(found.judged), found.notes) == (
        1400,
        225,
        ["Empty documents: 2."],
    )
    assert read_collection(public_data / "cranfield") == found
    ids = np.array(list(found.documents))
    scores = all_bm25(list(found.queries.values()), list(found.documents.values()))
    rankings = ids[np.argsort(-scores, kind="stable")]
    each = [ndcg(r, found.judgments[q]) for q, r in zip(found.queries, rankings, strict=True)]
    assert np.mean(each) == pytest.approx(0.349, abs=5e-4)


def test_the_interval_of_a_drop_is_paired():
    generator = np.random.default_rng(0)
    first = generator.random(200)
    second = 0.9 * first + 0.02 * generator.normal(size=200)
    expected = stats.bootstrap(
        (first, second),
        lambda a, b, axis: 1 - b.mean(axis) / a.mean(axis),
        paired=True,
        method="percentile",
        random_state=1,
    ).confidence_interval
    drop, *ends = drop_interval(first, second)
    assert drop == pytest.approx(1 - second.mean() / first.mean())
    np.testing.assert_allclose(ends, expected, atol=5e-4)


def test_rankings_are_those_of_numpy_and_trec_eval(checkpoint):
    encoder = load(checkpoint("bert"))
    queries, documents = (
        [bert_states(checkpoint("bert"), row[row >= 0]) for row in encoder.tokenize(texts.values())]
        for texts in (QUERIES, DOCUMENTS)
    )
    expected = {
        "cosine": [[unit(q.mean(0)) @ unit(d.mean(0)) for d in documents] for q in queries],
        "maxsim": [[(unit(q) @ unit(d).T).max(1).sum() for d in documents] for q in queries],
    }
    found = evaluate(encoder, COLLECTION, maxsim=True)
    for scoring, scores in expected.items():
        own = found.queries[found.queries.scoring == scoring]
        np.testing.assert_allclose(own.ndcg, trec(JUDGMENTS, scores))
    assert found.scores.scoring.tolist() == ["bm25", "cosine", "maxsim"]


def test_a_query_that_is_also_a_document_is_not_its_own_answer(checkpoint):
    own = Collection({"a": "old bridge", "b": "old road"}, {"a": "old bridge"}, {"a": {"b": 1}})
    assert evaluate(checkpoint("bert"), own).scores.ndcg.tolist() == [1, 1]


def test_edits_keep_the_words_and_vocabularies_are_apart():
    def words(texts):
        return Counter(re.findall("[a-z]+", " ".join(texts).lower()))

    train, test = structural_triplets(2000), structural_triplets(400, "test")
    assert set(train.kind.value_counts()) == {500}
    assert ((train.anchor != train.edit) & (train.anchor != train.paraphrase)).all()
    for row in train.query("kind in ('roles', 'modifiers')").itertuples():
        assert words([row.anchor]) == words([row.edit])
    negated = train.query("kind == 'negation'").iloc[:, 1:4].map(lambda text: " not " in text)
    assert ((negated.anchor == negated.paraphrase) & (negated.anchor != negated.edit)).all()
    assert negated.anchor.mean() == pytest.approx(0.5, abs=0.06)
    shared = words(train.anchor).keys() & words(test.anchor).keys()
    grammar = "the was by did not they and on at in of to top front behind above below left right"
    assert shared == {*grammar.split(), "underneath"}


@pytest.mark.slow
def test_tuning_scores_each_member_as_it_would_be_scored_alone(
    checkpoint, tmp_path, monkeypatch, no_compiling
):
    encoder, triplets = load(checkpoint("bert")), structural_triplets(8)
    config = compjax.get_config("retrieval")
    config.grid.update(seed=0, learning_rate=3e-2, scalars={"share": (0, 1)})
    config.train.update(steps=6, batch_size=8)
    options = {"triplets": triplets, "test_triplets": triplets, "config": config, "progress": False}
    found = compjax.tune_retriever(encoder, COLLECTION, tmp_path, **options)

    anchors, paraphrases, edits, unrelated = map(encoder.embed, triplets.iloc[:, 1:].T.to_numpy())
    for member, negatives in enumerate((unrelated, edits)):
        tuned = encoder.replace(params=found.run.params(member))
        moved = jax.tree.map(lambda a, b: bool((a != b).any()), tuned.params, encoder.params)
        assert [name for name, layer in moved.items() if any(jax.tree.leaves(layer))] == ["block_1"]
        alone = evaluate(tuned, COLLECTION).queries.query("scoring == 'cosine'")
        np.testing.assert_allclose(found.queries[found.queries.member == member].ndcg, alone.ndcg)
        a, e = tuned.embed(triplets.anchor), tuned.embed(triplets.edit)
        own = found.edits[(found.edits.member == member) & (found.edits.scoring == "cosine")]
        np.testing.assert_allclose(own.edit, (a * e).sum(1).reshape(2, 4).mean(0), atol=1e-5)

        task, tokens = found.run.task, encoder.tokenize(triplets.iloc[:, 1:].to_numpy().ravel())
        context = compjax.tasks.task.Context(None, 0, {"share": member})
        batch = tokens.reshape(8, 4, -1), np.full(8, 0.5)
        loss = task.loss(lambda x: jax.jit(encoder.apply_fn)(encoder.params, x), batch, context)
        logits = 10 * anchors @ np.vstack([paraphrases, negatives]).T
        np.testing.assert_allclose(loss, -log_softmax(logits, 1).diagonal(), atol=1e-4)

    scores = found.scores.set_index(["system", "share"]).loc["tuned"]
    assert scores.ndcg[0] != scores.ndcg[1]
    assert scores["drop"][1] == pytest.approx(1 - scores.ndcg[1] / scores.ndcg[0])

    no_compiling()
    monkeypatch.setattr("compjax.workflows.retrieval._HELD_BYTES", 1)
    again = compjax.tune_retriever(encoder, COLLECTION, tmp_path, **options)
    for name in ("scores", "queries", "edits"):
        pd.testing.assert_frame_equal(getattr(again, name), getattr(found, name), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 3}, "layers must be from 1 to 2"),
        ({"config": {"grid": {"scalars": {"share": 25}}}}, "fractions from 0 to 1"),
        ({"triplets": structural_triplets(4).drop(columns="edit")}, "unknown column in triplets"),
    ],
)
def test_bad_options_are_refused_before_training(checkpoint, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compjax.tune_retriever(checkpoint("bert"), COLLECTION, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_the_beir_layout_is_read_and_the_command_reports_what_it_cut(beir, checkpoint, capsys):
    found = read_collection(beir)
    assert (found.documents, found.judgments, found.judged) == (DOCUMENTS, JUDGMENTS, [*QUERIES])
    command = ["retrieve", str(beir), "--model", str(checkpoint("bert")), "--max-length=16"]
    assert main([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    cut = ((load(checkpoint("bert")).tokenize(DOCUMENTS.values()) >= 0).sum(1) > 16).sum()
    assert printed["notes"] == [
        "Queries without judgments, left out: 1.",
        f"{cut} of 20 documents were cut to 16 tokens.",
    ]
    assert main(command) == 0
    assert f"{printed['scores'][1]['ndcg']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("qrels/test.tsv", "q77\td1\t1", "name 1 unknown query: 'q77'"),
        ("qrels/test.tsv", "q1\td1\thigh", r"test.tsv, row 26: give a query's id"),
        ("qrels/test.tsv", "q1\td1\t0", "row 26 contradicts"),
        ("corpus.jsonl", '{"_id": "d1", "text": ""}', "row 21: the id 'd1' was used before"),
        ("corpus.jsonl", '{"_id": "e", "te', "row 21: this is not JSON"),
        ("queries.jsonl", '{"id": 1, "text": "a"}', 'row 8: give each line an object with "_id"'),
    ],
)
def test_a_faulty_collection_is_refused(beir, name, line, message):
    with (beir / name).open("a") as file:
        file.write(line)
    with pytest.raises(InputError, match=message):
        read_collection(beir)


def test_judgments_are_read_by_their_names(beir):
    table = pd.read_csv(beir / "qrels/test.tsv", sep="\t")
    table.iloc[:, ::-1].to_csv(beir / "qrels/test.tsv", sep="\t")
    assert read_collection(beir).judgments == JUDGMENTS


def test_bm25_retrieves_nothing_that_shares_no_word(checkpoint):
    own = Collection({"a": "old bridge", "b": "old road"}, {"q": "cheese"}, {"q": {"a": 1}})
    assert evaluate(checkpoint("bert"), own).scores.ndcg[0] == 0


def test_a_wrong_folder_split_or_ids_are_explained(beir):
    with pytest.raises(InputError, match=r"has no corpus.jsonl"):
        read_collection(beir.parent)
    with pytest.raises(InputError, match="'dev'; available: test"):
        read_collection(beir, "dev")
    with pytest.raises(InputError, match="no document of the collection is judged relevant"):
        Collection(DOCUMENTS, QUERIES, {"q0": {"0": 1}})


@pytest.mark.slow
def test_the_command_tunes_every_layer(beir, checkpoint, tmp_path, capsys):
    command = [
        "retrieve",
        str(beir),
        "--model",
        str(checkpoint("bert")),
        "--maxsim",
        "--layers=all",
    ]
    short = ["--config.train.steps=2", "--config.grid.seed=0,1", "--config.grid.scalars.share=0,1"]
    assert main([*command, "--train", str(tmp_path / "run"), *short]) == 0
    assert re.search(r"tuned +1 +maxsim", capsys.readouterr().out)
    assert len(pd.read_csv(tmp_path / "run/retrieval.csv")) == 7
