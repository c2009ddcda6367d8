"""Nested values as `to_csv` writes them into cells."""

import csv
import json

import datasets
import pyarrow.parquet as pq
import pytest

from prefixscore import RowError
from prefixscore._text.nested import parse_nested
from tests.support import CASES

TALK = [
    {"role": "user", "content": 'It\'s "late"\n\\ ] é 😀'},
    {"role": "assistant", "content": ""},
]
VALUES = {
    "texts": ["a", "b c", "it's", "'", "array([1])"] * 9,
    "numbers": list(range(-50, 50)),
    "floats": [0.5, 1.0, -2e-9, 1e30],
    "truths": [True, False],
    "messages": TALK,
    "rows": [[1, 2], [3], []],
    "choices": {
        "text": ["ice", "fire's heat"],
        "label": [0, 1],
        "none": None,
        "more": {"a": [0.5]},
    },
    "questions": [{"question": "Late?", "options": ["a", "b"]}, {"question": "So?", "options": []}],
}


def test_what_datasets_writes_to_csv_is_read_back(tmp_path):
    datasets.Dataset.from_list([VALUES]).to_csv(tmp_path / "rows.csv")
    with open(tmp_path / "rows.csv", newline="", encoding="utf-8") as file:
        [row] = csv.DictReader(file)
    assert {name: parse_nested(cell, "") for name, cell in row.items()} == VALUES


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (repr(VALUES), VALUES),
        (json.dumps(VALUES), VALUES),
        ("[np.str_('a'), np.int64(2)]", ["a", 2]),
        ("array([list([1]), list([])], shape=(2,), dtype='<U3')", [[1], []]),
        ("{0: ('a',)}", {0: ["a"]}),
    ],
)
def test_other_ways_to_print(text, value):
    assert parse_nested(text, "") == value


@pytest.mark.parametrize(
    "text", ["", "a", "[a]", "['it''s']", "[1-2]", "[1,,2]", "[[1]", "[1] 2", "{'a'}", "[f(1)]"]
)
def test_nothing_else_is_guessed_at(text):
    with pytest.raises(RowError, match="is not valid JSON"):
        parse_nested(text, "bad cell")


def test_a_list_that_numpy_shortened_is_refused():
    with pytest.raises(RowError, match="in place of some items"):
        parse_nested("[   0    1    2 ... 1997 1998 1999]", "bad cell")


ASKED = {"role": "user", "content": "Is the shop open?"}
ARC_FLAGS = "--template={question}", "--candidates-column=choices.text", "--gold-column=answerKey"


@pytest.mark.parametrize(
    ("name", "command", "twin"),
    [
        (
            "arc_to_csv.csv",
            ["score", *ARC_FLAGS],
            {
                "question": "Which is cold?",
                "choices": {"text": ["ice", "fire's heat"], "label": ["A", "B"]},
                "answerKey": "A",
            },
        ),
        (
            "pairs_to_csv.csv",
            ["pairs"],
            {
                "chosen": [ASKED, {"role": "assistant", "content": "Yes, until six."}],
                "rejected": [ASKED, {"role": "assistant", "content": "No."}],
            },
        ),
    ],
)
def test_a_csv_file_gives_the_results_of_its_json_twin(
    name, command, twin, cli, tiny_model, tmp_path
):
    def results(source, out):
        run = cli(*command, source, out, "--model", tiny_model, "--no-ray", "--strict")
        assert run.status == 0, run.out + run.err
        return pq.read_table(out).drop_columns([*twin, "source_file"])

    (source := tmp_path / "twin.json").write_text(json.dumps([twin]))
    assert results(CASES / "faults" / name, tmp_path / "a") == results(source, tmp_path / "b")
