"""The three aspects of the binding problem (arXiv 2012.05208), each as one comparison.

Summed features, outer products on withheld pairs and random groups all fail by construction. They
are drawn, and carry no verdict.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from compjax.report import style
from experiments.drawing import draw_against
from experiments.evidence import Claim, beats, by_seed
from experiments.exposure.configs import problem_config
from experiments.exposure.scenes import MOST, VALUES, matched_reader, scene_task, scenes
from experiments.study import Part, Runs, Scale, Sweep

# By what is held out, the codes that are compared.
_CODES = {
    "swaps": ("features", "products", "slots"),
    "pairs": ("products", "mixed_slots", "slots"),
    "count": ("products", "mixed_slots", "slots"),
}
_NOISES, _GROUPINGS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8), ("random", "k-means", "truth")
# Training rows, width, steps, and scenes to segregate.
_SIZES = {
    "smoke": (80, 8, 4, 4),
    "cpu": (20_000, 64, 2000, 200),
    "paper": (200_000, 256, 20_000, 2000),
}


def _sweeps(scale: Scale, out: Path) -> dict[str, Sweep]:
    rows, width, steps, _ = _SIZES[scale]
    training = {"train.steps": steps, "train.batch_size": 128, "grid.learning_rate": 3e-3}
    return {
        f"scenes_{held_out}": Sweep(
            problem_config(
                scale,
                {"code": "slots"},
                training | {"grid.seed": (0, 1, 2, 3, 4), "grid.axes": {"problem.code": codes}},
            ),
            scene_task(held_out, rows),
            lambda config, task: matched_reader(config.problem.code, width),
        )
        for held_out, codes in _CODES.items()
    }


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    """Every member's results; then those of the slot readers on scenes that were segregated."""
    tables = [
        run.results.rename(columns={"problem.code": "code"}).assign(test=name.partition("_")[2])
        for name, run in runs.items()
    ]
    readers = tables[0][(tables[0].code == "slots") & (tables[0].status == "ok")]
    rows = []
    for member, seed in zip(readers.member, readers.seed, strict=True):
        snapshot, rng = runs["scenes_swaps"].snapshot(member), np.random.default_rng(seed)
        x, y = scenes(100 + seed, _SIZES[scale][3], (2, 3, 4))
        for noise in _NOISES:
            for how in _GROUPINGS:
                slots, agreement = zip(
                    *(segregate(s, noise, how, rng) for s in x["slots"]), strict=True
                )
                logits = snapshot.apply_fn(snapshot.params, x | {"slots": np.stack(slots)})
                scores = {"ari": np.mean(agreement), "id_accuracy": np.mean(logits.argmax(-1) == y)}
                rows.append(
                    {"test": "segregation", "seed": seed, "noise": noise, "how": how} | scores
                )
    kept = ["test", "code", "seed", "id_accuracy", "ood_accuracy"]
    return pd.concat([*(table[kept] for table in tables), pd.DataFrame(rows)])


def segregate(
    slots: np.ndarray, noise: float, how: str, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """A scene broken into colour and shape tokens and grouped again; and the adjusted Rand index.

    Each token carries its object's place in the unit square, plus noise.
    """
    objects = slots[slots.any(axis=1)]
    is_colour = np.arange(2 * VALUES) < VALUES
    tokens, truth = (
        np.vstack([objects * is_colour, objects * ~is_colour]),
        np.tile(range(len(objects)), 2),
    )
    tags = rng.random((len(objects), 2))[truth] + noise * rng.normal(size=(len(truth), 2))
    groups = rng.permutation(truth) if how == "random" else truth
    if how == "k-means":
        groups = KMeans(len(objects), n_init=3, random_state=0).fit_predict(tags)
    return np.eye(MOST)[groups].T @ tokens, adjusted_rand_score(truth, groups)


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    for test, words, code in [
        ("pairs", "withheld pairs", "mixed_slots"),
        ("count", "a fourth object", "mixed_slots"),
        ("count", "a fourth object", "products"),
    ]:
        claim = f"On {words}, slots that keep colour and shape apart beat {code.replace('_', ' ')}"
        slots, other = (by_seed(table, "ood_accuracy", test=test, code=c) for c in ("slots", code))
        yield beats(claim, slots, other)


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((13, 3.4), layout="constrained")
    axes = figure.subplots(1, 4, sharey=True)
    titles = {"swaps": "representation: swapped colours", "pairs": "composition: withheld pairs"}
    titles["count"] = "composition: a fourth object"
    for ax, (test, codes) in zip(axes[[0, 2, 3]], _CODES.items(), strict=True):
        rows = table[table.test == test]
        for i, (split, color) in enumerate(zip(("id", "ood"), style.shades(2), strict=True)):
            look = {"color": color, "marker": style.MARKERS[i], "label": ("as trained", "test")[i]}
            ax.scatter(
                rows.code.map(codes.index) + 0.2 * i - 0.1, rows[f"{split}_accuracy"], s=18, **look
            )
        ax.set_xticks(range(len(codes)), [code.replace("_", " ") for code in codes])
        ax.set(title=titles[test], xlim=(-0.5, len(codes) - 0.5), ylim=(-0.05, 1.05))
    rows = table[table.test == "segregation"]
    series = {f"{how} grouping": rows[rows.how == how].id_accuracy for how in _GROUPINGS}
    draw_against(axes[1], rows, "noise", series | {"k-means: ARI": rows[rows.how == "k-means"].ari})
    axes[1].set(title="segregation", xlabel="noise σ of the tokens' places")
    axes[0].set_ylabel("accuracy")
    axes[0].legend(loc="lower right")
    axes[1].legend(fontsize="small", loc="lower left")
    return {"binding": figure}


PART = Part(_sweeps, _claims, _figures, _measure)
