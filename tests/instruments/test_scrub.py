import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

import compjax
from compjax import InputError, analysis
from compjax.errors import RunWarning
from compjax.models import TransformerSeq2Seq
from compjax.ops import greedy_decode
from compjax.tasks.grammar import grammar_corpus
from tests.analysis.precision import HIGHEST, compiled_precisions
from tests.toys import config, random_variables

QUIET = {"progress": False, "report": False}
SITES = ["Dense_0", "Dense_1"]


class Wide(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        h = nn.Dropout(0.1, deterministic=not train)(nn.Dense(48)(x))
        h = nn.Dense(48)(nn.tanh(h))
        return nn.Dense(3)(h)


def coloured(rows, seed):
    """The features show a colour and a size, and the label is the colour."""
    rng, looks = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(6, 32))
    colour, size = rng.integers(3, size=(2, rows))
    return looks[colour] + looks[3 + size] + rng.normal(size=(rows, 32)), colour, size


FIT = coloured(2000, 2)
CONCEPTS = {"colour": np.eye(3)[FIT[1]], "size": np.eye(3)[FIT[2]]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    splits = {"train": coloured(500, 0), "test": coloured(600, 1), "fit": FIT}
    splits["mixed"] = [
        np.concatenate([a[:100], b[:7]]) for a, b in zip(FIT, splits["test"], strict=True)
    ]
    task = compjax.Task.from_arrays(**{name: tuple(rows[:2]) for name, rows in splits.items()})
    settings = config({"grid.seed": (0, 1, 2), "train.steps": 40, "train.checkpoint_every": 40})
    out = tmp_path_factory.mktemp("scrub") / "run"
    return compjax.run_sweep(settings, out, task=task, model=Wide(), **QUIET)


def test_only_the_concept_that_a_model_needs_destroys_its_accuracy(run):
    table = compjax.scrub(run, CONCEPTS, SITES, split="fit", evaluate=["test"], progress=False)
    found = table.groupby(["concept", "erased"]).median(numeric_only=True)
    accuracy = found.test_accuracy
    assert accuracy["colour", "concept"] < 0.45
    assert accuracy.drop(("colour", "concept")).min() > 0.9
    assert accuracy["colour", "nothing"] == run.results.test_accuracy.median()
    assert found["rank"]["colour"].to_dict() == {"concept": 2, "nothing": 0, "random": 2}
    readable = found.probe_loss / found.probe_chance_loss
    assert readable["colour", "concept"] > 0.95 > 0.3 > readable["colour", "random"]


def test_scrub_holds_its_precision(run, monkeypatch):
    with compiled_precisions(monkeypatch) as found:
        compjax.scrub(run, CONCEPTS, SITES, split="fit", evaluate="test", members=0, controls=False)
    assert set().union(*found) == HIGHEST


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.Embed(10, 16, name="words")(x[..., 0]) * 1e3
        return nn.Dense(10)(nn.Dense(16, name="mixed")(h))


@pytest.mark.slow
@pytest.mark.compile_bound
def test_padded_labels_are_no_class_and_rounding_is_no_concept(sweep):
    def tagged(seed):
        x = np.random.default_rng(seed).integers(10, size=(200, 8, 1))
        return x, np.where(np.arange(8) < 5, x[..., 0], -1)

    task = compjax.Task.from_arrays(train=tagged(0), test=tagged(1), fit=tagged(2))
    run, y = sweep({"train.steps": 4}, task=task, model=Tagger()), tagged(2)[1]
    concepts = {"wrapped": np.eye(10)[y], "marked": np.where(y[..., None] < 0, -100, np.eye(10)[y])}
    table = compjax.scrub(run, concepts, ["words", "mixed"], split="fit", progress=False)
    nothing, erased = (table[table.erased == name] for name in ("nothing", "concept"))
    assert nothing.probe_accuracy.tolist() == [1, 1]
    np.testing.assert_allclose(erased.probe_loss, erased.probe_chance_loss, rtol=0.03)


def test_erasers_are_fitted_in_order_as_a_plain_loop_does(run):
    x, z, params = FIT[0][:300], CONCEPTS["colour"][:300], run.params(0)
    erasers = analysis.fit_erasers(run.apply_fn(0), params, x, z, SITES[::-1], batch_size=128)
    h = x
    for site, activation in zip(SITES, (np.tanh, np.asarray), strict=True):
        h = h @ np.asarray(params[site]["kernel"]) + np.asarray(params[site]["bias"])
        erase = analysis.fit_leace(h, z, tolerance=0)
        np.testing.assert_allclose(erasers[site].removed, erase.removed, atol=1e-3)
        h = activation(erase(h))
    expected = h @ np.asarray(params["Dense_2"]["kernel"]) + np.asarray(params["Dense_2"]["bias"])
    outputs = jax.jit(analysis.scrubbed(run.apply_fn(0), erasers))(params, x)
    np.testing.assert_allclose(outputs, expected, atol=1e-3)

    control = analysis.fit_random_erasers(run.apply_fn(0), params, x, erasers, batch_size=128)
    assert {site: e.rank for site, e in control.items()} == dict.fromkeys(SITES, 2)


def test_rows_of_one_class_erase_nothing_and_say_so(run):
    red = FIT[1] == 0
    model, x, z = (run.apply_fn(0), run.params(0)), FIT[0][red], CONCEPTS["colour"][red]
    with pytest.warns(RunWarning, match="nothing is erased"):
        erasers = analysis.fit_erasers(*model, x.astype(np.float32), z, SITES, batch_size=128)
    assert [eraser.rank for eraser in erasers.values()] == [0, 0]


def test_a_warning_names_the_concept_and_points_at_the_callers_line(run):
    concepts = {"red": np.eye(3)[np.zeros_like(FIT[1])]}
    with pytest.warns(RunWarning, match="nothing is erased, .* with 'red'") as caught:
        compjax.scrub(run, concepts, SITES, split="fit", evaluate="test", controls=False)
    assert {warning.filename for warning in caught} == {__file__}


def test_rows_that_are_scored_do_not_fit_an_eraser(run):
    labels = {"colour": np.eye(3)[run.task.rows["mixed"][1]]}
    with pytest.warns(RunWarning, match="left out 7 rows of mixed, since they are also in test"):
        compjax.scrub(run, labels, SITES, split="mixed", evaluate="test", members=0, controls=False)
    with pytest.raises(InputError, match="has 0 distinct inputs that are not in test or fit"):
        compjax.scrub(run, labels, SITES, split="mixed")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"concepts": {"c": FIT[1]}}, r"give it the shape \(2000, columns\), with classes one-hot"),
        ({"concepts": {"c": np.eye(3)}}, r"shape \(3, 3\), which does not align"),
        ({"concepts": {"c": np.full((2000, 1), np.nan)}}, "holds NaN"),
        ({"concepts": FIT[1]}, "must be a dict"),
        ({"sites": "encoder/*"}, "unknown site 'encoder/.*Dense_0"),
        ({"split": "fti"}, "did you mean 'fit'"),
        ({"evaluate": ["fit"]}, "must be scored on other rows"),
        ({"real": np.ones((2000, 4), bool)}, r"needs booleans of shape \(2000,\)"),
    ],
)
def test_mistakes_are_named(run, changes, message):
    arguments = {"concepts": CONCEPTS, "sites": SITES, "split": "fit", "evaluate": ["test"]}
    with pytest.raises(InputError, match=message):
        compjax.scrub(run, **arguments | changes)


class Repeating(nn.Module):
    scanned: bool

    @nn.compact
    def __call__(self, x):
        layer = nn.Dense(32, name="layer")
        if not self.scanned:
            return layer(layer(x))
        options = {"variable_broadcast": "params", "split_rngs": {"params": False}, "length": 2}
        return nn.scan(lambda layer, x, _: (layer(x), None), **options)(layer, x, None)[0]


@pytest.mark.parametrize("scanned", [False, True])
def test_a_site_that_is_reached_twice_is_refused(scanned):
    model, x = Repeating(scanned), FIT[0]
    with pytest.raises(InputError, match="reaches the site 'layer' more than once"):
        analysis.fit_erasers(model.apply, random_variables(model, x), x, CONCEPTS["size"], "layer")


@pytest.mark.slow
@pytest.mark.compile_bound
def test_padding_is_ignored_and_erasers_work_while_decoding():
    rng, model = (
        np.random.default_rng(0),
        TransformerSeq2Seq(vocab_size=9, width=8, depth=1, heads=2),
    )
    source = rng.integers(3, 9, (64, 5)) * (np.arange(5)[None] < rng.integers(2, 6, (64, 1)))
    variables = random_variables(model, {"source": source, "target": source})
    sites = ["encoder/state_0", "decoder/layer_0/middle"]

    def fit(tokens, labels):
        pair = {"source": tokens, "target": tokens}
        return analysis.fit_erasers(model.apply, variables, pair, labels, sites, real=tokens != 0)

    labels = np.eye(9)[source][..., 3:7]
    erasers, padded = fit(source, labels), np.pad(source, [(0, 0), (0, 3)])
    noisy = np.where(padded[..., None] == 0, 5.0, np.pad(labels, [(0, 0), (0, 3), (0, 0)]))
    for site, eraser in fit(padded, noisy).items():
        np.testing.assert_allclose(eraser.removed, erasers[site].removed, atol=1e-3)

    apply = functools.partial(model.apply, variables)
    decode = functools.partial(greedy_decode, apply, length=4)
    output = np.asarray(jax.jit(analysis.scrubbed(decode, erasers))(source))
    forced = jax.jit(analysis.scrubbed(apply, erasers))({"source": source, "target": output})
    np.testing.assert_array_equal(output[output != 0], forced.argmax(axis=-1)[output != 0])
    assert (output != jax.jit(decode)(source)).any(axis=1).mean() > 0.2


def both_tools(tmp_path, preset, changes, solve, fit, concept, sites):
    """The same calls for any model: masks for one split, then an erasure from the subnetwork."""
    small = {"grid.seed": 0, "grid.gamma": 0.5, "grid.weight_decay": 0.0, "grid.axes": {}}
    small |= {"model.width": 16, "model.depth": 2, "train.steps": 2, "train.buckets": 1}
    settings = config(small | changes, preset)
    run = compjax.run_sweep(settings, tmp_path / "base", **QUIET)
    masks = config(
        {"grid.seed": 0, "train.steps": 30, "train.buckets": 1, "train.batch_size": 8}, "masks"
    )
    found = compjax.find_subnetworks(
        run.snapshot(0), tmp_path / "masks", split=solve, config=masks, **QUIET
    )
    learned = found.scores[found.scores["mask"] == "learned"]
    assert learned.density.between(0.01, 0.99).all()
    reopened = compjax.load_run(tmp_path / "masks")
    assert (reopened.model, reopened.task.fingerprint) == (run.model, found.run.task.fingerprint)

    labels = {"concept": concept(found.run.task.rows[fit], settings)}
    table = compjax.scrub(reopened, labels, sites, split=fit, evaluate=[solve])
    table = table.set_index("erased")
    assert table.loc["nothing", f"{solve}_loss"] == pytest.approx(learned[f"{solve}_loss"].iloc[0])
    assert table[f"{solve}_loss"].nunique() == 3
    readable = table.probe_loss / table.probe_chance_loss
    assert readable["nothing"] < 0.9 < 0.95 < readable["concept"]


@pytest.mark.slow
@pytest.mark.compile_bound
def test_both_tools_on_the_anchor_transformer(tmp_path):
    def anchors(rows, settings):
        return np.stack([rows[0] == anchor for anchor in (1, 2, 3, 4)], axis=-1)

    both_tools(tmp_path, "anchor", {}, "ood", "id", anchors, "block_0/output")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.compile_bound
def test_both_tools_on_an_edge_transformer(tmp_path):
    def edges(rows, settings):
        return np.eye(9)[rows[0]["edges"]][..., 1:]

    both_tools(tmp_path, "edge", {}, "ood", "id", edges, "state_*")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.compile_bound
def test_both_tools_on_a_translator(tmp_path):
    def syntax(rows, settings):
        return grammar_corpus(settings.task).concepts()["dependency"]

    changes = {"task.name": "grammar", "task.train_rows": 500, "task.id_rows": 0}
    changes |= {"task.ood_rows": 100, "task.scrub_rows": 1500, "task.lexicon_share": 0.1}
    changes |= {"model.name": "transformer_seq2seq", "task.longest": 14}
    both_tools(tmp_path, "edge", changes, "gen", "scrub", syntax, "encoder/state_*")
