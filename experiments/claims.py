"""`python -m experiments.claims` judges the studies' kept tables, and writes what they show."""

import importlib
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from compjax.tables.write import to_csv
from experiments.study import NOT_RUN, ROOT, Part, judge, read_table

STUDIES = {
    "complexity_control": "Complexity control",
    "edge_transformer": "The Edge Transformer",
    "kernel_theory": "Kernel theory",
    "subnetworks": "Subnetworks",
    "exposure": "Exposure",
    "priming": "Priming",
    "retrieval": "Retrieval",
}
_OPENING = """\
# Claims

This page lists what [the studies](../experiments/README.md) found at their `cpu` scale, which has
small models. A figure in brackets is a 95% interval. The studies' page defines the verdicts, and
each study's own page gives its protocol. `make docs` writes this page from their results.
"""


def parts_of(study: str) -> Mapping[str, Part]:
    """A study's parts, by name."""
    return importlib.import_module(f"experiments.{study}.parts").PARTS


def kept_claims(study: str) -> pd.DataFrame:
    """The verdicts on the tables in a study's `results`."""
    folder, judged = ROOT / study / "results", []
    for name, part in parts_of(study).items():
        is_kept = (folder / f"{name}.csv").is_file()
        judged.append(judge(name, part, read_table(folder, name) if is_kept else None))
    return pd.concat(judged)


def files() -> dict[Path, str]:
    """What each study's `claims.csv`, and `docs/claims.md`, should hold."""
    tables = {study: kept_claims(study) for study in STUDIES}
    page = "\n".join([_OPENING, *(_section(study, table) for study, table in tables.items())])
    found = {ROOT / study / "claims.csv": to_csv(table) for study, table in tables.items()}
    return found | {ROOT.parent / "docs" / "claims.md": page}


def _section(study: str, table: pd.DataFrame) -> str:
    text = f"## [{STUDIES[study]}](../experiments/{study}/README.md)\n"
    is_run = table.verdict != NOT_RUN
    if is_run.any():
        text += "\n| Part | Claim | Measured | Verdict |\n|---|---|---|---|\n"
        rows = table[is_run].assign(first=~table.part[is_run].duplicated()).itertuples()
        text += "".join(
            f"| {f'`{r.part}`' * r.first} | {r.claim} | {r.measured} | **{r.verdict}** |\n"
            for r in rows
        )
    if not is_run.all():
        text += f"\nNot run at this scale: {', '.join(f'`{p}`' for p in table.part[~is_run])}.\n"
    return text


if __name__ == "__main__":
    for path, content in files().items():
        path.write_text(content, encoding="utf-8")
