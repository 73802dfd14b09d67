"""An audit's summary in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

from compjax.errors import Finding

Summary = Mapping[str, Any]

_EXAMPLES = 3
_PARTS = {"table": "value", "set": "member", "sequence": "token"}


def conjunction_name(kind: str, order: int) -> str:
    """Such as "pair of adjacent tokens"."""
    parts = "adjacent " * (kind == "sequence") + _PARTS[kind] + "s"
    return {1: _PARTS[kind], 2: f"pair of {parts}", 3: f"triple of {parts}"}.get(
        order, f"group of {order} {parts}"
    )


def verdict(s: Summary) -> str:
    """What most of the test rows ask of a model."""
    half, part, by_order = s["n_test"] / 2, _PARTS[s["kind"]], s["n_test_by_novelty_order"]
    longer = max((side["n_test_longer"] for side in s["lengths"].values()), default=0)
    pairs = s["n_test_with_unseen"].get("2", 0)
    if s["n_test_seen_in_train"] > half:
        return "This split mostly tests memory: most test rows are in the training set."
    if s["n_test_with_unseen_atom"] > half:
        return f"This split mostly tests unseen {part}s, which composition cannot supply."
    # A word that is only ever alone is an island too, but an additive model still learns its value.
    if s["n_test_across_islands"] > half >= (s["n_test_identifiable"] or 0):
        return f"This split mostly joins {part}s that training keeps apart, and leaves them open."
    if longer > half:
        return "This split mostly tests length: most test rows are longer than any in training."
    if by_order.get("2", 0) > half:
        return f"This split mostly tests composition: known {part}s, in pairs that training lacks."
    if s["max_order"] < 2:
        return f"Most test rows have only known {part}s. Their pairs were not counted."
    if pairs + s["n_test_seen_in_train"] > half:
        return "This split mixes several kinds of test row; score each kind apart."
    return (
        f"Training shows every {conjunction_name(s['kind'], 2)} of most test rows, so success on "
        "them is weak evidence of composition."
    )


def findings(s: Summary) -> list[Finding]:
    """From faults of the split to its ordinary properties."""
    return [*_repeats(s), *_atoms(s), *_lengths(s), *_combinations(s)]


def figures(s: Summary) -> dict[str, str]:
    """The main measures, by their names in words."""
    part, known = _PARTS[s["kind"]], s["n_test_identifiable"]
    shown = {
        "Rows": f"{s['n_train']:,} to train, with {s['n_train_atoms']:,} distinct {part}s; "
        f"{s['n_test']:,} to test",
        "In training too": _rows(s, s["n_test_seen_in_train"]),
    }
    for order, count in s["n_test_with_unseen"].items():
        shown[f"With an unseen {conjunction_name(s['kind'], int(order))}"] = _rows(s, count)
    shown["Additively identifiable"] = "not decided" if known is None else _rows(s, known)
    shown["Connected support"] = "yes" if s["connected_support"] else "no"
    for kind in ("atom", "compound"):
        if (value := s[f"{kind}_divergence"]) is not None:
            shown[f"{kind.title()} divergence"] = f"{value:.4f}"
    for side, found in s["lengths"].items():
        shown[f"{side.title()} length"] = "; ".join(
            "{min} to {max} (mean {mean:.1f}) in {}".format(split, **found[split])
            for split in ("train", "test")
        )
    return shown


def _rows(s: Summary, count: int) -> str:
    share = 100 * count / s["n_test"]
    digits = 0 if share in (0, 100) else 3 if share < 0.1 or share > 99.9 else 1
    return f"{count:,} of {s['n_test']:,} test row{'s' * (s['n_test'] > 1)} ({share:.{digits}f}%)"


def _some(names: Mapping[str, int]) -> str:
    return ", ".join(map(repr, list(names)[:_EXAMPLES])) + " and more" * (len(names) > _EXAMPLES)


def _repeats(s: Summary) -> Iterator[Finding]:
    if count := s["n_test_seen_in_train"]:
        yield Finding("leak", f"Leak: the inputs of {_rows(s, count)} are in the training set.")
    if count := s["n_test_conflicting"]:
        yield Finding("conflict", f"Conflict: {_rows(s, count)} have another target there.")
    if count := s["n_train_conflicting"]:
        message = f"Conflict: {count:,} training rows share an input with a row of another target."
        yield Finding("conflict", message)
    repeated = [
        f"{count:,} of the {name} rows"
        for split, name in (("train", "training"), ("test", "test"))
        if (count := s[f"n_{split}_duplicates"])
    ]
    if repeated:
        yield Finding("duplicates", f"Duplicates: {' and '.join(repeated)} repeat an earlier one.")


def _atoms(s: Summary) -> Iterator[Finding]:
    part = _PARTS[s["kind"]]
    output = "an output token" if "output" in s["lengths"] else "a target"
    for kind, found, what in (("atoms", s, f"a {part}"), ("outputs", s["outputs"], output)):
        if found and (count := found["n_test_with_unseen_atom"]):
            yield Finding(
                f"unseen_{kind}",
                f"Unseen {kind}: {_rows(s, count)} have {what} that training lacks: "
                f"{_some(found['unseen_atoms'])}.",
            )
    if s["n_train_islands"] > 1 and s["n_test_across_islands"]:
        yield Finding(
            "disconnected",
            f"Disconnected support: the training {part}s form {s['n_train_islands']:,} groups "
            f"that share no row, and {_rows(s, s['n_test_across_islands'])} join two of them.",
        )
    known = s["n_test_identifiable"]
    if known is not None and (count := s["n_test"] - known) > s["n_test_with_unseen_atom"]:
        yield Finding(
            "unidentifiable",
            f"Not identifiable: additive models that fit training exactly can disagree on "
            f"{_rows(s, count)}.",
        )


def _lengths(s: Summary) -> Iterator[Finding]:
    for side, found in s["lengths"].items():
        for word, end in (("longer", "max"), ("shorter", "min")):
            if count := found[f"n_test_{word}"]:
                yield Finding(
                    "length_shift",
                    f"Length shift: {_rows(s, count)} have a {word} {side} than any in training "
                    f"({found['test'][end]} against {found['train'][end]} at the extreme).",
                )


def _combinations(s: Summary) -> Iterator[Finding]:
    for order, count in s["n_test_by_novelty_order"].items():
        if order != "1" and count:
            yield Finding(
                "new_combinations",
                f"New combinations: in {_rows(s, count)}, the smallest thing that training lacks "
                f"is a {conjunction_name(s['kind'], int(order))}.",
            )
