"""Polars frames, and whatever else has Arrow's C stream interface."""

import duckdb
import polars as pl
import pyarrow as pa
import pytest

from prefixscore import UsageError
from prefixscore.tasks import ScoreTask

ROWS = {"prompt": ["The parcel is", None, "I play"], "candidates": [[" late", " here"]] * 3}


@pytest.fixture(scope="module")
def expected(scorer):
    return scorer(pa.table(ROWS))


@pytest.mark.parametrize(
    "other", [pl.Series(["a", "b", "a"], dtype=pl.Enum(["b", "a"])), pl.Series([object()] * 3)]
)
def test_a_polars_frame_comes_back_as_one(other, scorer, expected):
    frame = pl.DataFrame(ROWS | {"other": other})
    found = scorer(frame)
    assert isinstance(found, pl.DataFrame) and frame.columns == [*ROWS, "other"]
    assert found["other"].dtype == other.dtype and found["other"].to_list() == other.to_list()
    for name in ("best", "best_candidate", "error", "warnings"):
        assert found[name].to_list() == expected[name].to_pylist()
    assert found["scores"][0][1] == pytest.approx(expected["scores"][0][1].as_py(), abs=1e-4)
    assert scorer(frame.head(0)).schema == found.schema


def test_any_arrow_stream_gives_a_table(scorer, expected):
    table = pa.table(ROWS)
    for stream in (table.to_reader(1), duckdb.connect().from_arrow(table)):
        found = scorer(stream)
        assert found.select(["prompt", "best"]) == expected.select(["prompt", "best"])
    with pytest.raises(UsageError, match="this Series is no table"):
        scorer(pl.Series(["a"]))


def test_a_row_of_views_is_as_large_as_its_own_text(scorer):
    texts = [f"The parcel is {number} days" for number in range(60)]
    nested = [{"listed": [text]} for text in texts]
    table = pa.table(pl.DataFrame({"prompt": texts, "nested": nested}))
    assert table["prompt"].type == pa.string_view()
    task = ScoreTask(candidates_column="nested.listed", max_row_mb=400 / 2**20)
    found = scorer(table, task=task)
    assert found["error"].null_count == 60 and found.select([0, 1]) == table
