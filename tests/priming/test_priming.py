import json

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import compjax
from compjax import InputError
from compjax.cli.main import main
from compjax.errors import RunWarning
from compjax.pretrained import load
from compjax.priming import example_texts, ignore_topk, risk
from compjax.priming.texts import filler_texts
from compjax.priming.updates import mitigated

TEXTS = pd.DataFrame(
    {
        "text": ["The old bridge is mauve today.", "It rained purple."],
        "keyword": ["mauve", "purple"],
    }
)
PREFIXES = pd.DataFrame({"prefix": ["The door was", "She read the"]})
FILLER = "The train arrived early."


@pytest.fixture(scope="module")
def lm(checkpoint):
    return load(checkpoint("gpt2"))


def by_hand(lm, text, shown):
    """Plain Adam on unpadded rows; at each step the text, or else filler, beside filler."""
    own, filler = lm.tokenize(text), lm.tokenize(FILLER)

    @jax.jit
    def summed(params, tokens):
        def loss(params):
            logits = lm.apply_fn(params, tokens)[:, :-1]
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).sum()

        return jax.grad(loss)(params)

    @jax.jit
    def update(params, state, first, second, count):
        grads = jax.tree.map(lambda a, b: (a + b) / count, first, second)
        updates, state = optax.adam(1e-2).update(grads, state)
        return optax.apply_updates(params, updates), state

    params, state = lm.params, optax.adam(1e-2).init(lm.params)
    for row in (own if is_shown else filler for is_shown in shown):
        grads = summed(params, row), summed(params, filler)
        params, state = update(params, state, *grads, row.size + filler.size - 2)
    return params


@pytest.mark.slow
def test_scores_are_those_of_a_plain_training_loop(lm, tmp_path, no_compiling):
    config = compjax.get_config("priming")
    config.grid.learning_rate = 1e-2
    config.train.steps = 5
    config.eval.every = 2
    options = {"exposures": 2, "spacing": 2, "topk": 0.25, "config": config, "progress": False}
    options |= {"prefixes": PREFIXES, "filler": [FILLER]}
    scores = compjax.prime(lm, TEXTS, tmp_path, **options).scores
    assert scores[["step", "exposures"]].drop_duplicates().to_numpy().tolist() == [
        [2, 1],
        [4, 2],
        [5, 2],
    ]

    trained = by_hand(lm, TEXTS.text[0], [True, False, True, False, False])
    for update, params in ("full", trained), ("ignore_topk", ignore_topk(lm.params, trained, 0.25)):

        def gain(contexts, word, after=lm.replace(params=params)):  # noqa: B008
            return np.exp(
                after.log_probability(contexts, word) - lm.log_probability(contexts, word)
            )

        (row,) = scores.query(
            f"keyword == 'mauve' and step == 5 and update == '{update}'"
        ).itertuples()
        found = 10 ** np.array([row.priming, row.memorization, row.other_keywords])
        words = (
            gain(PREFIXES.prefix, " mauve"),
            gain("The old bridge is", " mauve"),
            gain(PREFIXES.prefix, " purple"),
        )
        np.testing.assert_allclose(found, list(map(np.mean, words)), rtol=2e-2)
        assert row.memorization > 0.5

    no_compiling()
    pd.testing.assert_frame_equal(compjax.prime(lm, TEXTS, tmp_path, **options).scores, scores)
    assert len(pd.read_csv(tmp_path / "priming.csv")) == 2 * 3 * 4
    with pytest.raises(InputError, match=r"priming\.texts"):
        compjax.prime(lm, TEXTS, tmp_path, **options | {"prefixes": PREFIXES[:1]})


@given(st.integers(0, 2**31), st.floats(0, 1), st.booleans())
def test_ignore_topk_undoes_exactly_the_largest_of_each_tensor(seed, share, tied):
    generator = np.random.default_rng(seed)
    before = {"a": np.zeros((7, 5)), "b": np.ones(9)}
    changes = {
        name: (1 + generator.random(x.shape)) * generator.choice([-1, 1], x.shape)
        for name, x in before.items()
    }
    changes = {name: np.sign(c) if tied else c for name, c in changes.items()}
    after = {name: before[name] + changes[name] for name in before}
    for name, kept in ignore_topk(before, after, share).items():
        undone, sizes = kept == before[name], abs(changes[name])
        assert undone.sum() == round(share * kept.size)
        assert (kept[~undone] == after[name][~undone]).all()
        assert sizes[undone].min(initial=2) >= sizes[~undone].max(initial=1)


def test_the_controls_match_ignore_topk_in_count_and_in_norm():
    before, after = ({"w": np.random.default_rng(i).normal(size=50_000)} for i in (0, 1))
    changes = {name: x["w"] - before["w"] for name, x in mitigated(before, after, 0.08, 0)}
    assert (changes["random"] == 0).mean() == pytest.approx(0.08, abs=0.005)
    norms = {name: np.linalg.norm(change) for name, change in changes.items()}
    assert norms["shrunk"] == pytest.approx(norms["ignore_topk"])
    assert norms["random"] > 1.1 * norms["ignore_topk"]
    assert np.corrcoef(changes["shrunk"], after["w"] - before["w"])[0, 1] == pytest.approx(1)


def test_risk_takes_the_first_whole_word_as_it_is_written(lm):
    texts = ["It is purplest, Purple and purple.", "The old bridge is  MAUVE", 'She read "purple".']
    found = risk(lm, pd.DataFrame({"Text": texts, "KEYWORD": ["purple", "mauve", "purple"]}))
    contexts = ["It is purplest, Purple and", "The old bridge is", 'She read "']
    expected = lm.log_probability(contexts, [" purple", " MAUVE", "purple"])
    np.testing.assert_allclose(np.log(found.probability), expected, atol=1e-4)
    assert found.keyword.tolist() == ["purple", "MAUVE", "purple"]
    assert found.risk.tolist() == ["high" if p < 1e-3 else "low" for p in np.exp(expected)]
    with pytest.warns(RunWarning, match="1 of 2 texts were cut to 10 tokens"):
        risk(lm.replace(max_length=10), TEXTS)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (TEXTS.assign(keyword="rain"), {}, "row 0: the keyword 'rain' is not a whole word"),
        (TEXTS.assign(keyword=["The", "It"]), {}, "'The' begins its text"),
        (TEXTS.assign(text="a " * 200 + "mauve purple"), {}, "row 1: the keyword ends at token"),
        (TEXTS[["text"]], {}, "unknown column in texts: 'keyword'"),
        (TEXTS, {}, "needs a column theme, with one of colour, food"),
        (TEXTS.assign(theme="sport"), {}, "no prefixes for the theme 'sport'"),
        (TEXTS, {"exposures": 0}, "set train.steps"),
        (TEXTS, {"spacing": 0}, "spacing must be a whole number of at least 1"),
        (TEXTS, {"topk": 8}, "a fraction such as 0.08"),
        (TEXTS, {"config": {"train": {"steps": 2}}}, "take 20 steps"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(lm, tmp_path, texts, options, message):
    with pytest.raises(InputError, match=message):
        compjax.prime(lm, texts, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_no_keyword_is_in_the_filler_or_a_prefix():
    prefixes = pd.read_csv(compjax.priming.texts._DATA / "prefixes.csv").prefix
    others = " ".join([*filler_texts("training"), *filler_texts("loss"), *prefixes]).lower()
    assert [word for word in example_texts().keyword if word.lower() in others] == []


def test_the_command_predicts_without_training(checkpoint, lm, tmp_path, capsys):
    TEXTS.assign(note="=1+1").to_csv(tmp_path / "texts.csv", sep=";", index=False)
    command = ["prime", str(tmp_path / "texts.csv"), "--model", str(checkpoint("gpt2"))]
    assert main([*command, "--json", "--out", str(tmp_path / "risk.csv")]) == 0
    rows = json.loads(capsys.readouterr().out)["texts"]
    np.testing.assert_allclose([row["probability"] for row in rows], risk(lm, TEXTS).probability)
    assert "'=1+1" in (tmp_path / "risk.csv").read_text()
    assert main(command) == 0
    assert "of 2 keywords are less likely than 1e-3" in capsys.readouterr().out
    assert main([*command, "--topk=0.1"]) == main([*command[:3], str(checkpoint("bert"))]) == 2
    errors = capsys.readouterr().err
    assert "without --train DIR nothing reads --topk" in errors
    assert "priming needs a language model" in errors


@pytest.mark.slow
def test_the_command_trains(checkpoint, tmp_path, capsys):
    example_texts()[:2].to_csv(tmp_path / "texts.csv")
    command = ["prime", str(tmp_path / "texts.csv"), "--model", str(checkpoint("gpt2"))]
    assert (
        main([*command, "--train", str(tmp_path / "run"), "--topk=0.08", "--config.grid.seed=0,1"])
        == 0
    )
    assert capsys.readouterr().out.count("ignore_topk") == 2
    assert len(compjax.load_run(tmp_path / "run").results) == 4
