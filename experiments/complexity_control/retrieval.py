"""Do the nearest training rows give a small-init model its facts back?

The answer's distribution is (1 − w) · the model's + w · the labels of the k nearest training rows,
as in a kNN language model (arXiv 1911.00172). Each member takes the space in which rows are near,
k and w that are best on `validation`, which has no held-out pair.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import softmax

import compjax
from compjax import analysis
from compjax.report import style
from compjax.report.panels import at
from experiments.complexity_control import sweeps
from experiments.evidence import Claim, at_least, beats, by_seed, difference
from experiments.study import Part, Runs, Scale

_SPACES = ("tokens", "block_0/output", "final")
_NEIGHBOURS, _WEIGHTS = (1, 4, 16), np.linspace(0, 1, 11)
_SPLITS = ("validation", "memory", "id", "ood")
_OOD_MARGIN = 0.02


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    return runs["facts"].map(_methods, steps=-1)


def _methods(snapshot: compjax.Snapshot) -> Iterator[Mapping[str, object]]:
    """The model alone, with its best retrieval in each space, and that retrieval alone."""
    rows = snapshot.task.rows
    own = {
        s: softmax(analysis.activations(snapshot.apply_fn, snapshot.params, rows[s][0]), axis=1)
        for s in _SPLITS
    }
    one_hot = np.eye(own["ood"].shape[1], dtype=np.float32)

    def scores(answers: dict[str, np.ndarray], splits: Sequence[str] = _SPLITS) -> dict[str, float]:
        return {s: float(np.mean(answers[s].argmax(axis=1) == rows[s][1])) for s in splits}

    yield {"method": "model"} | scores(own)
    for space in _SPACES if snapshot.values["gamma"] > 0.5 else ():
        store = _features(snapshot, space, "train")
        found = {
            s: rows["train"][1][nearest(_features(snapshot, space, s), store)] for s in _SPLITS
        }
        votes = {
            k: {s: one_hot[found[s][:, :k]].mean(axis=1) for s in _SPLITS} for k in _NEIGHBOURS
        }
        mixes = {
            (w, k): {s: (1 - w) * own[s] + w * votes[k][s] for s in _SPLITS}
            for w, k in itertools.product(_WEIGHTS, _NEIGHBOURS)
        }
        # Of equals this takes the first, which trusts retrieval least.
        w, k = max(mixes, key=lambda choice: scores(mixes[choice], ["validation"])["validation"])
        yield {"method": "mixed", "space": space, "k": k, "w": w} | scores(mixes[w, k])
        yield {"method": "neighbours", "space": space, "k": k, "w": 1.0} | scores(votes[k])


def _features(snapshot: compjax.Snapshot, space: str, split: str) -> np.ndarray:
    x = snapshot.task.rows[split][0]
    if space == "tokens":
        return np.eye(snapshot.task.sizes["vocab_size"], dtype=np.float32)[x].reshape(len(x), -1)
    return analysis.activations(snapshot.apply_fn, snapshot.params, x, space)[space].reshape(
        len(x), -1
    )


@compjax.jit
def nearest(queries: jax.Array, store: jax.Array) -> jax.Array:
    """For each query, the 16 rows of the store with the largest cosines, nearest first."""
    store /= jnp.linalg.norm(store, axis=1, keepdims=True)
    return jax.lax.map(
        lambda q: jax.lax.top_k(store @ q, max(_NEIGHBOURS))[1], queries, batch_size=256
    )


def _arms(table: pd.DataFrame, decay: float) -> tuple[pd.DataFrame, ...]:
    """At γ = 0.8, by member: the model, with its best retrieval, and that retrieval alone."""
    small = at(table, gamma=0.8, weight_decay=decay)
    mixed = small[small.method == "mixed"]
    best = mixed.loc[mixed.groupby("member").validation.idxmax()]
    alone = small[small.method == "neighbours"].merge(best[["member", "space"]])
    return tuple(rows.set_index("member") for rows in (small[small.method == "model"], best, alone))


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    weak, *strong = sorted(table.weight_decay.unique())
    large, small = (
        by_seed(table, "memory", gamma=g, weight_decay=weak, method="model") for g in (0.3, 0.8)
    )
    yield beats(f"At λ = {weak:g}, γ = 0.3 recalls more facts than γ = 0.8", large, small)
    for decay in strong:
        plain, helped, _ = _arms(table, decay)
        setting = f"At γ = 0.8 and λ = {decay:g}, retrieval"
        yield beats(
            f"{setting} restores recall", by_seed(helped, "memory"), by_seed(plain, "memory")
        )
        change = difference(by_seed(helped, "ood"), by_seed(plain, "ood"))
        found = at_least(f"{setting} costs at most 2 points of OOD accuracy", change, -_OOD_MARGIN)
        yield found.noting("that is the change").given(
            helped.w.median() > 0, "nothing is retrieved"
        )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    decays = sorted(table.weight_decay.unique())
    figure = Figure((3.2 * len(decays), 3.7), layout="constrained")
    axes = figure.subplots(1, len(decays), sharex=True, sharey=True)
    names = ("the model", "with retrieval", "retrieval alone")
    for ax, decay in zip(axes, decays, strict=True):
        looks = zip(names, _arms(table, decay), style.shades(3), style.MARKERS, strict=False)
        for name, rows, color, marker in looks:
            ax.scatter(rows.memory, rows.ood, color=color, marker=marker, label=name, alpha=0.85)
        ax.set(title=f"γ = 0.8, λ = {decay:g}", xlabel="recall of facts in new rows")
    axes[0].set(ylabel="OOD accuracy", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return {"retrieval": figure}


PART = Part(sweeps.retrieval, _claims, _figures, _measure)
