"""Figures beside the majority label's, and a label that takes nearly every pick."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from pytest import approx
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from prefixscore._labels import counts
from prefixscore._labels.majority import Majority, one_label_warning
from prefixscore._labels.metrics import judge, judge_pick
from prefixscore._labels.summary import question_metrics
from tests.report.conftest import judged

TEAMS = ["account", "billing", "delivery"]


def added(shares):
    sums = Counter()
    for share in shares:
        sums.update(share)
        counts.drop_large_views(sums)
    return sums


def test_a_job_has_the_figures_of_scikit_learns_dummy(jobs, report, cli):
    gold, found = judged(jobs.first)["intent"], report(jobs.first)["metrics"]
    constant = DummyClassifier(strategy="most_frequent").fit(gold, gold).predict(gold)
    stored = json.loads((jobs.first / "_summary.json").read_text())["metrics"]
    assert stored["majority_accuracy"] == approx(metrics.accuracy_score(gold, constant))
    assert found["majority_macro_f1"] == approx(metrics.f1_score(gold, constant, average="macro"))
    text = cli("report", jobs.first).out
    assert f"{found['majority_accuracy']:.1%}, by always picking {str(constant[0])!r}" in text
    assert f"(the majority label has {found['majority_macro_f1']:.3f})" in text


def test_each_question_has_its_own_majority_in_whatever_order_its_options_come():
    draw, golds, shares = random.Random(0), {"Team?": [], "Next team?": []}, []
    for question, weights in zip(golds, ([6, 3, 1], [1, 1, 3]), strict=True):
        for gold in draw.choices(TEAMS, weights, k=50):
            order = draw.sample(TEAMS, 3)
            golds[question].append(gold)
            shares.append(judge(question, order, [0.5, 0.3, 0.2], [own == gold for own in order]))
    found, expected = question_metrics(added(shares)), []
    for gold in golds.values():
        prior = DummyClassifier().fit(gold, gold)
        given = prior.predict_proba(gold)
        losses = metrics.log_loss(gold, given), metrics.brier_score_loss(gold, given)
        expected.append([prior.score(gold, gold), *losses])
    names = "majority_accuracy", "majority_log_loss", "majority_brier_score"
    assert [found[name] for name in names] == approx(np.mean(expected, 0))


@pytest.mark.parametrize("most", [10, 50_000])
def test_a_quiz_has_a_majority_position_and_a_bounded_tally(most, monkeypatch):
    monkeypatch.setattr(counts, "_MOST_IN_A_VIEW", most)
    sums = added(judge_pick([f"{n}a", f"{n}b"], 0, [int(n % 4 > 0)], f"{n}?") for n in range(40))
    assert (Majority.of(sums).right, str(Majority.of(sums))) == (30, "candidate 1")
    assert len(sums) <= most


def test_questions_that_come_once_are_not_each_their_own_majority():
    quiz = [judge_pick([f"{n}a", f"{n}b"], 0, [n % 2], f"{n}?") for n in range(10)]
    assert Majority.of(added([*quiz, *[judge_pick(TEAMS, 0, [2], "Team?")] * 30])).right == 35


@pytest.mark.parametrize(
    ("picks", "golds", "said"),
    [
        (39, 10, "'billing' takes 97.5% of the picks, but is the gold of 25.0%."),
        (39, None, "'billing' takes 97.5% of the picks."),
        (40, 38, "'billing' takes 100.0% of the picks, but is the gold of 95.0%."),
        (38, 38, None),
        (30, 10, None),
    ],
)
def test_a_label_that_takes_nearly_every_pick_is_named(picks, golds, said):
    totals = added(counts.count_label(counts.PICKED, "", TEAMS, int(n < picks)) for n in range(40))
    gold = added(judge_pick(TEAMS, 0, [int(n < golds)]) for n in range(40 if golds else 0))
    warning = one_label_warning(totals, gold)
    assert warning.startswith(said) and "--baseline" in warning if said else warning is None


def test_the_report_of_such_a_job_names_the_flag(run, cli):
    rows = [{"prompt": f"{n} days", "gold": n % 2} for n in range(20)]
    job = run("a", rows, candidates=[" a", " the very long and unlikely one"], gold_column="gold")
    text = cli("report", job).out
    assert "'a' takes 100.0% of the picks" in text and "--baseline" in text
    assert "the model does no better" in text
