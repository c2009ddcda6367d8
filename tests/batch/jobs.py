"""Rows to score, and checks on what a job wrote."""

import random

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import TEXT, near


def some_rows(count):
    draw, words = random.Random(0), TEXT.split()

    def text(length):
        return "".join(f" {word}" for word in draw.choices(words, k=length))

    return pa.table(
        {
            "id": list(range(count)),
            "prompt": ["Route this:" + text(6) for _ in range(count)],
            "candidates": [[text(1), text(2), text(3)] for _ in range(count)],
        }
    )


def save_rows(path, count):
    pq.write_table(some_rows(count), path, row_group_size=count)
    return path


def log_probs(table):
    return [score["log_prob"] for row in table["scores"].to_pylist() for score in row or []]


def assert_complete(output, scorer, count):
    """Every row once and in order, every file readable, and the scores of an undisturbed run."""
    others = [file.name for file in output.iterdir() if not file.name.startswith("part-")]
    assert sorted(others) == ["_SUCCESS", "_manifest.json", "_summary.json"]
    table = pq.read_table(output)
    assert table["id"].to_pylist() == table["source_row"].to_pylist() == list(range(count))
    assert log_probs(table) == near(log_probs(scorer(some_rows(count))))


def written(output):
    """Each part's name and time, which a rewrite would change."""
    return {file.name: file.stat().st_mtime_ns for file in output.glob("part-*")}
