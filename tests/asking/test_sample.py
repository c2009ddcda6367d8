"""`--sample`: some rows of a whole input."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import RowReader, scan_inputs
from prefixscore.tasks import PerplexityTask
from tests.tasks.support import read_output, write_rows


def drawn(source, count, seed=0):
    task = PerplexityTask(seed=seed)
    return scan_inputs(parse_location(str(source)), task, options=InputOptions(sample=count))


def test_rows_come_from_every_file_in_order_and_keep_their_numbers(tmp_path):
    texts = [{"text": f"{n}"} for n in range(5000)]
    write_rows(tmp_path / "a.jsonl", texts[:2500])
    write_rows(tmp_path / "b.parquet", texts[2500:])
    rows = pa.concat_tables((inputs := drawn(tmp_path, 40)).tables()).to_pylist()
    numbers = [int(row["text"]) for row in rows]
    assert len(numbers) == 40 and numbers == sorted(set(numbers))
    assert 10 < sum(number < 2500 for number in numbers) < 30
    assert [row["source_row"] for row in rows] == [number % 2500 for number in numbers]
    assert RowReader(inputs).read(range(7, 33)).to_pylist() == rows[7:33]

    again = pa.concat_tables(inputs.sampled(5, 0).tables()).to_pylist()
    assert len(again) == 5 and all(row in rows for row in again)
    assert pa.concat_tables(drawn(tmp_path, 40, seed=1).tables()).to_pylist() != rows
    assert drawn(tmp_path, 9000).rows == 5000


def test_far_picks_in_parquet_are_sought(tmp_path):
    table = pa.table({"text": pa.array(range(600_000)).cast(pa.string())})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=50_000)
    rows = pa.concat_tables(drawn(tmp_path, 3).tables()).to_pylist()
    assert [int(row["text"]) for row in rows] == [row["source_row"] for row in rows]
    assert rows[-1]["source_row"] - rows[0]["source_row"] > 140_000


@pytest.mark.parametrize("flags", [[], ["--group-prefixes"]])
def test_a_sampled_job_resumes_previews_and_compares(score, cli, tmp_path, flags):
    (source := tmp_path / "in").mkdir()
    for name in "abc":
        rows = [{"prompt": f"{name}{n}", "candidates": [" a", " b"], "g": 0} for n in range(9)]
        write_rows(source / f"{name}.jsonl", rows)
    flags = [*flags, "--sample=6", "--rows-per-part=4", "--gold-column=g"]
    assert score(source, *flags).status == 0
    found = [row["prompt"] for row in read_output(tmp_path / "out")]
    (tmp_path / "out" / "part-00001.parquet").unlink()
    assert score(source, *flags).status == 0
    assert [row["prompt"] for row in read_output(tmp_path / "out")] == found and len(found) == 6
    assert f"Row {found[0][1]}" in score(source, *flags, "--preview").out.splitlines()[0]
    assert "--seed was 0 and is now 1" in score(source, *flags, "--seed=1").err
    assert "either --limit or --sample" in score(source, *flags, "--limit=2").err

    score(source, *flags, "--normalize=token", output=tmp_path / "same")
    score(source, *flags, "--seed=1", output=tmp_path / "other")
    assert cli("report", tmp_path / "out", tmp_path / "same").status == 0
    assert "different rows" in cli("report", tmp_path / "out", tmp_path / "other").err
