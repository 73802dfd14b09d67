"""Whether Transformers match fragments of the computations that they were trained on."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import compjax
from compjax.exposure import subgraph_exposure
from compjax.exposure.graphs import NODE_CLASSES
from compjax.report import style
from experiments.drawing import draw_against
from experiments.evidence import Claim, auroc, higher, number, percent
from experiments.exposure.computations import KINDS
from experiments.exposure.configs import COSINE, problem_config
from experiments.exposure.scratchpads import Corpus, corpus_of, scratchpad_task
from experiments.study import Changes, Part, Runs, Scale, Sweep

_FEWEST = 10  # Right answers, and wrong ones, for a comparison of the two.
_SIZES: dict[Scale, dict[str, tuple[str, str]]] = {
    "smoke": {"multiplication": ("1x1", "2x1"), "subsequence": ("2", "3")},
    "cpu": {"multiplication": ("1x1 2x1 1x2 2x2", "3x1 3x2"), "subsequence": ("2 3 4", "5 6")},
    "paper": {
        "multiplication": ("1x1 2x1 2x2 3x1 3x2 3x3 4x1 4x2", "4x3 4x4 5x2"),
        "subsequence": ("1 2 3 4 5", "6 7 8"),
    },
}
_ROWS = {"smoke": (32, 16), "cpu": (4000, 256), "paper": (200_000, 2000)}
_TRAINING: dict[Scale, Changes] = {
    "smoke": {"model.width": 8, "model.depth": 1, "model.heads": 1},
    "cpu": {"grid.learning_rate": 5e-3, "train.steps": 3000},
    "paper": {
        "model.width": 512,
        "model.depth": 8,
        "model.heads": 8,
        "grid.learning_rate": 3e-4,
        "train.steps": 100_000,
        "train.batch_size": 256,
    },
}
# Direct products need this long to fit their training rows.
_LONGER: dict[tuple[Scale, str], Changes] = {
    ("cpu", "multiplication"): {"train.steps": 9000, "eval.every": 9000}
}


def _sweeps(scale: Scale, out: Path) -> dict[str, Sweep]:
    common = {
        "model.name": "transformer",
        "model.readout": "all",
        "grid.seed": (0, 1, 2, 3),
        "grid.weight_decay": 0.1,
        "grid.axes": {"problem.scratchpad": (False, True)},
        "eval.rows": 32,
        "eval.batch_size": 32,
        "eval.every": _TRAINING[scale].get("train.steps"),
    }
    rows = dict(zip(("rows", "test_rows"), _ROWS[scale], strict=True))
    return {
        kind: Sweep(
            problem_config(
                scale,
                {"kind": kind, "trained": trained, "longer": longer, "scratchpad": True} | rows,
                common | COSINE,
                _TRAINING[scale],
                _LONGER.get((scale, kind), {}),
            ),
            lambda config: scratchpad_task(config.problem),
        )
        for kind, (trained, longer) in _SIZES[scale].items()
    }


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    """A row for each model, test problem and layer of its graph."""
    tables = []
    for kind, run in runs.items():
        found = corpus_of(run.config["problem"])
        for split in ("id", "ood"):
            nodes = _nodes(found, split)
            tables += [
                _of_member(run, member, split, found, nodes).assign(kind=kind, split=split)
                for member in run.results.member[run.results.status == "ok"]
            ]
    return pd.concat(tables)


def _nodes(found: Corpus, split: str) -> pd.DataFrame:
    """Each node's exposure in the training set, and in the `other` one."""
    train, other, test = (
        [problem.graph for problem in problems]
        for problems in (found.splits["train"], found.other, found.splits[split])
    )
    nodes = subgraph_exposure(train, test).assign(other=subgraph_exposure(other, test).exposure)
    sizes = np.array(["x".join(map(str, size)) for size in found.sizes[split]])
    return nodes.assign(size=sizes[nodes.graph])


def _of_member(
    run: compjax.Run, member: int, split: str, found: Corpus, nodes: pd.DataFrame
) -> pd.DataFrame:
    values, saved = run.member(member).values, run.predictions(member, split)
    scratchpad = values["problem.scratchpad"]
    classes = [
        name
        for problem, tokens in zip(found.splits[split], saved.prediction, strict=True)
        for name in problem.graph.classify(problem.read(tokens, scratchpad))
    ]
    # Without a scratchpad the model gives no values to classify.
    counts = {name: (np.array(classes) == name) & scratchpad for name in NODE_CLASSES}
    computed = nodes.assign(nodes=1, **counts)[nodes.layer > 0]
    table = computed.groupby(["graph", "size", "layer"], as_index=False).agg(
        dict.fromkeys(["exposure", "other"], "mean") | dict.fromkeys(["nodes", *counts], "sum")
    )
    right = saved.accuracy.to_numpy(bool)[table.graph]
    return table.assign(right=right, seed=values["seed"], scratchpad=scratchpad)


def _problems(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each model and problem. Logarithms keep the first layer from swamping the rest."""
    logs = table.assign(exposure=np.log1p(table.exposure), other=np.log1p(table.other))
    keys = ["kind", "scratchpad", "seed", "split", "size", "graph", "right"]
    sums = dict.fromkeys(["nodes", *NODE_CLASSES], "sum")
    return logs.groupby(keys, as_index=False).agg({"exposure": "mean", "other": "mean"} | sums)


def _claims(table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    for kind, problems in _problems(table).groupby("kind"):
        for scratchpad, own in problems.groupby("scratchpad"):
            name = f"Graphs, {kind} {'with' if scratchpad else 'without'} a scratchpad"
            scores = own.groupby(["split", "seed"]).right.mean()
            yield Claim(
                f"{name}: at least 90% on trained sizes, and under half of that on larger ones",
                f"{percent(scores['id'])} against {percent(scores['ood'])}",
                bool(scores["id"].median() >= max(0.9, 2 * scores["ood"].median())),
            )
            yield from _exposure_claims(name, own)
        yield from _error_claims(f"Graphs, {kind}", table[(table.kind == kind) & table.scratchpad])


def _exposure_claims(name: str, problems: pd.DataFrame) -> Iterator[Claim]:
    claim = f"{name}: within a size, right answers have better exposed subgraphs"
    rows = [
        {column: auroc(own[column], own.right, own["size"]) for column in ("exposure", "other")}
        for _, own in problems.groupby("seed")
        if _comparable(own).sum() >= _FEWEST
    ]
    if len(rows) < 3:
        yield Claim(claim, "too few seeds have both right and wrong answers at one size")
        return
    found = pd.DataFrame(rows)
    measured = f"AUROC {number(found.exposure)}, {len(found)} seeds"
    exposed = bool(found.exposure.min() > 0.5)
    yield Claim(claim, measured, exposed)
    claim = f"{name}: and more so in their own training set than in another like it"
    own = higher(claim, found.exposure, found.other, number)
    yield own._replace(holds=exposed and own.holds)


def _comparable(problems: pd.DataFrame) -> pd.Series:
    """For each size, the rarer of its right and wrong answers."""
    return problems.groupby("size").right.agg(lambda right: min(right.sum(), (~right).sum()))


def _shares(rows: pd.DataFrame, *keys: str) -> pd.DataFrame:
    sums = rows.groupby(list(keys))[["nodes", *NODE_CLASSES]].sum()
    return sums.div(sums.pop("nodes"), axis=0)


def _error_claims(name: str, table: pd.DataFrame) -> Iterator[Claim]:
    correct, restored, propagated, local = NODE_CLASSES
    longer = table[table.split == "ood"]
    # In one size, since larger problems are both deeper and harder.
    nearest = longer[longer["size"] == longer["size"].iloc[0]]
    by_layer = _shares(nearest, "layer", "seed")[correct]
    claim = f"{name}: beyond the trained sizes, fully correct nodes thin out with depth"
    yield higher(claim, by_layer[nearest.layer.min()], by_layer[nearest.layer.max()])
    for words, rows in (("trained", table[table.split == "id"]), ("larger", longer)):
        shares = _shares(rows, "seed")
        claim = f"{name}: at {words} sizes, propagation errors outnumber local ones"
        yield higher(claim, shares[propagated], shares[local])
    lucky = _problems(longer).query("right")
    yield Claim(
        f"{name}: most right answers at larger sizes have an error in their graph",
        f"{(lucky[restored] > 0).sum()} of {len(lucky)}, over all seeds",
        bool((lucky[restored] > 0).mean() > 0.5) if len(lucky) >= _FEWEST else None,
    )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((12, 6.6), layout="constrained")
    problems = _problems(table)
    for (scores, exposure, classes), kind in zip(figure.subplots(2, 3), KINDS, strict=True):
        own, layers = problems[problems.kind == kind], table[table.kind == kind]
        sizes = list(own.sort_values(["split", "size"])["size"].unique())
        means = own.groupby(["scratchpad", "size", "seed"], as_index=False).right.mean()
        series = {
            ("direct", "scratchpad")[bool(k)]: v for k, v in means.groupby("scratchpad").right
        }
        draw_against(scores, means.assign(at=means["size"].map(sizes.index)), "at", series)
        scores.set_xticks(range(len(sizes)), sizes)
        scores.axvline(own[own.split == "id"]["size"].nunique() - 0.5, color="grey", ls=":")
        scores.set(title=kind, xlabel="size: trained, then larger", ylabel="right answers")
        scores.legend()

        direct = own[~own.scratchpad]
        size = _comparable(direct).idxmax()
        rows = layers[~layers.scratchpad & (layers["size"] == size)]
        means = rows.groupby(["right", "layer", "seed"], as_index=False).exposure.mean()
        series = {("wrong", "right")[bool(k)]: v for k, v in means.groupby("right").exposure}
        draw_against(exposure, means, "layer", series)
        exposure.set_yscale("symlog", linthresh=0.1)
        exposure.yaxis.set_major_formatter("{x:g}")
        exposure.set(title=f"direct answers at size {size}", xlabel="layer", ylim=(0, None))
        exposure.set_ylabel("mean exposure of a node")
        exposure.legend()

        size = own[own.split == "ood"]["size"].min()
        shares = _shares(layers[layers.scratchpad & (layers["size"] == size)], "layer")
        colors = style.shades(len(NODE_CLASSES))[::-1]
        classes.stackplot(shares.index, shares.T, colors=colors, labels=NODE_CLASSES, ec="white")
        classes.set(title=f"scratchpads at size {size}", xlabel="layer", ylabel="share of nodes")
        classes.set_xticks(shares.index)
        classes.margins(0)
    figure.legend(*classes.get_legend_handles_labels(), loc="outside lower right", ncols=4)
    return {"graphs": figure}


PART = Part(_sweeps, _claims, _figures, _measure)
