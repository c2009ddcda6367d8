"""A template reaches the model as it was written, or is refused."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from prefixscore import UsageError
from prefixscore._text.escapes import quoted, read_typed
from prefixscore.tasks import ScoreTask
from tests.batch.jobs import log_probs
from tests.support import near

LATEX = r"Is {a} \times 2 \neq 5?"
PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"a": 3, "candidates": [" yes", " no"]}))
    return tmp_path / "in.jsonl"


def test_python_and_a_file_keep_backslashes(scorer, score, source, tmp_path):
    expected = near([own.log_prob for own in scorer.score(LATEX.format(a=3), [" yes", " no"])])
    table = pa.table({"a": [3], "candidates": [[" yes", " no"]]})
    assert log_probs(scorer(table, task=ScoreTask(template=LATEX))) == expected

    (file := tmp_path / "template.txt").write_text(LATEX)
    assert score(source, "--template-file", file).status == 0
    assert log_probs(pq.read_table(tmp_path / "out")) == expected
    assert r"3 \\times 2 \\neq" in score(source, "--template-file", file, "--preview").out
    assert "not both" in score(source, "--template-file", file, "--template={a}").err


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("score", "--template"),
        ("score", "--baseline"),
        ("score", "--candidate"),
        ("loss", "--template"),
    ],
)
def test_the_command_line_refuses_latex(cli, source, tiny_model, command, flag):
    run = cli(command, source, "--preview", "--model", tiny_model, flag, LATEX)
    assert run.status == 2 and rf"{flag} has \times" in run.err and "--template-file" in run.err


@pytest.mark.parametrize("text", [r"a \ne b", r"$\theta_1$", r"\textbf{{x}}", r"\nu", r"a\\n"])
def test_other_commands_and_a_doubled_backslash_are_refused(text):
    with pytest.raises(UsageError, match="would be read as"):
        read_typed("--template", text)


def test_newlines_and_tabs_before_words_are_expanded():
    typed = r"\frac12\nanswer:\ntext\tlabel\nd) x\ne) y\nnote"
    assert read_typed("--template", typed) == "\\frac12\nanswer:\ntext\tlabel\nd) x\ne) y\nnote"


def test_a_preview_tells_a_tab_from_latex():
    assert quoted("2 \times 3 \\times\nAnswer") == r"'2 \x09imes 3 \\times\nAnswer'"


@pytest.mark.parametrize("flags", [[], ["--group-prefixes"]])
def test_an_empty_template_scores_the_candidates_alone(scorer, score, source, tmp_path, flags):
    assert score(source, "--template", "", *flags).status == 0
    expected = [own.log_prob for own in scorer.score("", [" yes", " no"])]
    assert log_probs(pq.read_table(tmp_path / "out")) == near(expected)


@pytest.mark.parametrize(
    "image",
    [
        {"bytes": PNG, "path": None},
        [{"bytes": PNG}],
        {"bytes": None, "path": "cat.png"},
        str({"bytes": PNG, "path": None}),
        "data:image/png;base64,iVBORw0KGgo=",
        Image.new("RGB", (1, 1)),
    ],
    ids=["datasets", "listed", "path", "csv", "url", "pillow"],
)
def test_an_image_in_a_field_fails_its_row(scorer, image):
    task = ScoreTask(template="{image} What is this?", candidates=[" a cat"])
    bad, good = scorer([{"image": image}, {"image": {"bytes": 12, "b": "data: none"}}], task=task)
    assert bad["error"] == "bad field: 'image' holds an image or other bytes, not text"
    assert good["error"] is None


def test_so_does_one_in_an_arrow_struct(scorer):
    task = ScoreTask(template="{image} What is this?", candidates=[" a cat"])
    images = [{"bytes": PNG, "path": "a"}, {"bytes": None, "path": "a.jpg"}, {"path": "a.py"}]
    errors = scorer(pa.table({"image": images}), task=task)["error"].to_pylist()
    assert [error and error[:9] for error in errors] == ["bad field", "bad field", None]
