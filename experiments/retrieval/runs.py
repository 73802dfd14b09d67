"""The study's calls of `tune_retriever`, at each scale."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import compjax
from compjax.pretrained.files import Files, require_extra
from compjax.retrieval import Collection, read_collection, structural_triplets
from experiments.study import Scale, configure
from experiments.tiny_checkpoints import write_checkpoint

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Setting(NamedTuple):
    """How much is trained, and on how many triplets."""

    layers: int | None
    triplets: int
    changes: dict[str, Any]


_SMOKE = {
    "train.steps": 2,
    "train.batch_size": 4,
    "grid.seed": (0, 1),
    "grid.scalars.share": (0, 1),
}
_CPU = {"grid.seed": tuple(range(5)), "grid.scalars.share": (0, 1)}
_PAPER = {"grid.seed": tuple(range(5)), "train.steps": 3375, "train.batch_size": 128}
SETTINGS: dict[Scale, dict[str, Setting]] = {
    "smoke": {"top": Setting(1, 16, _SMOKE), "whole": Setting(None, 16, _SMOKE)},
    "cpu": {
        "top": Setting(1, 2000, _CPU),
        "whole": Setting(None, 2000, _CPU | {"train.steps": 100}),
    },
    "paper": {"top": Setting(1, 100_000, _PAPER), "whole": Setting(None, 100_000, _PAPER)},
}


def prepare(scale: Scale) -> None:
    """Fetches the model and the collection."""
    require_extra()
    if scale != "smoke":
        read_collection("cranfield")
        Files.find(MODEL).weights()


def work(name: str, scale: Scale, out: Path) -> pd.DataFrame:
    """One setting's nDCG by query and by seed, and its edits, told apart by `table`."""
    setting = SETTINGS[scale][name]
    triplets = structural_triplets(setting.triplets)
    model: str | Path = MODEL
    collection: str | Collection = "cranfield"
    if scale == "smoke":
        model = write_checkpoint(out / "model", "bert", triplets.to_numpy().ravel())
        ids = triplets.index.astype(str)
        documents = dict(zip(ids, triplets.anchor, strict=True))
        queries = dict(zip("q" + ids, triplets.paraphrase, strict=True))
        collection = Collection(documents, queries, {f"q{i}": {i: 1} for i in ids})
    found = compjax.tune_retriever(
        model,
        collection,
        out / name,
        layers=setting.layers,
        triplets=triplets,
        test_triplets=triplets if scale == "smoke" else None,
        maxsim=True,
        config=configure("retrieval", setting.changes),
    )
    print(*found.notes, sep="\n")

    def ndcg(rows: pd.DataFrame, by: str) -> pd.DataFrame:
        return rows.groupby(["share", "scoring", by], as_index=False, dropna=False).ndcg.mean()

    tables = {"queries": ndcg(found.queries.dropna(subset="share"), "query")}
    tables["seeds"] = ndcg(found.queries, "seed")
    tables["edits"] = found.edits[["share", "scoring", "seed", "kind", "rejected"]]
    return pd.concat(tables, names=["table", None]).reset_index(0)
