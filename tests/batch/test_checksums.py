"""A file of OUTPUT is trusted only if it is whole, and in the place that it was written for."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import prefixscore
from prefixscore import UsageError
from prefixscore._batch.store.manifest import Manifest
from prefixscore._batch.store.output import OutputFolder
from prefixscore._batch.store.summary import read_summary
from prefixscore._inputs.locations import parse_location
from tests.batch.jobs import assert_complete, save_rows, written
from tests.support import CASES


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("finished")
    rows = save_rows(folder / "rows.parquet", 15)
    prefixscore.run(rows, folder / "out", model=tiny_model, no_ray=True, rows_per_part=5)
    return folder


@pytest.fixture
def rows(finished):
    return finished / "rows.parquet"


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished / "out", tmp_path / "out")


def opened(folder):
    output = OutputFolder(parse_location(str(folder)))
    return output, output.read_manifest()


def with_a_bit_flipped(data, step):
    for at in range(0, len(data), step):
        yield data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def test_a_copied_part_is_redone_and_never_reported(score, cli, rows, out, scorer):
    shutil.copy(out / "part-00000.parquet", out / "part-00001.parquet")
    run = cli("report", out)
    assert run.status == 2 and "part-00001.parquet is a copy of part-00000.parquet" in run.err
    assert "(10 of these in an earlier run)" in score(rows).out
    assert_complete(out, scorer, 15)


def test_a_copy_beside_the_parts_is_named(score, rows, out):
    shutil.copy(out / "part-00000.parquet", out / "part-00000 copy.parquet")
    kept = written(out)
    for run in (score(rows), score(rows, "--overwrite")):
        assert run.status == 2 and "part-00000 copy.parquet, which is not one of" in run.err
    assert written(out) == kept


def test_no_bit_of_a_part_can_flip_unnoticed(out):
    (output, manifest), file = opened(out), out / "part-00001.parquet"
    assert len(output.read_part(manifest, 1)) == 5
    for data in with_a_bit_flipped(file.read_bytes(), 7):
        file.write_bytes(data)
        assert output.read_part(manifest, 1) is None


def test_no_bit_of_the_manifest_or_the_summary_can_flip_unnoticed(out):
    output, manifest = opened(out)
    summary = read_summary(output, manifest)
    for name, read, sound in (
        ("_manifest.json", output.read_manifest, manifest),
        ("_summary.json", lambda: read_summary(output, manifest), summary),
    ):
        for data in with_a_bit_flipped((out / name).read_bytes(), 3):
            (out / name).write_bytes(data)
            try:
                assert read() == sound  # a space may turn into another
            except UsageError as error:
                assert name in str(error)


@pytest.mark.parametrize("damage", ["", "[1]", '{"format_version": "2"}', None])
def test_a_damaged_summary_or_another_jobs_is_written_again(damage, score, rows, out):
    sound, other = (out / "_summary.json").read_text(), CASES / "output_v4/_summary.json"
    (out / "_summary.json").write_text(other.read_text() if damage is None else damage)
    with pytest.raises(UsageError, match=r"_summary\.json is missing, damaged or another job's"):
        read_summary(*opened(out))
    assert score(rows).status == 0 and (out / "_summary.json").read_text() == sound


@pytest.mark.parametrize(
    "change",
    [{"rows_per_part": 0}, {"rows_per_part": "4"}, {"inputs": [{}]}, {"settings": None}],
    ids=str,
)
def test_a_manifest_from_before_checksums_must_still_make_sense(change):
    stored = json.loads((CASES / "output_v3/_manifest.json").read_text())
    with pytest.raises(UsageError, match="is damaged"):
        Manifest.from_json(json.dumps(stored | change).encode(), "it")


@pytest.mark.parametrize("source", ["out/part-00001.parquet", "out", "out/*.parquet", "link/*01*"])
def test_a_job_never_destroys_its_own_input(source, score, out, tmp_path):
    (tmp_path / "link").symlink_to(out)
    kept = written(out)
    run = score(tmp_path / source, "--overwrite", "--column-prefix=again_")
    assert run.status == 2 and "one of OUTPUT's own files" in run.err and written(out) == kept


def test_an_input_whose_own_checksums_fail_stops_the_job(score, rows, tmp_path):
    file = tmp_path / "in.parquet"
    pq.write_table(pq.read_table(rows), file, compression="none", write_page_checksum=True)
    file.write_bytes(file.read_bytes().replace(b"Route", b"Rouse", 1))
    run = score(file)
    assert run.status == 2 and f"cannot read {file}" in run.err
