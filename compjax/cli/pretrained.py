"""What `compjax prime` and `compjax retrieve` call and print."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import compjax
from compjax.cli.output import new_file, print_lines, wrapped
from compjax.errors import listing, require
from compjax.presets.fields import apply_overrides, to_fields
from compjax.pretrained import Pretrained, load
from compjax.runs.files import write_file
from compjax.tables.read import read_table
from compjax.tables.write import to_csv

_SHOWN_ROWS, _SHOWN_CHARACTERS = 100, 50


def prime(args: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """`compjax prime`."""
    out = new_file(args.out, "--out")
    options = _training(args, overrides, "priming", ("exposures", "spacing", "topk", "prefixes"))
    texts = args.texts or compjax.priming.example_texts()
    read_table(texts, "texts")  # A wrong path should not wait for a download.
    if args.train is None:
        table = compjax.priming.risk(_model(args), texts)
        lines = list(_risk_lines(table))
    else:
        found = compjax.prime(_model(args), texts, args.train, **options)
        table = found.scores
        lines = [*_priming_lines(table), *_notes(found.notes), f"Run: {found.run.path}"]
    _emit(args, out, {"texts": table}, lines, [] if args.train is None else found.notes)


def retrieve(args: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """`compjax retrieve`."""
    out = new_file(args.out, "--out")
    options = _training(args, overrides, "retrieval", ("layers", "triplets", "test_triplets"))
    if args.layers is not None:
        require(args.layers == "all" or args.layers.isdigit(), "--layers takes a number, or all")
        options["layers"] = None if args.layers == "all" else int(args.layers)
    collection = compjax.retrieval.read_collection(args.collection, args.split)
    if args.train is None:
        plain = compjax.retrieval.evaluate(_model(args), collection, maxsim=args.maxsim)
        lines = [*_score_lines(plain.scores, "untuned cosine"), *_notes(plain.notes)]
        _emit(args, out, {"scores": plain.scores}, lines, plain.notes)
        return
    compjax.use_all_cores()
    found = compjax.tune_retriever(
        _model(args), collection, args.train, maxsim=args.maxsim, **options
    )
    lines = [*_score_lines(found.scores, "share 0"), "", *_edit_lines(found.edits)]
    lines += [*_notes(found.notes), f"Run: {found.run.path}"]
    _emit(args, out, {"scores": found.scores, "edits": found.edits}, lines, found.notes)


def _training(
    args: argparse.Namespace, overrides: Mapping[str, str], config: str, names: Sequence[str]
) -> dict[str, Any]:
    """The options that only `--train` reads."""
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    flags = [f"--{name.replace('_', '-')}" for name in options] + [
        f"--config.{path}" for path in overrides
    ]
    require(args.train != "", "--train is empty; name a folder")
    require(args.train or not flags, f"without --train DIR nothing reads {listing(flags)}; add it")
    return options | {"config": apply_overrides(to_fields(compjax.get_config(config)), overrides)}


def _model(args: argparse.Namespace) -> Pretrained:
    return load(args.model).replace(max_length=args.max_length)


def _emit(
    args: argparse.Namespace,
    out: Path | None,
    tables: Mapping[str, pd.DataFrame],
    lines: Sequence[str],
    notes: Sequence[str],
) -> None:
    """The first table goes to `--out`."""
    if out:
        write_file(out, to_csv(next(iter(tables.values()))))
    if args.json:
        found = {
            k: json.loads(t.to_json(orient="records", double_precision=15))
            for k, t in tables.items()
        }
        print(json.dumps({"model": args.model, **found, "notes": notes}))
    else:
        print_lines([*lines, *[f"Table: {out}"] * bool(out)])


def _notes(notes: Sequence[str]) -> list[str]:
    return ["", *(line for note in notes for line in wrapped(f"Note: {note}"))]


def _table_lines(table: pd.DataFrame) -> Iterator[str]:
    cells = [table.columns.tolist(), *table.head(_SHOWN_ROWS).astype(str).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)) for row in cells)
    if len(table) > _SHOWN_ROWS:
        yield f"... and {len(table) - _SHOWN_ROWS:,} more rows; --out or --json gives all."


def _shortened(table: pd.DataFrame) -> pd.DataFrame:
    text = table.text.map(lambda t: t[:_SHOWN_CHARACTERS] + "..." * (len(t) > _SHOWN_CHARACTERS))
    return table.assign(probability=table.probability.map("{:.1e}".format), text=text)


def _risk_lines(table: pd.DataFrame) -> Iterator[str]:
    yield from _table_lines(_shortened(table)[["keyword", "probability", "risk", "text"]])
    yield ""
    yield from wrapped(
        f"{(table.risk == 'high').sum():,} of {len(table):,} keywords are less likely than 1e-3, "
        "below which arXiv 2504.09522 found strong priming. Small models prime above it too, "
        "though less; --train DIR measures this one."
    )


def _priming_lines(scores: pd.DataFrame) -> Iterator[str]:
    last = scores[scores.step == scores.groupby("member").step.transform("max")]
    varying = [c for c in last.loc[:, "learning_rate":"update"] if last[c].nunique() > 1]
    keys = ["keyword", "probability", "text", *varying]
    factors = {name: name for name in ("priming", "memorization")}
    table = last.groupby(keys, sort=False, as_index=False)[[*factors, "filler_loss"]].median()
    table = _shortened(table).assign(
        **{name: (10 ** table[name]).map("{:.3g}×".format) for name in factors},
        filler_loss=table.filler_loss.map("{:+.3f}".format),
    )
    yield from _table_lines(table[[*table.columns.drop("text"), "text"]])
    yield ""
    yield "How much likelier the keyword became: elsewhere (priming), and in its own text."


def _score_lines(scores: pd.DataFrame, reference: str) -> Iterator[str]:
    def interval(row: Any, name: str, form: str) -> str:
        values = row[[name, f"{name}_low", f"{name}_high"]]
        return "" if pd.isna(row[name]) else f"{form} ({form} to {form})".format(*values)

    table = _varying(scores.loc[:, :"scoring"])
    table["nDCG@10"] = scores.apply(interval, axis=1, args=("ndcg", "{:.3f}"))
    table[f"drop from {reference}"] = scores.apply(interval, axis=1, args=("drop", "{:.1%}"))
    yield from _table_lines(table)
    yield "In brackets, 95% intervals over queries."


def _edit_lines(edits: pd.DataFrame) -> Iterator[str]:
    keys = _varying(edits.loc[:, :"scoring"].drop(columns=["member", "seed"]))
    means = edits.rejected.groupby([*(keys[c] for c in keys), edits.kind], sort=False).mean()
    yield "Anchors that are nearer their paraphrase than their edit, with new words:"
    yield from _table_lines(means.unstack(sort=False).map("{:.0%}".format).reset_index())


def _varying(axes: pd.DataFrame) -> pd.DataFrame:
    """As text, the columns that tell rows apart."""
    kept = [name for name in axes if axes[name].nunique() > 1 or name in ("system", "scoring")]
    return (
        axes[kept]
        .astype(object)
        .fillna("")
        .map(lambda x: f"{x:g}" if isinstance(x, float) else str(x))
    )
