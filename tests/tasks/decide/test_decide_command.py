import json

import pyarrow.parquet as pq
import pytest

TEAM = {"id": "team", "question": "Which team?", "options": {"b": "billing", "d": "delivery"}}


@pytest.fixture
def decide(cli, tiny_model, tmp_path):
    """Asks the questions, given as a file's bytes, of three tickets of which one is blank."""
    (tmp_path / "in.csv").write_text("text,team\nI was billed twice,b\n ,b\nIt is late,d\n")

    def run(questions, *more):
        (tmp_path / "questions.json").write_bytes(questions)
        files = [tmp_path / "in.csv", tmp_path / "out"]
        asked = ["--state-column", "text", "--questions-file", tmp_path / "questions.json"]
        return cli("decide", *files, "--model", tiny_model, "--no-ray", *asked, *more)

    return run


@pytest.mark.parametrize("questions", [[TEAM], TEAM, {"questions": [TEAM]}])
def test_a_questions_file_is_asked_of_every_row(decide, scorer, tmp_path, questions):
    done = decide(json.dumps(questions).encode("utf-16"), "--gold-column", "team")
    billed, blank, late = pq.read_table(tmp_path / "out").to_pylist()
    assert done.status == 0
    assert blank["error"].startswith("bad state")
    right = 0
    for row in (billed, late):
        [answer], [alone] = row["answers"], scorer.decide(row["text"], [TEAM])
        assert answer["top_probability"] == pytest.approx(alone["top_probability"], abs=1e-4)
        right += answer["value"] == row["team"]
    assert f"Accuracy {right / 2:.1%}" in " ".join(done.out.split())


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"Which team?", "not valid JSON"),
        (b'[{"id": "x"}]', "question 'x'"),
        (b"[]", "no questions"),
    ],
)
def test_a_bad_questions_file_stops_the_run(decide, tmp_path, content, complaint):
    done = decide(content)
    assert done.status == 2
    assert "questions.json" in done.err and complaint in done.err
    assert not (tmp_path / "out").exists()


def test_a_resume_refuses_other_questions(decide):
    assert decide(json.dumps([TEAM]).encode()).status == 0
    done = decide(json.dumps([TEAM | {"question": "Who?"}]).encode())
    assert done.status == 2
    assert "--questions" in done.err
