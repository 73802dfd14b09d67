"""A small collection that several tests share."""

import json

from compjax.priming.texts import filler_texts
from compjax.retrieval import Collection

DOCUMENTS = {f"d{i}": text for i, text in enumerate(filler_texts("training")[:20])}
QUERIES = {f"q{i}": " ".join(DOCUMENTS[f"d{i}"].split()[1:5]) for i in range(6)}
JUDGMENTS = {f"q{i}": {f"d{i}": 2, f"d{i + 1}": 1, f"d{i + 7}": 1, "d19": 0} for i in range(6)}
COLLECTION = Collection(DOCUMENTS, QUERIES, JUDGMENTS)


def write_beir(folder):
    """`COLLECTION` as Windows would save it, with one query that nobody judged."""
    (folder / "qrels").mkdir(parents=True)
    halves = {key: text.split(" ", 1) for key, text in DOCUMENTS.items()}
    files = {
        "corpus.jsonl": [
            json.dumps({"_id": k, "title": a, "text": b}) for k, (a, b) in halves.items()
        ],
        "queries.jsonl": [
            json.dumps({"_id": k, "text": t}) for k, t in (QUERIES | {"x": "y"}).items()
        ],
        "qrels/test.tsv": ["query-id\tcorpus-id\tscore"]
        + [f"{q}\t{d}\t{grade}" for q, grades in JUDGMENTS.items() for d, grade in grades.items()],
    }
    for name, lines in files.items():
        (folder / name).write_text("\r\n".join(lines) + "\r\n", "utf-8-sig")
    return folder
