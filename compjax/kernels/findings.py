"""The ways in which the kernel theory expects a split to go wrong, each as a test on one fit."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from compjax.errors import InputError, RunWarning, listing
from compjax.kernels import conjunctions
from compjax.kernels.additivity import additive_solvability
from compjax.kernels.conjunctions import Kind
from compjax.kernels.structured import StructuredModel, fit_structured

TIE = 1e-7  # Between two classes' scores, where the margin is 1.

_MOST_KINDS = 63  # In a model that the fit is compared with.
_RULE_R2 = 0.8  # Of the training targets, for a smaller model to count as their rule.
_LEAK_SLOPE = 0.9
_BAD_SHARE = 0.2  # Of wrong classes, or of unexplained variance.
_SOLVABLE_R2 = 0.9


class Finding(NamedTuple):
    """A warning: a short name for programs, and sentences for people."""

    kind: str
    message: str


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """A fitted split. Targets and scores have one column, or for classes one each, with ±1 targets.

    Attributes:
        names: Of the slots.
        train: `(N, C)` encoded cells.
        test: `(M, C)`.
        y: `(N, D)`.
        truth: `(M, D)`, or None if it is not known.
        model: Fitted to `y`; for two classes, to its last column only.
    """

    names: Sequence[str]
    train: np.ndarray
    test: np.ndarray
    y: np.ndarray
    truth: np.ndarray | None
    model: StructuredModel

    @property
    def classes(self) -> bool:
        """Whether the targets are classes."""
        return self.y.shape[1] > 1

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """`(M, D)`."""
        return self.widened(self.model.predict(self.test))

    @functools.cached_property
    def novel(self) -> np.ndarray:
        """Which test rows are not training rows."""
        return ~self.seen(tuple(range(len(self.names))))

    def term(self, kind: Kind) -> np.ndarray:
        """`(M, D)`: the part of the scores that one kind of conjunction gives."""
        return self.widened(self.model.terms(self.test, [kind])[kind])

    def seen(self, kind: Kind) -> np.ndarray:
        """Which test rows have a conjunction of this kind that training has."""
        return conjunctions.seen_numbers(self.train, self.test, kind)[1] >= 0

    def widened(self, values: np.ndarray) -> np.ndarray:
        """The model's columns as the targets'."""
        return np.hstack([-values, values]) if self.y.shape[1] == 2 else values


def fitted_columns(y: np.ndarray) -> np.ndarray:
    """Of two classes, one column says all."""
    return y[:, 1:] if y.shape[1] == 2 else y


def findings(case: Case) -> list[Finding]:
    """All that apply."""
    tests = (_unseen_items, _unsolvable, _undecided, _leak, _shortcut)
    return [finding for test in tests for finding in test(case)] if case.novel.any() else []


def _unseen_items(case: Case) -> Iterator[Finding]:
    unseen = np.array([~case.seen((slot,)) for slot in range(len(case.names))])
    if rows := unseen.any(axis=0).sum():
        names = listing(name for name, own in zip(case.names, unseen, strict=True) if own.any())
        yield Finding(
            "unseen_items",
            f"Unseen items: {rows:,} of {len(case.test):,} test rows have a value of {names} that "
            "no training row has. It adds nothing to their predictions, since values are labels, "
            "not quantities.",
        )


def _unsolvable(case: Case) -> Iterator[Finding]:
    if case.truth is None:
        return
    # Noise among the training rows is another matter, so their targets are left out.
    truth = case.truth[case.novel]
    targets = truth.argmax(axis=1) if case.classes else truth[:, 0]
    level = np.full(len(case.train), targets[0])
    result = additive_solvability(
        case.train, level, case.test[case.novel], targets, classes=case.classes
    )
    if result.solvable is None:
        yield Finding("unchecked", "This table is too large or wide to decide if it can be solved.")
    elif not result.solvable and (case.classes or (result.best_r2 or 0) < _SOLVABLE_R2):
        limit = "gets all the new test rows right"
        if not case.classes:
            limit = f"explains over {result.best_r2 or 0:.0%} of the variance of the new test rows"
        yield Finding(
            "unsolvable",
            f"Unsolvable split: no conjunction-wise additive model {limit}, so no kernel model "
            "does, at any salience. Unless that is noise in the targets, it takes feature "
            "learning, or training rows that share more with the test rows.",
        )


def _undecided(case: Case) -> Iterator[Finding]:
    if not case.classes:
        return
    ranked = np.sort(case.scores, axis=1)
    if ties := (ranked[:, -1] - ranked[:, -2] < TIE).sum():
        yield Finding(
            "undecided",
            f"Undecided: on {ties:,} of {len(ranked):,} test rows two classes tie, so the class "
            "given is arbitrary. No sum over the conjunctions that were seen tells them apart.",
        )


def _leak(case: Case) -> Iterator[Finding]:
    """Compares the predictions with those of the smallest conjunctions that fit training."""
    slots = len(case.names)
    # A class survives some shrinking, so there only the plainest rule is held against the model.
    for size in range(1, min(slots, 2) if case.classes else slots):
        sets = (itertools.combinations(range(slots), k) for k in range(1, size + 1))
        if (rule := _rule(case, itertools.chain(*sets), _RULE_R2)) is not None:
            break
    else:
        return
    expected, found = rule[case.novel], case.scores[case.novel]
    small = 1e-6 * case.y.std()
    # Against each other where they vary, since a leak may shift the predictions too.
    varied = expected.std(axis=0).max() > small
    expected, found = (s - (s if varied else case.y).mean(axis=0) for s in (expected, found))
    if np.abs(expected).max() <= small:
        return
    slope = (expected * found).sum() / np.square(expected).sum()
    if slope < _LEAK_SLOPE:
        parts = "single components" if size == 1 else f"conjunctions of up to {size} components"
        outputs = "scores" if case.classes else "predictions"
        yield Finding(
            "memorization_leak",
            f"Memorization leak: a sum over {parts} fits the training rows, but the model puts "
            f"part of its fit on larger conjunctions that new rows lack. Its {outputs} there are "
            f"{slope:.2f} times that rule's. Show each item in more combinations.",
        )


def _shortcut(case: Case) -> Iterator[Finding]:
    """Looks for one component whose own term is to blame for most errors."""
    truth, basis = case.truth, ""
    if truth is None:
        kinds = itertools.islice(conjunctions.all_kinds(len(case.names)), _MOST_KINDS)
        shared = (kind for kind in kinds if case.seen(kind)[case.novel].mean() >= 0.5)
        if (rule := _rule(case, shared, 0.95)) is None:
            return
        truth = rule
        basis = ", as judged by a rule that fits training with conjunctions that they share"
    if culprit := (_misleads_classes if case.classes else _misleads_numbers)(case, truth):
        name, evidence = case.names[culprit[0]], culprit[1]
        yield Finding(
            "shortcut",
            f"Shortcut: the model leans on {name} alone, which {evidence}{basis}. Add "
            f"training rows in which {name} misleads.",
        )


def _misleads_classes(case: Case, truth: np.ndarray) -> tuple[int, str] | None:
    rows, right, chosen = np.arange(len(truth)), truth.argmax(axis=1), case.scores.argmax(axis=1)
    lead = case.scores[rows, chosen] - case.scores[rows, right]
    wrong, labels = case.novel & (lead > TIE), case.y.argmax(axis=1)
    if wrong.sum() < _BAD_SHARE * case.novel.sum():
        return None
    terms = (case.term((slot,)) for slot in range(len(case.names)))
    pushes = np.array([(term[rows, chosen] - term[rows, right])[wrong] for term in terms])
    for slot in np.argsort(-pushes.mean(axis=1)).tolist():
        on_train, on_test = (means.argmax(axis=1) for means in _item_means(case, slot))
        before, after = (on_train == labels).mean(), (on_test == right)[case.novel].mean()
        useful = before > np.bincount(labels).max() / len(labels) and after < before - 0.15
        if useful and (pushes[slot] >= lead[wrong] / 2).mean() >= 0.5:
            return (
                slot,
                f"predicts {before:.0%} of the training rows but {after:.0%} of the new ones",
            )
    return None


def _misleads_numbers(case: Case, truth: np.ndarray) -> tuple[int, str] | None:
    errors = (case.scores - truth)[case.novel]
    loss = np.square(errors).mean()
    if loss <= _BAD_SHARE * case.y.var():
        return None
    terms = (case.term((slot,))[case.novel] for slot in range(len(case.names)))
    without = [np.square(errors - term).mean() for term in terms]
    slot = int(np.argmin(without))
    explained = _item_means(case, slot)[0].var() / case.y.var()
    if without[slot] > loss / 2:
        return None
    return slot, (
        f"explains {explained:.0%} of the training variance but causes "
        f"{1 - without[slot] / loss:.0%} of the squared error on the new rows"
    )


def _item_means(case: Case, slot: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean training target of each row's item, for the training and for the test rows."""
    own, others = conjunctions.seen_numbers(case.train, case.test, (slot,))
    means = conjunctions.group_sums(own, case.y) / np.bincount(own)[:, None]
    return means[own], np.vstack([means, case.y.mean(axis=0)])[others]


def _rule(case: Case, kinds: Iterable[Kind], least_r2: float) -> np.ndarray | None:
    """The test scores of least squares on these kinds alone, if it fits well enough."""
    saliences = dict.fromkeys(itertools.islice(kinds, _MOST_KINDS + 1), 1.0)
    if not 0 < len(saliences) <= _MOST_KINDS:
        return None
    y = fitted_columns(case.y)
    with warnings.catch_warnings(), contextlib.suppress(InputError, RunWarning):
        warnings.simplefilter("error", RunWarning)
        model = fit_structured(case.train, y, saliences)
        unexplained = np.square(model.predict(case.train) - y).sum()
        r2 = 1 - unexplained / np.square(y - y.mean(axis=0)).sum()
        if r2 >= least_r2:
            return case.widened(model.predict(case.test))
    return None
