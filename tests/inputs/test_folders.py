"""A folder's rows are all read, or the job stops. Splits are never mixed unasked."""

import json
import lzma

import pytest

from prefixscore import UsageError
from prefixscore.tasks import ScoreTask
from tests.inputs.test_datasets import read
from tests.support import CASES

TASK = ScoreTask(candidate=["a"])


def save(folder, names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = f"prompt\n{name}\n" if ".csv" in name else json.dumps({"prompt": name})
        (folder / name).write_bytes((lzma.compress if ".xz" in name else bytes)(text.encode()))


def prompts(path, **options):
    return read(path, TASK, **options)["prompt"].to_pylist()


@pytest.mark.parametrize(
    ("names", "split", "chosen"),
    [
        ("test.csv train.csv", "test", "test.csv"),
        ("Test.csv Train.csv", "test", "Test.csv"),
        ("test_data.jsonl train_data.jsonl.xz", "train", "train_data.jsonl.xz"),
        ("eval/a.csv eval/b.csv training/a.csv", "eval", "eval/a.csv eval/b.csv"),
        ("arc_test.csv arc_train.csv piqa_test.csv", "test", "arc_test.csv piqa_test.csv"),
        ("a_train-00000-of-00001.csv train.csv", "train", "train.csv"),
        ("auxiliary_train.csv train.csv", "auxiliary_train", "auxiliary_train.csv"),
        ("test.csv train-1.csv train2.csv", "train", "train-1.csv train2.csv"),
        ("split=a/x.csv split=b/x.csv", "b", "split=b/x.csv"),
        ("c4-test.00000-of-00008.json c4-train.json", "test", "c4-test.00000-of-00008.json"),
        ("a-00000-of-00001.csv b-00000-of-00001.csv", "a", "a-00000-of-00001.csv"),
        ("dev/x-00000-of-00001.csv val/x-00000-of-00001.csv", "dev", "dev/x-00000-of-00001.csv"),
    ],
)
def test_several_splits_need_the_flag(names, split, chosen, tmp_path):
    save(tmp_path, names)
    for source in (tmp_path, tmp_path / "*"):
        with pytest.raises(UsageError, match=f"several splits .*{split}.* or pass --split all"):
            prompts(source)
    assert prompts(tmp_path, split=split) == chosen.split()
    assert prompts(tmp_path, split="all") == names.split()


def test_a_file_that_may_belong_to_the_split_is_neither_read_nor_skipped(tmp_path):
    save(tmp_path, "test.csv test_more.csv train.csv")
    with pytest.raises(UsageError, match=r"may or may not include test_more\.csv"):
        prompts(tmp_path, split="test")


@pytest.mark.parametrize(
    "names",
    ["a.jsonl b.jsonl.xz", "contest.csv devices.csv latest.csv", "extra.csv test-1.csv test-2.csv"],
)
def test_one_split_is_read_whole(names, tmp_path):
    save(tmp_path, names)
    for name in ("README", "train.py", "photo.JPG", "dataset_info.json", "labels.txt"):
        (tmp_path / name).write_text("refund\nlate, again\n")
    assert prompts(tmp_path) == prompts(tmp_path, split="all") == names.split()


def test_all_the_splits_of_a_json_file():
    file = CASES / "inputs/splits.json"
    each = [*prompts(file, split="train"), *prompts(file, split="test")]
    assert prompts(file, split="all") == each


@pytest.mark.parametrize("name", ["b.xlsx", "b.jsonl.zip", "b.csv.bak", "b.orc", "b.csv.gz"])
def test_a_data_file_that_cannot_be_read_stops_the_job(name, tmp_path):
    save(tmp_path, f"a.csv {name}")
    with pytest.raises(UsageError, match=f"cannot read .*{name}"):
        prompts(tmp_path)
    assert prompts(tmp_path / "*.csv") == ["a.csv"]


def test_a_shard_that_is_cut_short_stops_the_job(tmp_path):
    save(tmp_path, "a.jsonl b.jsonl.xz")
    (tmp_path / "b.jsonl.xz").write_bytes((tmp_path / "b.jsonl.xz").read_bytes()[:-20])
    with pytest.raises(UsageError, match=r"cannot read .*b\.jsonl\.xz"):
        prompts(tmp_path)


def test_a_text_file_among_others_is_a_table_if_it_has_a_header(tmp_path):
    save(tmp_path, "a.csv")
    (tmp_path / "b.txt").write_text("id\tprompt\n1\tfrom Excel\n", "utf-16")
    assert prompts(tmp_path) == ["a.csv", "from Excel"]
    (tmp_path / "b.txt").write_text("id\tsentence\n1\tfrom Excel\n")
    with pytest.raises(UsageError, match=r"b\.txt has no column 'prompt'"):
        prompts(tmp_path)


def test_lines_of_text_are_not_cut_at_their_commas(tmp_path):
    task = ScoreTask(prompt_column="column_1", candidate=["a"])
    (tmp_path / "b.txt").write_text("Well, no\nWell, yes\n")
    table = read(tmp_path / "b.txt", task, no_header=True)
    assert table["column_1"].to_pylist() == ["Well, no", "Well, yes"]
    save(tmp_path, "a.csv")
    with pytest.raises(UsageError, match=r"nothing tells whether .*b\.txt holds rows"):
        read(tmp_path, task, no_header=True)
