"""Questions that may have any number of right options."""

import pyarrow.parquet as pq
import pytest

from prefixscore import RowError, UsageError
from prefixscore.tasks import DecideTask
from prefixscore.tasks._decide.questions import parse_questions

LABELS = ["joy", "anger", "fear, or worry", "love", "pride"]
MULTI = {"type": "multi", "question": "How do they feel?", "options": LABELS}


@pytest.mark.parametrize(
    ("text", "each"),
    [("Mood?", 'Mood?\nDoes "{}" apply?'), ("Is there {option}?", "Is there {}?")],
)
def test_each_option_is_asked_as_a_boolean(decider, text, each):
    booleans = [{"type": "boolean", "question": each.format(label)} for label in LABELS]
    multi, *alone = decider.decide("It is late.", [MULTI | {"question": text}, *booleans])
    expected = {str(n): answer["probability"] for n, answer in enumerate(alone)}
    assert multi["distribution"] == pytest.approx(expected, abs=1e-4)
    assert multi["values"] == [str(n) for n, answer in enumerate(alone) if answer["value"]]


@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        ("3,4", {"index": [3, 4], "one-based": [2, 3]}),
        ("[0 4]", {"index": [0, 4]}),
        (5, {"one-based": [4]}),
        (["love", "joy"], {"text": [0, 3]}),
        ("fear, or worry", {"text": [2]}),
        ('joy, "fear, or worry"', {"text": [0, 2]}),
        ("A, C", {"letter": [0, 2]}),
        ([0, 1, 0, 1, 0], {"flags": [1, 3]}),
        ("0,0,0,0,0", {"flags": []}),
        ({"joy": True, "love": False}, {"text": [0]}),
    ],
)
def test_gold_names_several_options(gold, expected):
    [question] = parse_questions([MULTI | {"gold": gold}])
    flags = {name: [n in right for n in range(5)] for name, right in expected.items()}
    assert question.gold_readings() == flags


def test_an_empty_list_is_gold_and_an_unknown_label_is_not():
    none, unknown = parse_questions([MULTI | {"gold": []}, MULTI | {"gold": "joy,envy"}])
    assert none.gold_readings()["index"] == none.gold_readings()["text"] == [0] * 5
    with pytest.raises(RowError, match="'joy,envy' is not a list of its 5 options"):
        unknown.gold_readings()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"question": "Q?", "questions": [MULTI]}, "either --question or"),
        ({"candidates": LABELS}, "needs --question"),
        ({"question": "Q?", "multi_label": True}, "needs --question and --candidates-file"),
        ({"question": "Q?", "candidates": ["a", "b", " a"]}, "'a' is listed twice"),
    ],
)
def test_a_question_that_is_given_wrongly_is_refused(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        DecideTask(**options)


def test_a_file_in_the_layout_of_goemotions_is_tagged_by_one_command(
    cli, scorer, tiny_model, tmp_path
):
    (tmp_path / "test.tsv").write_text("So proud of you\t3,4\tea1\nIt is late, again\t0\teb2\n")
    (tmp_path / "emotions.txt").write_text("\n".join(LABELS))
    done = cli(
        *("decide", tmp_path / "test.tsv", tmp_path / "out", "--model", tiny_model, "--no-ray"),
        *("--no-header", "--state-column", "column_1", "--gold-column", "column_2"),
        *("--question", MULTI["question"], "--candidates-file", tmp_path / "emotions.txt"),
        "--multi-label",
    )
    assert done.status == 0, done.err
    for row in pq.read_table(tmp_path / "out").to_pylist():
        [answer], [alone] = row["answers"], scorer.decide(row["column_1"], [MULTI])
        shares = [entry["probability"] for entry in answer["distribution"]]
        assert shares == pytest.approx(list(alone["distribution"].values()), abs=1e-4)
        assert answer["values"] == [LABELS[int(key)] for key in alone["values"]]
