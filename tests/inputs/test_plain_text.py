"""`--format`, and text files that are documents."""

import gzip
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from prefixscore import UsageError
from prefixscore._inputs.formats import plain
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import scan_inputs
from prefixscore._table.rows import READ_ERROR
from prefixscore.tasks import PerplexityTask, ScoreTask
from tests.tasks.support import read_output

STORY = '"It is late," she said; he, too, left.\n\n  The café\u2028was shut.\t| \nThe end.'
LINES = ['"It is late," she said; he, too, left.', "  The café\u2028was shut.\t|", "The end."]


def read(path, column="text", task=None, **options):
    task, options = task or PerplexityTask(), InputOptions(**options)
    inputs = scan_inputs(parse_location(str(path)), task, options=options)
    return pa.concat_tables(inputs.tables())[column].to_pylist()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("story.txt", STORY.encode()),
        ("story.txt", f"{STORY} \n\n".encode()),
        ("story", STORY.replace("\n", "\r\n").encode("utf-8-sig")),
        ("story.TXT", STORY.replace("\n", "\r").encode("utf-16")),
        ("story.txt.gz", gzip.compress(STORY.encode(), mtime=0)),
    ],
    ids=["plain", "last newline", "windows", "utf-16", "compressed"],
)
def test_a_text_file_is_one_document_or_one_a_line(name, data, tmp_path, caplog):
    (file := tmp_path / name).write_bytes(data)
    assert read(file) == read(file, format="text") == [STORY]
    assert "end in white space" in caplog.text
    assert read(file, format="lines") == LINES
    assert read(file, format="lines", limit=2) == LINES[:2]


def test_a_folder_of_text_files_has_a_row_for_each(tmp_path):
    for name in ("a.txt", "b.txt", "README.md", "c.md", "d.png"):
        (tmp_path / name).write_text(f"This is {name}")
    assert read(tmp_path) == ["This is a.txt", "This is b.txt"]
    assert read(tmp_path, format="text") == [f"This is {n}" for n in ("a.txt", "b.txt", "c.md")]
    (tmp_path / "rows.jsonl").write_text('{"text": "A row"}')
    assert read(tmp_path) == ["A row"]


def test_a_text_file_with_a_header_is_still_a_table(tmp_path, caplog):
    for name, text in (("a.txt", "id\tText\n1\tOne\n"), ("b.txt", "text\nOne\n")):
        (tmp_path / name).write_text(text)
        assert read(tmp_path / name) == ["One"] and read(tmp_path / name, format="text") == [
            text[:-1]
        ]
    assert "--format text reads it as one document" in caplog.text
    assert read(
        tmp_path / "b.txt", "column_1", PerplexityTask(text_column="column_1"), no_header=True
    ) == ["text", "One"]
    (tmp_path / "c.txt").write_text("A story.")
    with pytest.raises(UsageError, match=r"b.txt looks like a table, and .*c.txt like a document"):
        read(tmp_path)
    (tmp_path / "c.txt").write_text("Words, text, and more\nfollow, as, here\n")
    with pytest.raises(UsageError, match=r"line 1 of .* may be a table's header.*--format"):
        read(tmp_path / "c.txt")


def test_other_commands_read_plain_text_only_when_told_to(tmp_path):
    (file := tmp_path / "in.txt").write_text("One\nTwo\n")
    task = ScoreTask(template="{text}:", candidates=[" a"])
    assert read(file, task=task, format="lines") == ["One", "Two"]
    with pytest.raises(UsageError, match="has no column 'text'"):
        read(file, task=task)


def test_format_names_any_other_format_too(tmp_path):
    table, file = pa.table({"id": ["1"], "text": ["One, two"]}), tmp_path / "rows.data"
    writers = {
        "jsonl": lambda: file.write_text(json.dumps(table.to_pylist()[0])),
        "json": lambda: file.write_text(json.dumps(table.to_pylist(), indent=1)),
        "tsv": lambda: file.write_text("id\ttext\n1\tOne, two\n"),
        "csv": lambda: file.write_text('id,text\n1,"One, two"\n'),
        "arrow": lambda: pyarrow.feather.write_feather(table, file),
        "parquet": lambda: pq.write_table(table, file),
    }
    for name, write in writers.items():
        write()
        assert read(file, format=name) == ["One, two"]
    with pytest.raises(UsageError, match="not plain text"):
        read(file, format="text", encoding="latin-1")
    file.write_text("One")
    with pytest.raises(UsageError, match="Name its format with --format"):
        read(file)
    with pytest.raises(UsageError, match="--no-header is for CSV"):
        read(file, format="lines", no_header=True)


def test_bad_bytes_fail_their_row_and_a_huge_document_is_refused(tmp_path, monkeypatch):
    (file := tmp_path / "in.txt").write_bytes("é\né\n\n".encode() + b"\xff\n")
    error = "malformed row: line 4 has bytes that are not text"
    assert read(file, READ_ERROR) == [error]
    assert read(file, READ_ERROR, format="lines") == [None, None, error]
    monkeypatch.setattr(plain, "MAX_DOCUMENT_CHARACTERS", 4)
    with pytest.raises(UsageError, match="try --format lines"):
        read(file)


def test_another_format_is_another_job(cli, tiny_model, tmp_path):
    (tmp_path / "in.txt").write_text("One line")
    command = "perplexity", tmp_path / "in.txt", tmp_path / "out", "--model", tiny_model, "--no-ray"
    assert cli(*command).status == 0
    assert [row["text"] for row in read_output(tmp_path / "out")] == ["One line"]
    assert "--format was None and is now 'lines'" in cli(*command, "--format=lines").err
