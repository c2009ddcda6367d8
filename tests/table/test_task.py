"""A task that a user writes, from nothing but the documented interface."""

import re

import pyarrow as pa
import pytest

from prefixscore import RowError, Scorer
from prefixscore._table import run
from prefixscore._table.rows import READ_ERROR
from tests.support import ROOT, near


@pytest.fixture(scope="module")
def example(tiny_model):
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.S)
    names = {"__name__": "__main__"}
    exec(program.replace("HuggingFaceTB/SmolLM2-135M", tiny_model), names)
    return names


def test_the_documented_task_gives_the_scorers_numbers(example, scorer):
    yes, no = scorer.score("The parcel is nine days late.\nIs it late? Answer:", [" yes", " no"])
    good, bad = example["table"].to_pylist()
    assert (good["log_odds"], good["error"]) == (near(yes.log_prob - no.log_prob), None)
    assert bad["log_odds"] is None and bad["error"].startswith("bad text")


def test_rows_keep_their_places_among_errors_and_batches(example, monkeypatch):
    monkeypatch.setattr(run, "_TOKENS_PER_CALL", 50)
    texts = [None if n % 7 == 0 else "late " * (n if n % 11 else 999) for n in range(30)]
    unread = ["malformed row: torn" if n % 5 == 4 else None for n in range(30)]
    rows = example["scorer"](pa.table({"text": texts, READ_ERROR: unread})).to_pylist()
    for text, error, row in zip(texts, unread, rows, strict=True):
        [alone] = example["scorer"](pa.table({"text": pa.array([text], pa.string())})).to_pylist()
        assert row["error"] == (error or alone["error"])
        assert row["log_odds"] == near(None if error else alone["log_odds"])


@pytest.mark.parametrize("method", ["prepare", "run"])
@pytest.mark.parametrize("change", [lambda items: items[1:], lambda items: items * 2])
def test_a_task_that_loses_or_adds_rows_is_stopped(example, tiny_model, method, change):
    sound = getattr(example["YesOrNo"], method)
    faulty = {method: lambda *arguments: change(list(sound(*arguments)))}
    task = type("Faulty", (example["YesOrNo"],), faulty)(question="Late?")
    with pytest.raises(ValueError, match=f"a task's {method} gave"):
        Scorer(tiny_model, task=task)(pa.table({"text": ["One", "Two"]}))


def test_one_scorer_prepares_and_runs_another_task(example, scorer):
    task = example["YesOrNo"](question="Is it late? Answer:")
    good, bad = scorer.prepare(task, [{"text": "The parcel is nine days late."}, {"text": ""}])
    [result] = scorer.run(task, [good])
    assert result["log_odds"] == near(example["table"]["log_odds"][0].as_py())
    assert isinstance(bad, RowError)
    assert (scorer.info.context, scorer.info.dtype, scorer.info.kernel) == (512, "float32", "tiled")
