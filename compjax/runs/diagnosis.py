"""What `compjax diagnose` leaves in a run's folder: its test rows, and what the report shows."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from compjax.errors import blame
from compjax.runs.files import write_file, write_json
from compjax.tables.write import to_csv

ROWS, INDEX = "diagnosis.csv", "diagnosis.json"


def save_diagnosis(root: Path, rows: pd.DataFrame, record: dict[str, Any]) -> None:
    """Replaces both files."""
    write_file(root / ROWS, to_csv(rows))
    write_json(root / INDEX, record)


def read_diagnosis(root: Path) -> dict[str, Any] | None:
    """The record, if the folder is a diagnosis.

    Raises:
        InputError: If it is damaged.
    """
    if not (root / INDEX).exists():
        return None
    with blame(f"{root / INDEX} is damaged, so run `compjax diagnose` again"):
        record = json.loads((root / INDEX).read_bytes())
        return record | {"causes": list(record["causes"])}
