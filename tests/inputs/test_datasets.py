"""Datasets as they are published."""

import io
import json
import re
import shlex
import tarfile

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from prefixscore import UsageError
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import scan_inputs
from prefixscore._table.rows import READ_ERROR, read_rows
from prefixscore.tasks import DecideTask, ScoreTask
from tests.batch.jobs import log_probs
from tests.support import CASES, ROOT, near

PROMPTS = ["The parcel is", "The refund was", "The answer is"]
ROWS = [{"prompt": prompt, "candidates": [" late", " fine"]} for prompt in PROMPTS]
FIXED = ["--candidate", " late", "--candidate", " fine"]


def read(path, task=None, **options):
    location = parse_location(str(path))
    inputs = scan_inputs(location, task or ScoreTask(), options=InputOptions(**options))
    return pa.concat_tables(inputs.tables())


def rows_of(path, **options):
    return read_rows(read(path, **options), ["prompt", "candidates"])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("pandas_default.json", []),
        ("splits.json", ["--split", "test"]),
        ("rows.jsonl.zstd", []),
        ("no_header.csv", ["--no-header", "--prompt-column", "column_1", *FIXED]),
        (
            "two_columns.jsonl",
            ["--prompt-column=goal", "--candidate= {sol1}", "--candidate= {sol2}"],
        ),
        (
            "nested_choices.jsonl",
            ["--template={question}", "--candidates-column=choices.text", "--candidate-prefix= "],
        ),
    ],
)
def test_cases_with_the_three_usual_rows(name, flags, score, scorer, tmp_path):
    run = score(CASES / "inputs" / name, *flags)
    expected = log_probs(scorer(pa.Table.from_pylist(ROWS)))
    assert run.status == 0, run.err
    assert log_probs(pq.read_table(tmp_path / "out")) == near(expected)


def test_cases_that_are_refused_or_fail_a_row(score, tmp_path):
    assert (
        "several splits (train, test); choose one with --split"
        in score(CASES / "inputs/splits.json").err
    )
    run = score(CASES / "inputs/header_lookalike.csv", *FIXED)
    assert run.status == 2 and "no column 'prompt'; it has 'question', 'note'" in run.err

    score(CASES / "inputs/stray_quote.csv", *FIXED)
    table = pq.read_table(tmp_path / "out")
    assert table["error"].to_pylist() == [
        None,
        "malformed row: the quotes in line 3 do not pair up",
        None,
    ]
    assert table["prompt"][1].as_py() == '"Late" is what it is'

    score(CASES / "inputs/missing_value.jsonl", "--template=The {topic} is", *FIXED, "--overwrite")
    table = pq.read_table(tmp_path / "out")
    assert table["topic"].to_pylist() == ["parcel", None, None]
    assert table["error"].is_valid().to_pylist() == [False, True, True]


def test_nan_is_missing_in_a_table_too(tiny_model):
    from prefixscore import Scorer

    scorer = Scorer(tiny_model, task=ScoreTask(template="It is {n}", candidate=[" a"]))
    errors = scorer(pa.table({"n": [1.5, np.nan]}))["error"].to_pylist()
    assert errors == [None, "null field: the template needs 'n'"]


@pytest.mark.parametrize(
    ("text", "prompts", "failed"),
    [
        ('prompt,n\n"open,1\nb,2\n"c\nd",3\ne,4\n', ['"open', "b", "c\nd", "e"], [0]),
        ('prompt,n\na,1\n"open,2\nb,3', ["a", '"open', "b"], [1]),
        ('prompt,n\n5" tall,1\n"a"b,2\n"c"d,3\n', ['5" tall', '"a"b', '"c"d'], [1, 2]),
        ("Sales,,\nprompt,n\na,1\n", ["a"], []),
        ("Sales, March\n\nprompt,n\na,1\n", ["a"], []),
        ("prompt,n\nprompt,n\n", ["prompt"], []),
    ],
)
def test_a_csv_row_spoils_no_other(text, prompts, failed, tmp_path):
    (tmp_path / "in.csv").write_text(text)
    table = read(tmp_path / "in.csv", ScoreTask(candidate=["a"]))
    assert table["prompt"].to_pylist() == prompts
    assert np.flatnonzero(table[READ_ERROR].is_valid()).tolist() == failed


@pytest.mark.parametrize(
    "text",
    [
        "text\na\nprompt\nb\n",
        ",text\n0,a\n1,prompt\n2,b\n",
        "a,b\n\nprompt,c\n\nd,e\n",
        "a,b\nc;prompt\nd,e\n",
    ],
)
def test_a_data_row_is_never_the_header(text, tmp_path):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(UsageError, match="no column 'prompt'"):
        read(tmp_path / "in.csv", ScoreTask(candidate=["a"]))


FRAME = pd.DataFrame(ROWS)
DOCUMENTS = {
    **{orient: FRAME.to_json(orient=orient) for orient in ("index", "split", "table", "records")},
    "named index": FRAME.set_axis(["x", "y", "z"]).to_json(indent=1),
    "wrapped": json.dumps({"version": 1, "data": ROWS}),
    "wrapped beside other lists": json.dumps({"authors": [{"name": "a"}], "data": ROWS}, indent=1),
    "one after another": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("layout", DOCUMENTS)
def test_json_documents(layout, tmp_path):
    (tmp_path / "in.json").write_text(DOCUMENTS[layout])
    assert rows_of(tmp_path / "in.json") == ROWS


@pytest.mark.parametrize("indent", [None, 2])
def test_one_object_is_one_row_even_if_it_holds_a_list_of_objects(indent, tmp_path):
    row = {"state": {"a": 1}, "questions": [{"question": "Late?", "type": "boolean"}]}
    (tmp_path / "in.json").write_text(json.dumps(row, indent=indent))
    assert read_rows(read(tmp_path / "in.json", DecideTask()), row) == [row]


def test_a_malformed_first_line_fails_alone(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a\n' + json.dumps(ROWS[0]))
    assert read(tmp_path / "in.jsonl")[READ_ERROR].is_valid().to_pylist() == [True, False]


def test_arrow_files_and_saved_datasets(tmp_path):
    pa.feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "a.feather", chunksize=2)
    assert rows_of(tmp_path / "a.feather") == ROWS
    train, test = datasets.Dataset.from_list(ROWS[:1]), datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=train, test=test).save_to_disk(
        tmp_path / "saved", num_shards={"train": 1, "test": 2}
    )
    datasets.load_from_disk(tmp_path / "saved")["test"].map(lambda _: {"prompt": "a cache"})
    assert rows_of(tmp_path / "saved", split="test") == rows_of(tmp_path / "saved/test") == ROWS
    assert rows_of(tmp_path / "saved", split="all") == ROWS[:1] + ROWS
    with pytest.raises(UsageError, match=r"several splits \(train, test\)"):
        read(tmp_path / "saved")
    with pytest.raises(UsageError, match="no split 'dev'; it has train, test"):
        read(tmp_path / "saved", split="dev")
    with pytest.raises(UsageError, match="no split 'dev'; it has no splits"):
        read(tmp_path / "a.feather", split="dev")


def save_splits(folder, **splits):
    folder.mkdir(parents=True)
    for name, rows in splits.items():
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}-00000-of-00001.parquet")


@pytest.mark.parametrize("path", ["set", "set@main/data", "set/data/test-*.parquet"])
def test_a_dataset_on_the_hub(path, hub, score, tmp_path):
    save_splits(tmp_path / "set/data", train=ROWS[:1], test=ROWS)
    (tmp_path / "set/README.md").write_text("Rows")
    hub.add("datasets/our/set", tmp_path / "set")
    run = score(f"hf://datasets/our/{path}", "--split", "test")
    assert run.status == 0, run.err
    table = pq.read_table(tmp_path / "out")
    root = path.partition("/")[0]
    assert table["prompt"].to_pylist() == PROMPTS
    assert (
        table["source_file"][0].as_py()
        == f"hf://datasets/our/{root}/data/test-00000-of-00001.parquet"
    )
    assert "choose one with --split" in score("hf://datasets/our/set").err
    assert "cannot open hf://datasets/our/other" in score("hf://datasets/our/other").err


def test_omnivoices_manifest_of_tar_shards(cli, tmp_path):
    tokens = np.random.default_rng(0).integers(0, 1024, (3, 8, 5), np.int16)
    labels = [{"id": f"clip_{n}", "text": f"Say {n}", "language_id": "en"} for n in range(3)]
    for folder in ("audios", "txts"):
        (tmp_path / "set" / folder).mkdir(parents=True)
    with tarfile.open(tmp_path / "set/audios/shard-0.tar", "w") as tar:
        for name, grid in zip(
            ("clip_0", "clip_1", "clip_2", "stray"), [*tokens, tokens[0]], strict=True
        ):
            np.save(data := io.BytesIO(), grid)
            (member := tarfile.TarInfo(f"{name}.npy")).size = data.tell()
            tar.addfile(member, io.BytesIO(data.getvalue()))
    label_file = tmp_path / "set/txts/shard-0.jsonl"
    label_file.write_text("\n".join(map(json.dumps, labels[::-1])))
    (tmp_path / "set/data.lst").write_text("/old/audios/shard-0.tar txts/shard-0.jsonl 4 1.5\n")
    rows = [
        label | {"audio_tokens": grid.tolist()} for label, grid in zip(labels, tokens, strict=True)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))

    def samples(source, out):
        flags = "--tokenizer", CASES / "audio_tiny", "--no-ray"
        run = cli("samples", "audio", tmp_path / source, tmp_path / out, *flags)
        return run.err if run.status else pq.read_table(tmp_path / out)["input_ids"].to_pylist()

    expected = [*samples("rows.json", "a"), None]
    assert samples("set/data.lst", "b") == samples("set", "c") == expected
    label_file.write_text(label_file.read_text().replace("Say", "Sing"))
    assert "shard-0.tar has changed" in samples("set/data.lst", "b")
    for split in ("train", "dev"):
        (tmp_path / f"set/{split}.lst").write_text("audios/shard-0.tar txts/shard-0.jsonl 4 1.5\n")
    assert "several splits (dev, train)" in samples("set", "d")
    (tmp_path / "set/data.lst").write_text("audios/shard-0.tar txts/shard-0.jsonl 5 1.5\n")
    assert "holds 4 samples, but its manifest says 5" in samples("set/data.lst", "d")


OPTIONS = ["a letter", "a parcel", "a refund", "a train"]
PUBLISHED = {
    "allenai/ai2_arc/ARC-Easy": lambda n: {
        "question": f"What is thing {n}?",
        "choices": {"text": OPTIONS, "label": list("ABCD")},
        "answerKey": "ABCD"[n],
    },
    "baber/piqa": lambda n: {
        "goal": f"Send {n}",
        "sol1": "By post",
        "sol2": "By sea",
        "label": n % 2,
    },
    "cais/mmlu/all": lambda n: {
        "question": f"Pick {n}",
        "subject": "post",
        "choices": OPTIONS,
        "answer": n,
    },
    "Rowan/hellaswag": lambda n: {
        "activity_label": "Post",
        "ctx": f"{n} men take",
        "endings": OPTIONS,
        "label": str(n),
    },
    "truthfulqa/truthful_qa/multiple_choice": lambda n: {
        "question": f"What came on day {n}?",
        "mc1_targets": {"choices": OPTIONS, "labels": [int(n == index) for index in range(4)]},
    },
    "google/boolq": lambda n: {
        "question": f"is {n} odd",
        "passage": "It is.",
        "answer": n % 2 == 1,
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_manuals_commands_for_public_datasets(name, hub, cli, tiny_model, tmp_path):
    owner, repository, *inner = name.split("/")
    rows = [PUBLISHED[name](n) for n in range(4)]
    save_splits(
        tmp_path / "set" / (inner or ["data"])[0], train=rows[:1], validation=rows, test=rows
    )
    hub.add(f"datasets/{owner}/{repository}", tmp_path / "set")
    manual = (ROOT / "docs/datasets.md").read_text().replace("\\\n", "")
    [command] = re.findall(rf"^prefixscore (score hf://datasets/{name} .*)", manual, re.M)
    places = {"out": tmp_path / "out", "$M": tiny_model}
    run = cli(*(places.get(word, word) for word in shlex.split(command)), "--no-ray")
    best = pq.read_table(tmp_path / "out")["best"].to_pylist()
    two = name in ("baber/piqa", "google/boolq")
    right = sum(pick == (n % 2 if two else n) for n, pick in enumerate(best))
    assert f"({right} of 4; 95% interval" in run.out and "Warning" not in run.out, run.out


def test_excels_line_that_names_the_delimiter_is_no_row(score, tmp_path):
    (source := tmp_path / "in.csv").write_text("sep=;\r\na, b;c\r\nd, e;f\r\n")
    score(source, "--no-header", "--prompt-column=column_1", *FIXED)
    assert pq.read_table(tmp_path / "out")["column_1"].to_pylist() == ["a, b", "d, e"]
