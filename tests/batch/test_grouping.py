"""--group-prefixes, and the work that the driver leaves to the cluster."""

import hashlib
import json
import os
import random
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prefixscore
from prefixscore._batch import executor, grouping
from prefixscore._batch.store.output import OutputFolder
from prefixscore._inputs import fingerprints
from prefixscore._inputs.formats.json_rows import JsonShard
from prefixscore._inputs.locations import Location
from prefixscore._inputs.scan import RowReader
from tests.batch.jobs import log_probs, save_rows, written
from tests.support import TEXT, near

FLAGS = "--group-prefixes", "--rows-per-part=30", "--prefix-cache-mb=0"


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """Twelve headers of twenty rows, in three files. Some rows are equal, and some are odd."""
    draw = random.Random(0)
    headers = [" ".join(draw.choices(TEXT.split(), k=60)) for _ in range(12)]
    prompts = [header + " " + "é\0a"[n % 3] for header in headers for n in range(20)]
    draw.shuffle(prompts)
    prompts[7] = None
    rows = [
        {"id": n, "prompt": prompt, "candidates": [" yes", " no"], "mixed": [n, "a", None][n % 3]}
        for n, prompt in enumerate(prompts)
    ]
    folder = tmp_path_factory.mktemp("in")
    for name, some in (("a", rows[:100]), ("b", rows[100:200])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    pq.write_table(
        pa.Table.from_pylist([row | {"mixed": None} for row in rows[200:]]), folder / "c.parquet"
    )
    return folder


@pytest.fixture(scope="module")
def grouped(shuffled, tiny_model, tmp_path_factory):
    """The output and the summary of an undisturbed job with `FLAGS`."""
    out = tmp_path_factory.mktemp("grouped")
    flags = {"group_prefixes": True, "rows_per_part": 30, "prefix_cache_mb": 0, "no_ray": True}
    return SimpleNamespace(
        out=out, summary=str(prefixscore.run(shuffled, out, model=tiny_model, **flags))
    )


def computed(summary):
    return int(re.search(r"([\d,]+) computed", summary)[1].replace(",", ""))


def assert_same(out, other):
    ours, theirs = pq.read_table(out), pq.read_table(other)
    assert ours.drop_columns("scores").equals(theirs.drop_columns("scores"), check_metadata=True)
    assert log_probs(ours) == near(log_probs(theirs))
    assert sorted(os.listdir(out)) == sorted(os.listdir(other))


def test_grouping_shares_more_and_changes_only_the_order(score, shuffled, grouped, tmp_path):
    plain = score(shuffled, *FLAGS[1:])
    assert "--group-prefixes leaves" in plain.out and "Hint" not in grouped.summary
    assert computed(grouped.summary) < computed(plain.out) / 3
    table, expected = pq.read_table(grouped.out), pq.read_table(tmp_path / "out")
    headers = [prompt[:-1] for prompt in table["prompt"].drop_null().to_pylist()]
    assert headers == sorted(headers) and table.schema.equals(expected.schema, check_metadata=True)
    assert table.sort_by("id").drop_columns("scores") == expected.drop_columns("scores")
    assert log_probs(table.sort_by("id")) == near(log_probs(expected))
    assert "--group-prefixes was True" in score(shuffled, output=grouped.out).err


def test_there_is_no_hint_where_the_cache_or_the_order_does_the_work(
    score, shuffled, grouped, tmp_path
):
    assert "Hint" not in score(shuffled, FLAGS[1], output=tmp_path / "cached").out
    in_order = pq.read_table(grouped.out, columns=["prompt", "candidates"])
    pq.write_table(in_order, tmp_path / "in.parquet")
    assert "Hint" not in score(tmp_path / "in.parquet", *FLAGS[1:]).out


def test_a_prompt_of_no_columns_leaves_the_order_as_it_is(score, tmp_path):
    rows = save_rows(tmp_path / "in.parquet", 9)
    for flags in (["--group-prefixes"], []):
        assert score(rows, "--template=", "--rows-per-part=4", "--overwrite", *flags).status == 0
        assert pq.read_table(tmp_path / "out")["id"].to_pylist() == list(range(9))


def test_the_hints_sample_is_read_by_a_worker(score, shuffled, monkeypatch):
    readers, read = set(), OutputFolder.read_part
    monkeypatch.setattr(
        OutputFolder, "read_part", lambda *given: readers.add(threading.get_ident()) or read(*given)
    )
    monkeypatch.setattr(executor, "_LITTLE", 0)
    with ThreadPoolExecutor(1) as worker:
        monkeypatch.setattr(executor.InProcess, "map", lambda _, *work: list(worker.map(*work)))
        assert "Hint" in score(shuffled, *FLAGS[1:]).out
    assert readers and threading.get_ident() not in readers


@pytest.mark.parametrize("writes", [0, 2, 4, 5, 8])
def test_a_job_that_dies_at_any_write_resumes_in_the_same_order(
    writes, score, shuffled, grouped, tmp_path, monkeypatch
):
    write, calls = OutputFolder.write, iter(range(99))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(grouping, "BATCH_ROWS", 60)
        patch.setattr(grouping, "_BYTES_IN_A_TABLE", 1)  # so there are four runs, and their list
        patch.setattr(
            OutputFolder, "write", lambda *given: 1 / (next(calls) - writes) and write(*given)
        )
        score(shuffled, *FLAGS)
    kept = written(tmp_path / "out")
    if writes == 8:  # a sorted file is lost too
        max((tmp_path / "out").glob(".prefixscore-*"), key=os.path.getsize).unlink()
    assert score(shuffled, *FLAGS).status == 0 and kept.items() <= written(tmp_path / "out").items()
    assert_same(tmp_path / "out", grouped.out)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 4] ^= 1
    file.write_bytes(data)


def swap_two_runs(listing):
    stored = json.loads(listing.read_text())
    listing.write_text(json.dumps(stored | {"runs": stored["runs"][::-1]}))


SORT_DAMAGE = {
    "a bit flipped": lambda runs, _: flip_a_bit(runs[-1]),
    "cut short": lambda runs, _: runs[-1].write_bytes(runs[-1].read_bytes()[:-50]),
    "one run copied over another": lambda runs, _: runs[0].write_bytes(runs[1].read_bytes()),
    "their list in another order": lambda _, listing: swap_two_runs(listing),
    "their list not a list": lambda _, listing: listing.write_text("7"),
}


def test_a_damaged_sort_is_made_again_and_a_sound_one_is_not(
    score, shuffled, grouped, tmp_path, monkeypatch
):
    monkeypatch.setattr(grouping, "BATCH_ROWS", 60)
    monkeypatch.setattr(grouping, "_BYTES_IN_A_TABLE", 1)
    with monkeypatch.context() as patch:
        patch.setattr(OutputFolder, "remove_temporaries", lambda _: None)
        score(shuffled, *FLAGS, output=(killed := tmp_path / "killed"))
    for name in ("_SUCCESS", "_summary.json", "part-00001.parquet", "part-00007.parquet"):
        (killed / name).unlink()
    sorts, sort = [], executor.sort_in_process
    monkeypatch.setattr(executor, "sort_in_process", lambda job: sorts.append(job) or sort(job))
    for count, (name, damage) in enumerate({"sound": None, **SORT_DAMAGE}.items()):
        out = shutil.copytree(killed, tmp_path / name)
        listing, *runs = sorted(out.glob(".prefixscore-*"), key=os.path.getsize)
        if damage:
            damage(runs, listing)
        assert score(shuffled, *FLAGS, output=out).status == 0 and len(sorts) == count, name
        assert_same(out, grouped.out)


def test_ray_sorts_alike_though_a_worker_dies_and_the_driver_reads_no_rows(
    shared_ray, score, shuffled, tiny_model, tmp_path, monkeypatch
):
    shuffled = shutil.copytree(shuffled, tmp_path / "in")  # it is changed below
    score(shuffled, *FLAGS, output=tmp_path / "alone")
    died = tmp_path / "died"

    @dataclass(frozen=True)
    class Deadly(grouping.Grouping):
        def store(self, run):
            receipt = super().store(run)
            if not died.exists():
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return receipt

    monkeypatch.setattr("prefixscore._batch.job.Grouping", Deadly)
    monkeypatch.setattr(executor, "_LITTLE", 0)
    monkeypatch.setattr("prefixscore._cluster.pipeline._TASKS_AT_ONCE", 2)
    for owner, name in ((Location, "open"), (JsonShard, "read"), (RowReader, "read")):
        own = getattr(owner, name)

        def only_ours(subject, *more, own=own):
            assert str(subject).startswith(str(tmp_path / "out")), "the driver read an input"
            return own(subject, *more)

        monkeypatch.setattr(owner, name, only_ours)
    monkeypatch.setattr(fingerprints, "hashlib", None)
    flags = {"group_prefixes": True, "rows_per_part": 30, "model": tiny_model, "device": "cpu"}
    summary = prefixscore.run(shuffled, tmp_path / "out", **flags)
    assert died.exists() and prefixscore.run(shuffled, tmp_path / "out", **flags) == summary
    assert_same(tmp_path / "out", tmp_path / "alone")

    (shuffled / "a.jsonl").write_text((shuffled / "a.jsonl").read_text().replace("yes", "yet"))
    with pytest.raises(prefixscore.UsageError, match=r"a\.jsonl has changed"):
        prefixscore.run(shuffled, tmp_path / "out", **flags)
    (shuffled / "a.jsonl").write_text("no rows\n")
    with pytest.raises(
        prefixscore.UsageError, match=r"^on the node \S+ cannot read .*a\.jsonl: exp"
    ):
        prefixscore.run(shuffled, tmp_path / "out", **flags)


def test_a_large_file_is_hashed_in_ranges_unless_its_job_hashed_it_whole(
    score, tmp_path, monkeypatch
):
    rows = save_rows(tmp_path / "in.parquet", 20)
    data, whole = rows.read_bytes(), tmp_path / "whole"
    score(rows, output=whole)
    monkeypatch.setattr(fingerprints, "_RANGE_BYTES", 1000)
    monkeypatch.setattr(fingerprints, "_READ_BYTES", 300)
    assert (score(rows).status, score(rows).status, score(rows, output=whole).status) == (0, 0, 0)

    each = "".join(
        hashlib.sha256(data[at : at + 1000]).hexdigest() for at in range(0, len(data), 1000)
    )
    stored = [
        json.loads((tmp_path / name / "_manifest.json").read_text())["inputs"][0]["sha256"]
        for name in ("whole", "out")
    ]
    assert stored == [
        hashlib.sha256(data).hexdigest(),
        "ranges:" + hashlib.sha256(each.encode()).hexdigest(),
    ]
