import pandas as pd
import pytest

from compjax import InputError
from compjax.retrieval import Collection, read_collection
from tests.retrieval.toys import DOCUMENTS, JUDGMENTS, QUERIES, write_beir


@pytest.fixture
def beir(tmp_path):
    return write_beir(tmp_path / "beir")


def test_the_beir_layout_is_read(beir):
    found = read_collection(beir)
    assert (found.documents, found.judgments, found.judged) == (DOCUMENTS, JUDGMENTS, [*QUERIES])


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("qrels/test.tsv", "q77\td1\t1", "name 1 unknown query: 'q77'"),
        ("qrels/test.tsv", "q1\td1\thigh", r"test.tsv, row 26: give a query's id"),
        ("qrels/test.tsv", "q1\td1\t0", "row 26 contradicts"),
        ("corpus.jsonl", '{"_id": "d1", "text": ""}', "row 21: the id 'd1' was used before"),
        ("corpus.jsonl", '{"_id": "e", "te', "row 21: this is not JSON"),
        ("queries.jsonl", '{"id": 1, "text": "a"}', 'row 8: give each line an object with "_id"'),
    ],
)
def test_a_faulty_collection_is_refused(beir, name, line, message):
    with (beir / name).open("a") as file:
        file.write(line)
    with pytest.raises(InputError, match=message):
        read_collection(beir)


def test_judgments_are_read_by_their_names(beir):
    table = pd.read_csv(beir / "qrels/test.tsv", sep="\t")
    table.iloc[:, ::-1].to_csv(beir / "qrels/test.tsv", sep="\t")
    assert read_collection(beir).judgments == JUDGMENTS


def test_a_wrong_folder_split_or_ids_are_explained(beir):
    with pytest.raises(InputError, match=r"has no corpus.jsonl"):
        read_collection(beir.parent)
    with pytest.raises(InputError, match="'dev'; available: test"):
        read_collection(beir, "dev")
    with pytest.raises(InputError, match="no document of the collection is judged relevant"):
        Collection(DOCUMENTS, QUERIES, {"q0": {"0": 1}})
