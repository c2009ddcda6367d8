"""Files as people save them give the rows that a clean file gives."""

import csv
import gzip
import io
import json
import lzma

import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixscore import RowError, UsageError
from prefixscore._inputs.locations import find_files, parse_location
from prefixscore._inputs.scan import RowReader, scan_inputs
from prefixscore._option_files import read_candidates
from prefixscore._table.rows import READ_ERROR, parse_list, read_rows
from prefixscore.tasks import ScoreTask

ROWS = [
    {"prompt": " café, “ok”;\r\nnext ", "candidates": [" NA", "it's "]},
    {"prompt": "NA", "candidates": ["null", "007"]},
    {"prompt": "1.50", "candidates": ["1.50", 'say "no"']},
]
TABLE = pa.Table.from_pylist(ROWS)
TASK = ScoreTask()


def read(path):
    inputs = scan_inputs(parse_location(str(path)), TASK)
    return RowReader(inputs).read(range(inputs.rows))


def as_the_task_sees(path):
    rows = read_rows(read(path), ["prompt", "candidates"])
    return [row | {"candidates": TASK._candidates_of(row)} for row in rows]


def delimited(header=("prompt", "candidates"), cell=json.dumps, **dialect):
    text = io.StringIO()
    rows = [[row["prompt"], cell(row["candidates"])] for row in ROWS]
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in ROWS)
TEXT_FILES = {
    "plain.csv": delimited().encode(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "utf16.tsv": delimited(delimiter="\t").encode("utf-16"),
    "windows.csv": delimited(delimiter=";").encode("cp1252"),
    "title.csv": (
        "sep=;\nExport, with each prompt\n\n" + delimited(delimiter=";") + ";\n\n"
    ).encode(),
    "header.csv": delimited(header=(" Prompt ", "CANDIDATES")).encode(),
    "python.csv": delimited(cell=repr).encode(),
    "numpy.csv": delimited(cell=lambda items: str(np.array(items))).encode(),
    "lines.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES.replace('"prompt"', '"Prompt"').encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "tabs.txt": delimited(delimiter="\t").encode("utf-16"),
    "commas.TXT": delimited().encode(),
    "lines.txt": LINES.encode("utf-16"),
    "part-00000": LINES.encode(),
    "zipped.csv.xz": lzma.compress(delimited().encode()),
    "zipped.jsonl.lz4": pa.compress(LINES.encode(), "lz4", asbytes=True),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_files(name, tmp_path):
    (tmp_path / name).write_bytes(TEXT_FILES[name])
    assert as_the_task_sees(tmp_path / name) == ROWS


def typed(prompt, candidates):
    schema = pa.schema({"prompt": prompt, "candidates": candidates})
    return lambda path: pq.write_table(pa.Table.from_pylist(ROWS, schema), path)


WRITERS = {
    "pandas": lambda path: pd.DataFrame(ROWS).astype({"prompt": "category"}).to_parquet(path),
    "polars": lambda path: pl.DataFrame(ROWS).write_parquet(path),
    "duckdb": lambda path: duckdb.from_arrow(TABLE).write_parquet(str(path)),
    "datasets": lambda path: datasets.Dataset.from_list(ROWS).to_parquet(path),
    "large": typed(pa.large_string(), pa.large_list(pa.large_string())),
    "views": typed(pa.string_view(), pa.list_(pa.string_view())),
    "fixed": typed(pa.string(), pa.list_(pa.dictionary(pa.int8(), pa.string()), 2)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_parquet_writers(writer, tmp_path):
    WRITERS[writer](tmp_path / "in.parquet")
    assert read(tmp_path / "in.parquet").select(["prompt", "candidates"]) == TABLE


def test_a_spark_folder_with_partitions_and_unlike_shards(tmp_path):
    shards = {
        "day=007/a.snappy.parquet": TABLE.slice(0, 1)
        .append_column("n", [[1]])
        .append_column("x", [[1]]),
        "day=007/empty.parquet": pa.table({"other": pa.array([], pa.int8())}),
        "day=__HIVE_DEFAULT_PARTITION__/000_0": TABLE.slice(1, 1).append_column("n", [[0.5]]),
        "day=a%2Fb/c.parquet": TABLE.slice(2).append_column("x", [["one"]]),
    }
    for name, table in shards.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(table, tmp_path / name, flavor="spark")
    for name in ("_SUCCESS", "day=007/.a.snappy.parquet.crc", "README.md"):
        (tmp_path / name).write_text("x")
    assert read(tmp_path).select(["day", "n", "x"]).to_pydict() == {
        "day": ["007", None, "a/b"],
        "n": [1.0, 0.5, None],
        "x": ["1", None, '"one"'],
    }
    assert as_the_task_sees(tmp_path) == ROWS
    assert as_the_task_sees(tmp_path / "**" / "*.parquet") == [ROWS[0], ROWS[2]]


def test_a_malformed_line_is_one_failed_row(score, tmp_path):
    good = json.dumps(ROWS[0], ensure_ascii=False).encode()
    lines = [
        good,
        b"",
        good[:-5],
        b"[1]",
        good.replace(b"next", b"\xff"),
        b'{"prompt": "\\ud800"}',
        good,
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    assert score(tmp_path / "in.jsonl").status == 0
    first, *errors, last = pq.read_table(tmp_path / "out")["error"].to_pylist()
    assert (first, last) == (None, None)
    assert [error.split(": ")[1] for error in errors] == [f"line {n}" for n in (3, 4, 5, 6)]


def test_a_space_after_each_delimiter_is_dropped_only_if_the_rows_have_it_too(tmp_path):
    for row, prompt in (('1, " a, b", []', " a, b"), ("1, a,[]", " a"), ('1, a,"[1,2]"', "a")):
        (tmp_path / "in.csv").write_text(f"id, prompt, candidates\n{row}\n")
        assert read(tmp_path / "in.csv")["prompt"].to_pylist() == [prompt]


def test_a_row_with_too_many_cells_fails_alone(tmp_path):
    (tmp_path / "in.csv").write_text('prompt,candidates\nwell, no,["a"]\nfine,["a"]\n')
    errors = read(tmp_path / "in.csv")[READ_ERROR].to_pylist()
    assert errors == ["malformed row: line 2 has 3 cells, but the header has 2", None]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,candidates,prompt\na,b,c\n", "2 columns named 'prompt'"),
        ("a.csv", "prompt,candidates\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.json", '[{"prompt": "a"},', "line 1 column 18"),
        ("a.json", '{\n"prompt": "a",\n', "line 3 column 1"),
        ("a.json", "1\n2", "one JSON object a line"),
        ("a.xlsx", "PK", "a.xlsx: it is not Parquet"),
        ("a.jsonl.xz", "torn", "cannot read .*a.jsonl.xz"),
    ],
)
def test_an_unusable_file_gets_its_cause_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "candidates"),
    [(" yes \r\nno\t\n", [" yes", "no"]), ('[" yes ", "no"]', [" yes ", "no"])],
)
def test_a_labels_file_keeps_only_the_spaces_that_can_be_seen(text, candidates, tmp_path):
    (tmp_path / "labels.txt").write_text(text)
    assert read_candidates(str(tmp_path / "labels.txt"), None) == candidates


def test_a_label_that_looks_like_a_field_is_text_only_in_a_json_list(tmp_path):
    (file := tmp_path / "labels.txt").write_text('["{sol1}"]')
    assert read_candidates(str(file), None) == ["{sol1}"]
    file.write_text("{sol1}\nfine\n")
    with pytest.raises(UsageError, match="To fill it from a column, use --candidate"):
        read_candidates(str(file), None)


def test_list_cells():
    assert parse_list("[1.50, 007, 'a']") == ["1.50", "007", "a"]
    assert parse_list("[-1, 1.50]") == ["-1", "1.50"]
    for ambiguous in ("a, b", "[a, b]", "['a' ... 'z']", "[['a']", '"a"', "[f'{1}']"):
        with pytest.raises(RowError, match="expected a list"):
            parse_list(ambiguous)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([0.5, 1.0, "", "é", 2**60]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(JSON, min_size=1, max_size=4))
def test_json_values_reach_a_task_as_written_and_can_be_stored(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("json")
    for index, value in enumerate(values):
        with open(folder / f"{index // 2}.jsonl", "a") as file:
            print(json.dumps({"prompt": value, "candidates": [], "extra": value}), file=file)
    table = read(folder)
    assert json.dumps([row["prompt"] for row in read_rows(table, ["prompt"])]) == json.dumps(values)
    pq.write_table(table, folder / "stored")
    assert pq.read_table(folder / "stored")["extra"].to_pylist() == table["extra"].to_pylist()


def test_any_range_of_rows_can_be_read_in_any_order(tmp_path):
    table = pa.table({"prompt": list(map(str, range(9000))), "candidates": ["[]"] * 9000})
    pq.write_table(table.slice(0, 3000), tmp_path / "a.parquet", row_group_size=1300)
    table.slice(3000, 3000).to_pandas().to_csv(tmp_path / "b.csv", index=False)
    table.slice(6000).to_pandas().to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    reader = RowReader(scan_inputs(parse_location(str(tmp_path)), TASK))
    for start in np.random.default_rng(0).integers(0, 7500, 20).tolist():
        rows = range(start, start + 1500)
        found = reader.read(rows)
        assert found["prompt"].to_pylist() == list(map(str, rows))
        assert found["source_row"].to_pylist() == [row % 3000 for row in rows]


def test_tiny_files_are_packed_and_integer_labels_are_text(score, tmp_path, scorer):
    (tmp_path / "in").mkdir()
    for index in range(100):
        row = pa.table({"prompt": ["Stars: "], "candidates": [[1, 25]]})
        pq.write_table(row, tmp_path / "in" / f"{index}.parquet")
    score(tmp_path / "in")
    assert len(list((tmp_path / "out").glob("part-*"))) == 4
    assert (
        pq.read_table(tmp_path / "out")["best"].to_pylist()
        == [scorer.score("Stars: ", ["1", "25"]).best] * 100
    )


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("", "a/b/three a/two one"),
        ("*.csv", "one"),
        ("**", "a/b/three a/two one"),
        ("**.csv", "one"),
        ("**/t*.csv", "a/b/three a/two"),
        ("[ab]", "a/b/three a/two"),
        ("_*/*.csv", "_staging/four"),
        ("_staging", "_staging/four"),
        ("_s*", "_staging/four"),
        ("*/_*.csv", ""),
        ("**/_staging/**/*.csv", "_staging/four"),
        ("nowhere/*.csv", ""),
    ],
)
def test_globs_skip_hidden_names_unless_they_ask_for_them(pattern, found, tmp_path):
    for name in ("one", "a/two", "a/b/three", "a/.two", "_staging/four", "_staging/_s"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.csv").touch()
    files = find_files(parse_location(f"{tmp_path}/{pattern}"), None)
    assert [str(file.location) for file in files] == [f"{tmp_path}/{n}.csv" for n in found.split()]
