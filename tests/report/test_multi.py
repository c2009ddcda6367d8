"""The figures of `multi` questions, against scikit-learn's."""

import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn import metrics

from prefixscore._labels import counts
from prefixscore._labels.summary import question_metrics
from prefixscore._labels.tags import judge_tags

TAGS = ["billing", "delivery", "account", "football"]
ASKED = {"question": "Topics?", "candidates": TAGS, "multi_label": True}


def f1s(gold, said):
    return [metrics.f1_score(gold, said, average=a, zero_division=0) for a in ("micro", "macro")]


def figures(gold, probabilities):
    sums = Counter()
    for own, given in zip(gold.tolist(), probabilities.tolist(), strict=True):
        sums.update(judge_tags("?", TAGS, given, [n for n in range(4) if given[n] >= 0.5], own))
    return question_metrics(sums)


@pytest.mark.parametrize("rates", [[0.9, 0.3, 0.1, 0], [0.2, 0.1, 0.1, 0.05]])
def test_figures_and_those_of_the_commonest_set(rates):
    draw = np.random.default_rng(0)
    gold = (draw.random((200, 4)) < rates) * 1
    given = draw.random((200, 4)) * [0.7, 0.7, 0.7, 0.4] + 0.29 * gold
    found, said = figures(gold, given), given >= 0.5
    commonest = np.tile(Counter(map(tuple, gold)).most_common(1)[0][0], (200, 1))
    for name, picks in ("", said), ("majority_", commonest):
        assert [found[f"{name}micro_f1"], found[f"{name}macro_f1"]] == approx(f1s(gold, picks))
        assert found[f"{name}accuracy"] == approx(metrics.accuracy_score(gold, picks))
    for name, own in ("", given), ("majority_", np.tile(gold.mean(0), (200, 1))):
        assert found[f"{name}log_loss"] == approx(4 * metrics.log_loss(gold.ravel(), own.ravel()))
        assert found[f"{name}brier_score"] == approx(8 * ((gold - own) ** 2).mean())


@pytest.mark.parametrize("gold_rate", [0.02, 0.5])
def test_figures_outlast_more_sets_of_labels_than_a_tally_keeps(gold_rate, monkeypatch):
    monkeypatch.setattr(counts, "_MOST_IN_A_VIEW", 100)
    draw, tags, sums = np.random.default_rng(0), list("abcdefghij"), Counter()
    gold, said = (draw.random((300, 10)) < rate for rate in (gold_rate, 0.5))
    for own, given in zip(gold.tolist(), said.tolist(), strict=True):
        picks = [n for n in range(10) if given[n]]
        sums.update(judge_tags("?", tags, given, picks, own))
        sums.update(counts.count_label(counts.PICKED, "?", tags, picks))
        counts.drop_large_views(sums)
    found = question_metrics(sums)
    assert [found["micro_f1"], found["macro_f1"]] == approx(f1s(gold, said))
    assert found["majority_accuracy"] == max(Counter(map(tuple, gold)).values()) / 300


def test_always_saying_no_is_worth_nothing():
    gold = np.eye(4, dtype=int)[np.arange(40) % 4]
    found = figures(gold, np.full((40, 4), 0.01))
    assert [found[name] for name in ("accuracy", "micro_f1", "macro_f1")] == [0, 0, 0]
    assert found["majority_accuracy"] == 0.25 and found["log_loss"] > found["majority_log_loss"]


def test_jobs_are_reported_and_compared(jobs, run, report, cli):
    draw = random.Random(0)
    rows = [{"state": f"{n} days", "tags": draw.sample(TAGS, n % 3)} for n in range(12)]
    first = run("a", rows, **ASKED, gold_column="tags")
    second = run("b", rows, jobs.other_model, **ASKED | {"candidates": TAGS[::-1]})
    gold = [[tag in row["tags"] for tag in TAGS] for row in rows]
    said = [
        [[tag in own[0]["values"] for tag in TAGS] for own in pd.read_parquet(job)["answers"]]
        for job in (first, second)
    ]
    found = report(first, second)
    for job, own in zip(found["jobs"], said, strict=True):
        assert [job["metrics"][name] for name in ("micro_f1", "macro_f1")] == approx(f1s(gold, own))
        each = metrics.f1_score(gold, own, average=None, zero_division=0)
        labels = {label["label"]: label["f1"] for label in job["multi_labels"]}
        assert labels == approx(dict(zip(TAGS, each, strict=True)))
    assert found["comparison"]["rows"] == 12
    assert found["comparison"]["disagreements"] == np.not_equal(*said).any(1).sum()
    text = cli("report", first).out
    assert "Micro-F1" in text and "Weakest labels of multi" in text and "Most confident" in text
