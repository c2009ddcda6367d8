"""A report's figures, against scikit-learn's and SciPy's."""

import json
import random
import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from prefixscore._labels.confusions import Confusions
from prefixscore._labels.metrics import Calibration, calibration_error, judge
from prefixscore._labels.observation import Observation, Offer
from prefixscore._report.show.sections import table_of
from tests.report.conftest import judged
from tests.support import CASES


def test_accuracy_f1_confusions_calibration_and_mistakes(jobs, report):
    found, frame = report(jobs.first), judged(jobs.first)
    gold, picked, figures = frame["intent"], frame["best_candidate"], found["metrics"]
    stored = json.loads((jobs.first / "_summary.json").read_text())
    assert (found["rows"], found["failed"]) == (1200, 1) and stored[
        "metrics"
    ].items() < figures.items()
    interval = stats.binomtest(int(frame["right"].sum()), len(frame)).proportion_ci(method="wilson")
    assert [figures[f"accuracy{end}"] for end in ("", "_low", "_high")] == approx(
        [metrics.accuracy_score(gold, picked), *interval]
    )
    assert figures["macro_f1"] == approx(metrics.f1_score(gold, picked, average="macro"))

    matrix = metrics.confusion_matrix(gold, picked, labels=jobs.labels) * (1 - np.eye(4))
    place = jobs.labels.index
    counts = [matrix[place(one["gold"]), place(one["picked"])] for one in found["confusions"]]
    assert (
        counts
        == [one["count"] for one in found["confusions"]]
        == sorted(matrix[matrix > 0], reverse=True)[:10]
    )

    accuracy, confidence = calibration_curve(frame["right"], frame["confidence"], n_bins=10)
    bins = pd.DataFrame(found["calibration"])
    assert [*bins["accuracy"], *bins["confidence"]] == approx([*accuracy, *confidence])
    assert figures["calibration_error"] == approx(
        np.average(abs(accuracy - confidence), weights=bins["count"])
    )
    worst = frame[~frame["right"]].nlargest(10, "confidence")
    assert [(m["source_row"], m["gold"], m["text"]) for m in found["mistakes"]] == list(
        zip(worst.index, worst["intent"], worst["prompt"], strict=True)
    )


def test_a_summary_and_a_report_put_a_confidence_on_an_edge_in_one_bin():
    picks, sums, calibration = [(0.5, 1), (0.55, 0), (1.0, 1)], Counter(), Calibration()
    for confidence, right in picks:
        sums.update(judge("", "ab", [confidence, 1 - confidence], [right, 1 - right]))
    calibration.add(*np.array(picks).T)
    assert [calibration_error(sums), calibration.error()] == approx([1.05 / 3] * 2)


def test_groups(jobs, report):
    groups, frame = report(jobs.first, "--by", "Team")["groups"], judged(jobs.first)
    expected = frame.fillna({"team": "null"}).groupby("team")["right"].mean().to_dict()
    assert {name: own["metrics"]["accuracy"] for name, own in groups.items()} == approx(expected)
    assert [own["rows"] for own in groups.values()] == [400] * 3


def test_an_output_of_format_1(report, cli):
    frame, found = (
        pd.read_parquet(CASES / "output_v1"),
        report(CASES / "output_v1", "--gold-column=gold"),
    )
    assert found["metrics"]["accuracy"] == approx(
        metrics.accuracy_score(frame["gold"], frame["best"])
    )
    assert found["labels_are"] == "positions"
    assert found["metrics"]["macro_f1"] == approx(
        metrics.f1_score(frame["gold"], frame["best"], average="macro")
    )
    assert "--gold-column names the right answers" in cli("report", CASES / "output_v1").out


def test_decisions_are_judged_by_question(cli, report, tiny_model, tmp_path):
    questions = [
        [
            {"id": "late", "type": "boolean", "question": "Late?", "gold": n % 2 == 0},
            {
                "id": "stars",
                "type": "score",
                "question": "How?",
                "levels": ["a", "b", "c"],
                "gold": 1 + n % 3,
            },
        ]
        for n in range(30)
    ]
    (source := tmp_path / "in.json").write_text(
        json.dumps([{"state": f"{n} days", "questions": q} for n, q in enumerate(questions)])
    )
    for name, model in (("a", tiny_model), ("b", CASES / "decision_tiny")):
        cli("decide", source, tmp_path / name, "--model", model, "--no-ray")
    answers = pd.read_parquet(tmp_path / "a")["answers"]
    picked = [text for late, stars in answers for text in (late["value"], str(int(stars["level"])))]
    gold = [text for n in range(30) for text in (str(n % 2 == 0).lower(), str(n % 3))]
    found = report(tmp_path / "a", tmp_path / "b")
    own = found["jobs"][0]["metrics"]
    assert own["macro_f1"] == approx(metrics.f1_score(gold, picked, average="macro"))
    assert (
        own["accuracy"]
        == found["comparison"]["first"]
        == approx(metrics.accuracy_score(gold, picked))
    )
    assert (
        cli("report", tmp_path / "a", tmp_path / "b").status
        == cli("report", tmp_path / "b").status
        == 0
    )


@pytest.mark.parametrize("k", [1, 2])
def test_under_top_k_confidence_is_left_out(k, jobs, report, cli):
    output = jobs.run(f"top {k}", top_k=k, normalize=None, limit=50)
    found = report(output)
    assert not {"coverage", "values", "automation"} & found.keys()
    assert "calibration_error" not in found["metrics"] and found["mistakes"][0]["value"] is None
    assert "a pick has no probability" in cli("report", output).out


def test_nested_candidates_have_the_confidence_of_the_share_that_they_keep(run, report):
    labels = ["a", "a refund", "billing"]
    rows = [{"prompt": f"{n} days", "gold": labels[n % 3]} for n in range(9)]
    output = run("out", rows, candidates=labels, candidate_prefix=" ", gold_column="gold")
    frame, found = pd.read_parquet(output), report(output)
    shares = frame["scores"].map(lambda scores: max(one["probability"] for one in scores))
    assert found["values"]["mean"] == approx(shares.mean())
    assert found["metrics"]["accuracy"] == approx((frame["best_candidate"] == frame["gold"]).mean())
    assert {own["label"]: own["gold"] for own in found["labels"]} == dict.fromkeys(labels, 3)


MANY = [f" label {n}" for n in range(77)]


@pytest.mark.parametrize(
    ("candidates", "rows", "kind"),
    [
        (lambda n: MANY, 40, "texts"),
        (lambda n: MANY, 1, "texts"),
        (lambda n: random.Random(n).sample(MANY, 8), 40, "texts"),
        (lambda n: [f" {n} a", f" {n} b", " none of these"], 40, "positions"),
    ],
)
def test_labels_have_their_names_unless_those_seldom_recur(
    candidates, rows, kind, run, report, cli
):
    made = [{"prompt": f"{n} days", "candidates": candidates(n)} for n in range(rows)]
    made = [row | {"gold": n % len(row["candidates"])} for n, row in enumerate(made)]
    output = run("out", made, gold_column="gold", gold_format="index")
    frame, found = pd.read_parquet(output), report(output)
    gold, picked = (
        [
            texts[n].strip() if kind == "texts" else f"candidate {n}"
            for texts, n in zip(frame["candidates"], frame[column], strict=True)
        ]
        for column in ("gold", "best")
    )
    assert found["labels_are"] == kind
    assert {own["label"] for own in found["labels"]} == {*gold, *picked}
    assert found["metrics"]["macro_f1"] == approx(metrics.f1_score(gold, picked, average="macro"))
    assert ("differ from row to row" in cli("report", output).out) == (kind == "positions")


def test_each_question_has_its_own_labels_under_its_text(run, report, cli):
    def questions(n):
        return [
            {"type": "boolean", "question": "Is it late?", "gold": n % 2 == 0},
            {"question": "Which day?", "options": [f"day {n}", f"night {n}"], "gold": f"day {n}"},
        ]

    output = run("out", [{"state": f"{n} days", "questions": questions(n)} for n in range(8)])
    found, text = report(output), cli("report", output).out
    labels = {(own["question_text"], own["label"]) for own in found["labels"]}
    assert found["labels_are"] == "both"
    assert labels - {("Which day?", "candidate 1")} == {
        ("Is it late?", "TRUE"),
        ("Is it late?", "FALSE"),
        ("Which day?", "candidate 0"),
    }
    assert re.search(r"Is it late\? +FALSE", text) and "0: FALSE" not in text


def test_questions_that_never_recur_share_their_labels(run, report):
    asked = [{"id": n, "type": "boolean", "question": f"{n}?", "gold": n < 3} for n in range(6)]
    found = report(run("out", [{"state": "late", "questions": [one]} for one in asked]))
    assert {own["label"]: own["gold"] for own in found["labels"]} == {"TRUE": 3, "FALSE": 3}


def test_gold_labels_settle_gold_that_has_two_readings(run, report, cli):
    rows = [{"prompt": f"{n} days", "gold": int(n > 1)} for n in range(7)]
    flags = {"candidates": [" yes", " no"], "gold_column": "gold"}
    output = run("out", rows, **flags)
    doubted = report(output, "--by=gold")
    assert doubted["metrics"] == {} == doubted["groups"]["1"]["metrics"]
    assert "labels" not in doubted and "--gold-labels" in cli("report", output).out

    frame = pd.read_parquet(output)
    right = (1 - frame["best"] == frame["gold"]).mean()
    labelled = run("labelled", rows, **flags, gold_labels=["1", "0"])
    for found in (report(output, "--gold-labels=1,0"), report(labelled)):
        assert found["metrics"]["accuracy"] == approx(right)
        assert {own["label"]: own["gold"] for own in found["labels"]} == {"yes": 5, "no": 2}
    assert report(labelled, "--gold-format=index")["metrics"]["accuracy"] == approx(1 - right)


def test_an_earlier_releases_templates_and_top_k_are_read_as_they_were_meant(report, cli):
    output = CASES / "output_v3_top_k"
    found, stored = report(output), json.loads((output / "_summary.json").read_text())
    assert stored["metrics"].items() < found["metrics"].items()
    assert {own["label"] for own in found["labels"]} >= {"billing", "delivery"}
    assert "automation" not in found and "another release" in cli("report", output).out


def confusions_of(offers):
    """Of rows that each pick their second candidate, when the first is right."""
    found = Confusions()
    for start in range(0, len(offers), 500):
        batch = enumerate(offers[start : start + 500])
        found.add([Observation(row, 1, False, 1, {0: 1}, offer) for row, offer in batch])
    return found.figures(1)["confusions"]


def test_only_texts_that_differ_from_row_to_row_can_be_too_many():
    texts = tuple(map(str, range(5000)))
    assert confusions_of([Offer(texts)] * 2) == [{"gold": "0", "picked": "1", "count": 2}]
    [found] = confusions_of([Offer(texts[n : n + 4]) for n in range(4990)])
    assert found == {"gold": "candidate 0", "picked": "candidate 1", "count": 4990}


def test_a_question_whose_text_is_new_in_each_row_goes_by_its_id():
    [found] = confusions_of([Offer(("a", "b"), (), "late", f"{n}?") for n in range(1100)])
    assert table_of([found], "count") == [{"question": "question late", "count": "1,100"}]
