"""Whether Transformers match fragments of the computations that they were trained on."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import compjax
from compjax.exposure import subgraph_exposure
from compjax.exposure.graphs import NODE_CLASSES
from experiments.drawing import draw_against
from experiments.evidence import (
    Claim,
    all_of,
    at_least,
    at_most,
    auroc,
    by_seed,
    exceeds,
    mean,
    number,
    percent,
    positive,
)
from experiments.exposure.computations import KINDS
from experiments.exposure.configs import COSINE, problem_config
from experiments.exposure.scratchpads import Corpus, corpus_of, scratchpad_task
from experiments.study import Changes, Part, Runs, Scale, Sweep

_FEWEST = 10  # Right answers, and wrong ones, for a comparison of the two.
_DEPARTURE = "a small model trains from scratch"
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
        "grid.seed": (0, 1, 2, 3, 4),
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
    """A row for each model and size of problem."""
    tables = []
    for kind, run in runs.items():
        found = corpus_of(run.config["problem"])
        nodes = {split: _nodes(found, split) for split in ("id", "ood")}
        for member in run.results.member[run.results.status == "ok"]:
            values = run.member(member).values
            layers = pd.concat(_of_member(run, member, s, found, nodes[s]) for s in nodes)
            keys = {"seed": values["seed"], "scratchpad": values["problem.scratchpad"]}
            tables.append(_by_size(layers).assign(kind=kind, **keys))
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
    """A row for each test problem and layer of its graph."""
    saved, scratchpad = (
        run.predictions(member, split),
        run.member(member).values["problem.scratchpad"],
    )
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
    return table.assign(right=right, split=split)


def _by_size(layers: pd.DataFrame) -> pd.DataFrame:
    """One model's scores. Its AUROCs compare within each size, and are the same in every row."""
    _, restored, propagated, local = NODE_CLASSES
    # Logarithms keep the first layer from swamping the rest.
    logs = layers.assign(exposure=np.log1p(layers.exposure), other=np.log1p(layers.other))
    problems = logs.groupby(["split", "size", "graph", "right"], as_index=False).agg(
        {"exposure": "mean", "other": "mean", restored: "sum"}
    )
    mixed = problems.groupby("size").right.agg(lambda right: min(right.sum(), (~right).sum())).sum()
    scores = {
        f"auroc_{column}": auroc(problems[column], problems.right, problems["size"])
        for column in ("exposure", "other")
    }
    rows = []
    for (split, size), own in layers.groupby(["split", "size"]):
        sums = own.groupby("layer")[["nodes", propagated, local]].sum()
        wrong = (sums[propagated] + sums[local]) / sums.nodes
        answers = problems[problems["size"] == size]
        row = {"split": split, "size": size, "accuracy": answers.right.mean()}
        row |= {"wrong_first": wrong.iloc[0], "wrong_last": wrong.iloc[-1]}
        row |= {"propagated": sums[propagated].sum() / sums.nodes.sum()}
        row |= {"local": sums[local].sum() / sums.nodes.sum()}
        row["lucky"] = (answers[restored][answers.right] > 0).mean()
        rows.append(row | (scores if mixed >= _FEWEST else dict.fromkeys(scores, np.nan)))
    return pd.DataFrame(rows)


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    for (kind, scratchpad), rows in table.groupby(["kind", "scratchpad"]):
        name = f"{kind.capitalize()} {'with' if scratchpad else 'without'} a scratchpad"
        trained, larger = (mean(by_seed(rows, "accuracy", split=s)) for s in ("id", "ood"))
        own, other = (by_seed(rows, f"auroc_{column}") for column in ("exposure", "other"))
        claims = [
            all_of(
                "trained sizes are solved, and larger ones are not",
                at_least("Trained", trained, 0.9),
                at_most("Larger", larger, 0.5),
            ),
            all_of(
                "within a size, right answers have better exposed subgraphs",
                positive("The AUROC less 0.5", mean(own - 0.5), 0.05, number),
                exceeds("Against another training set", own, other, 0.05),
            ),
            *(_error_claims(rows[rows.split == "ood"]) if scratchpad else ()),
        ]
        yield from (c._replace(claim=f"{name}: {c.claim}").departing(_DEPARTURE) for c in claims)


def _error_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    # Of values, since a node's being fully correct depends on all its ancestors' by definition.
    claim = "at larger sizes, wrong values are commoner in the last layer than in the first"
    yield exceeds(claim, by_seed(rows, "wrong_last"), by_seed(rows, "wrong_first"), 0.05, percent)
    claim = "at larger sizes, propagation errors outnumber local ones"
    yield exceeds(claim, by_seed(rows, "propagated"), by_seed(rows, "local"), 0.05, percent)
    claim = "most right answers at larger sizes have an error in their graph"
    yield at_least(claim, mean(by_seed(rows, "lucky")), 0.5)


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((9, 3.4), layout="constrained")
    for ax, kind in zip(figure.subplots(1, 2, sharey=True), KINDS, strict=True):
        rows = table[table.kind == kind]
        sizes = list(rows.sort_values(["split", "size"])["size"].unique())
        series = {
            ("direct", "with a scratchpad")[bool(k)]: v
            for k, v in rows.groupby("scratchpad").accuracy
        }
        draw_against(ax, rows.assign(at=rows["size"].map(sizes.index)), "at", series)
        ax.set_xticks(range(len(sizes)), sizes)
        ax.axvline(rows[rows.split == "id"]["size"].nunique() - 0.5, color="grey", ls=":")
        ax.set(title=kind, xlabel="size: trained, then larger")
    figure.axes[0].set_ylabel("right answers: median and range")
    figure.axes[0].legend()
    return {"graphs": figure}


PART = Part(_sweeps, _claims, _figures, _measure)
