"""Whatever stops a report gives one line, and harms no file."""

import contextlib
import json
import resource
import shutil
import tempfile
from unittest import mock

import pyarrow.parquet as pq
import pytest

from tests.support import CASES


def fails_with(run, status, message):
    return (run.status, run.err.count("\n")) == (status, 1) and message in run.err


@contextlib.contextmanager
def room_for(size):
    """No file can grow past `size` bytes, as on a disk that fills."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # Python would leave a cut-off .pyc, and that module could never be imported again.
        with mock.patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_what_cannot_be_reported_gets_one_message(jobs, cli, tmp_path):
    def copy_without(name):
        shutil.copytree(jobs.first, tmp_path / name, ignore=lambda *_: [name])
        return tmp_path / name

    for arguments, message in (
        ([tmp_path], "it has no manifest"),
        ([copy_without("_SUCCESS")], "is unfinished"),
        ([copy_without("part-00001.parquet")], "part-00001.parquet is missing or damaged"),
        ([jobs.first, "--by=nothing"], "has no column 'nothing'"),
        ([jobs.first, "--gold-column=nothing"], "has no column 'nothing'"),
        ([jobs.first, "--by=id"], "1,000 groups at most"),
        ([jobs.first, "--target-accuracy=95"], "from 0 to 1"),
        ([jobs.first, "--html", jobs.first / "page.html"], "name it _page.html"),
        ([jobs.first, "--html", tmp_path / "no/page.html"], "cannot write"),
        ([jobs.first, "--html", tmp_path], "not a plain file"),
        ([jobs.first, "--html", jobs.first / "_summary.json"], "one of the job's own files"),
        ([jobs.first, "--gold-from=first"], "needs two jobs"),
        ([CASES / "output_v1", "--gold-labels=a,b"], "--gold-labels needs --gold-column"),
        ([CASES / "output_v1", CASES / "output_v3", "--gold-from=first"], "has no gold"),
    ):
        run = cli("report", *arguments)
        assert fails_with(run, 2, message), run.err


@pytest.mark.parametrize(("count", "size"), [(1, 100), (2, 16_000)])
def test_a_full_temporary_folder(count, size, jobs, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with room_for(size):
        run = cli("report", *[jobs.first, jobs.second][:count])
    assert fails_with(run, 1, "set TMPDIR") and not list(tmp_path.iterdir())


def test_the_old_page_outlives_a_full_disk_and_a_new_one_takes_its_place(cli, tmp_path):
    page, link = tmp_path / "page.html", tmp_path / "latest.html"
    page.write_text("old")
    page.chmod(0o600)
    link.symlink_to(page)
    with room_for(1000):
        run = cli("report", CASES / "output_v3", "--html", link)
    assert fails_with(run, 1, "cannot write") and page.read_text() == "old"
    assert set(tmp_path.iterdir()) == {page, link}
    assert cli("report", CASES / "output_v3", "--html", link).status == 0
    assert link.is_symlink() and "Accuracy" in page.read_text()
    assert page.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_under_the_printed_report(cli):
    with (
        contextlib.suppress(OSError),
        open("/dev/full", "w") as full,
        contextlib.redirect_stdout(full),
    ):
        run = cli("report", CASES / "output_v3", "--json")
    assert fails_with(run, 1, "No space left")


@pytest.mark.parametrize("name", ["_summary.json", "_manifest.json"])
@pytest.mark.parametrize("release", ["current", "earlier"])
def test_a_damaged_summary_or_manifest(name, release, jobs, cli, tmp_path):
    shutil.copytree(
        jobs.first if release == "current" else CASES / "output_v3", out := tmp_path / "o"
    )
    text = (out / name).read_text()
    fields = json.loads(text)
    keys = ["format_version", "gold_column", "gold_format", "inputs", "rows_per_part", "settings"]
    changed = [fields | {key: [7]} for key in [*keys, "columns"] if key in fields]
    for damaged in (text[: len(text) // 2], "", "[1]", *map(json.dumps, changed)):
        (out / name).write_text(damaged)
        assert fails_with(cli("report", out), 2, f"{name} is"), damaged


def test_a_part_that_was_copied_over_another(jobs, cli, tmp_path):
    shutil.copytree(jobs.second, out := tmp_path / "out")
    shutil.copy(out / "part-00000.parquet", out / "part-00001.parquet")
    for arguments in ([out], [jobs.first, out]):
        assert fails_with(cli("report", *arguments), 2, "part-00001.parquet")


def test_a_sorted_part_of_an_earlier_release_that_repeats_rows(cli, tmp_path):
    shutil.copytree(CASES / "output_v3", out := tmp_path / "out")
    first, last = (pq.ParquetFile(out / f"part-0000{n}.parquet") for n in (0, 1))
    copied = first.read()[: last.metadata.num_rows]
    stamp = {"prefixscore.job": first.metadata.metadata[b"prefixscore.job"]}
    pq.write_table(copied.replace_schema_metadata(stamp), out / "part-00001.parquet")
    assert fails_with(cli("report", out), 2, "is a copy of another")
