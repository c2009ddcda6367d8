"""What `Scorer` takes besides Arrow, with the real libraries."""

import runpy
import sys

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from prefixscore import Scorer, UsageError
from prefixscore.tasks import DecideTask, LossTask, PerplexityTask, ScoreTask
from tests.batch.jobs import log_probs, some_rows
from tests.support import CASES, ROOT, near, read_cases, save_model, tiny_module

ADDED = ["scores", "best", "best_candidate", "warnings", "error"]


def with_a_late_failure():
    """Its first batches have no error and no warning from which to infer a type."""
    bad = {"id": [8, 9], "prompt": [None, "I play foot"], "candidates": [[" a"], ["ball", " a"]]}
    return pa.concat_tables([some_rows(8), pa.table(bad)])


def assert_same(rows, expected):
    found = pa.Table.from_pylist(rows, expected.schema)
    assert found.drop_columns("scores") == expected.drop_columns("scores")
    assert log_probs(found) == near(log_probs(expected))


def test_a_frame_keeps_its_index_and_its_other_columns(scorer):
    table = with_a_late_failure()
    frame = table.to_pandas().set_axis(list("aabbccddee"))
    frame[7], before = [object() for _ in range(10)], list(frame.columns)
    scored = scorer(frame)
    assert list(scored.columns) == [*before, 7, *ADDED] and list(frame.columns) == [*before, 7]
    pd.testing.assert_frame_equal(scored[frame.columns], frame)
    assert_same(pa.Table.from_pandas(scored.drop(columns=7)).to_pylist(), scorer(table))
    assert scored["best"].dtype == "Int32" and scored["error"].iloc[8] == "null prompt"
    assert list(scorer(frame.iloc[:0]).columns) == list(scored.columns)


def test_columns_rows_and_record_batches_come_back_in_their_kind(scorer):
    table = with_a_late_failure()
    expected, columns = scorer(table), scorer(table.to_pydict())
    assert_same(pa.table(columns).to_pylist(), expected)
    assert columns["best"] == expected["best"].to_pylist()
    assert_same(scorer(table.to_pylist()), expected)
    batch = scorer(table.combine_chunks().to_batches()[0])
    assert isinstance(batch, pa.RecordBatch) and scorer([]) == []
    assert_same(batch.to_pylist(), expected)


def test_a_cell_of_the_wrong_type_fails_only_its_row(scorer):
    rows = [
        {"prompt": "a", "candidates": (" b", " c")},
        {"prompt": np.array([5, 6]), "candidates": [np.array([7]), [np.int64(8)]]},
        {"prompt": 1.5, "candidates": [" b"]},
        {"prompt": "\ud800", "candidates": [" b"]},
        {"candidates": [" b"]},
    ]
    found = scorer(rows)
    assert [row["error"] is None for row in found] == [True, True, False, False, False]
    assert [found[0]["best_candidate"], found[1]["best_candidate"]] == [
        rows[0]["candidates"][found[0]["best"]],
        None,
    ]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": "a", "candidates": [" b"]}, "one value, not a column"),
        ({"prompt": ["a", "b"], "candidates": [[" b"]]}, "differ in length"),
        ({"text": ["a"]}, "no column 'prompt'; it has 'text'"),
        ([{"prompt": "a", "candidates": [" b"], "best": 1}], "already has a column 'best'"),
        (pd.DataFrame([["a", "b"]], columns=["prompt"] * 2), "several columns named 'prompt'"),
        ("a prompt", "this str is none of those"),
    ],
)
def test_what_is_no_table_is_refused(scorer, given, message):
    with pytest.raises(UsageError, match=message):
        scorer(given)


def test_datasets_maps_it_in_batches(scorer):
    table = with_a_late_failure()
    mapped = datasets.Dataset(table).map(scorer, batched=True, batch_size=3)
    assert_same(mapped.to_list(), scorer(table))


def test_ray_data_maps_it_in_its_default_format(shared_ray, scorer, tiny_model):
    import ray.data

    table, pool = with_a_late_failure(), ray.data.ActorPoolStrategy(size=1)
    mapped = ray.data.from_arrow(table).map_batches(
        Scorer, fn_constructor_args=(tiny_model,), batch_size=3, compute=pool
    )
    assert_same(mapped.take_all(), scorer(table))


def test_decisions_read_rows_as_json_and_columns_as_arrow():
    scorer = Scorer(CASES / "decision_tiny")
    cases = [
        {key: case[key] for key in ("state", "questions")} for case in read_cases("decisions.jsonl")
    ]
    cases.append({"state": {"note": None}, "questions": cases[0]["questions"]})
    for case, row in zip(cases, scorer(cases), strict=True):
        expected = [list(answer["distribution"].values()) for answer in scorer.decide(**case)]
        assert [[d["probability"] for d in a["distribution"]] for a in row["answers"]] == list(
            map(near, expected)
        )
    options = [{"a": "one", "b": "two"}, {"c": "three", "d": "four"}]
    table = pa.table(
        {"state": ["s"] * 2, "questions": [[{"question": "q", "options": o}] for o in options]}
    )
    found, expected = scorer(table.to_pydict())["answers"], scorer(table)["answers"].to_pylist()
    assert [a["margin"] for [a] in found] == near([a["margin"] for [a] in expected])


def test_one_loaded_model_serves_any_task(scorer, tiny_model):
    engine, talk = (
        scorer._model.engine,
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
    )
    for task, row in (
        (LossTask(), {"instruction": "Say", "output": "yes"}),
        (LossTask(), {"messages": talk}),
        (PerplexityTask(), {"text": "The parcel"}),
    ):
        [found], [expected] = scorer([row], task=task), Scorer(tiny_model, task=task)([row])
        assert found["loss"] == near(expected["loss"]) is not None
    assert scorer._model.engine is engine
    with pytest.raises(UsageError, match="no output layer"):
        Scorer(CASES / "decision_tiny")(some_rows(1), task=ScoreTask())
    headed = Scorer(CASES / "decision_tiny", head=CASES / "head_v1")
    rows = [{key: read_cases("decisions.jsonl")[0][key] for key in ("state", "questions")}]
    assert (
        headed(rows, task=DecideTask())[0]["answers"][0]["value"]
        == headed(rows)[0]["answers"][0]["value"]
    )


def test_the_best_candidate_has_no_affixes_and_gives_way_to_the_input(scorer, caplog):
    task = ScoreTask(candidate_prefix=" ", candidate_suffix="!", chat=True, end_turn=True)
    rows = [{"prompt": "a", "candidates": ["", "yes", "no"]}, {"prompt": "b", "candidates": [1, 2]}]
    for row in scorer(rows, task=task):
        assert row["best_candidate"] == str(row["candidates"][row["best"]])
    [row] = scorer([rows[0] | {"best_candidate": "mine"}])
    assert row["best_candidate"] == "mine" and "so ours is left out" in caplog.text


def test_the_example_compares_two_models(tiny_model, tmp_path, monkeypatch, capsys):
    other = save_model(tmp_path, tiny_module(seed=1))
    monkeypatch.setattr(sys, "argv", ["", tiny_model, other])
    differ = runpy.run_path(str(ROOT / "examples" / "compare_models.py"))["differ"]
    assert f"They disagree on {len(differ)} of 6" in capsys.readouterr().out and len(differ)


@pytest.mark.parametrize("task", [ScoreTask(), ScoreTask(template="Q: {prompt}")])
def test_missing_values_and_bytes_are_never_scored_as_their_names(scorer, task):
    prompts = ["a", pd.NA, pd.NaT, np.nan, b"a"]
    found = scorer([{"prompt": p, "candidates": [" b"]} for p in prompts], task=task)
    causes = [row["error"] and row["error"].split()[0] for row in found]
    assert causes == [None, "null", "null", "null", "bad"]


def test_fixed_candidates_may_be_an_array_but_not_one_text(scorer):
    labels, rows = np.array([" a", " b"]), [{"prompt": "c"}]
    task = ScoreTask(candidates=labels)
    assert task.identity() == ScoreTask(candidates=[" a", " b"]).identity()
    assert scorer(rows, task=task)[0]["best"] == scorer.score("c", labels).best
    with pytest.raises(UsageError, match="candidate takes a list"):
        ScoreTask(candidate="yes")
