"""A report's figures, against scikit-learn's and SciPy's."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from prefixscore._report.labels import half_of
from prefixscore._report.paired import t_quantile
from tests.support import CASES


def judged(output):
    frame = pd.read_parquet(output).sort_values("id")
    frame = frame[~frame["id"].isin([3, 4])].set_index("id")
    confidence = [max(score["probability"] for score in scores) for scores in frame["scores"]]
    return frame.assign(confidence=confidence, right=frame["intent"] == frame["best_candidate"])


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


def test_the_threshold_is_chosen_on_one_half_and_reported_on_the_other(jobs, report):
    found, frame = report(jobs.first, "--target-accuracy", 0.85), judged(jobs.first)
    chosen, halves = found["automation"], half_of(frame.index.to_numpy())
    choosing, held_out = frame[halves == 0], frame[halves == 1]
    precision, _, thresholds = metrics.precision_recall_curve(
        choosing["right"], choosing["confidence"]
    )
    assert chosen["threshold"] == approx(thresholds[precision[:-1] >= 0.85][0], abs=1e-4)
    kept = held_out[held_out["confidence"] >= chosen["threshold"]]
    assert 0 < len(kept) < len(held_out) == approx(600, abs=50)
    assert (chosen["coverage"], chosen["accuracy"]) == approx(
        (len(kept) / len(held_out), kept["right"].mean())
    )
    for point in found["coverage"]:
        kept = frame[frame["confidence"] >= point["threshold"]]
        assert (point["coverage"], point["accuracy"]) == approx(
            (len(kept) / len(frame), kept["right"].mean())
        )
    assert report(jobs.second, "--target-accuracy", 1)["automation"].get("coverage", 0) < 0.05


def test_groups(jobs, report):
    groups, frame = report(jobs.first, "--by", "Team")["groups"], judged(jobs.first)
    expected = frame.fillna({"team": "null"}).groupby("team")["right"].mean().to_dict()
    assert {name: own["metrics"]["accuracy"] for name, own in groups.items()} == approx(expected)
    assert [own["rows"] for own in groups.values()] == [400] * 3


def test_two_jobs_in_different_orders_are_paired(jobs, report, cli):
    found = report(jobs.first, jobs.second, "--by=team", "--rows=2000")
    first, second, compared = judged(jobs.first), judged(jobs.second), found["comparison"]
    assert [job["metrics"]["accuracy"] for job in found["jobs"]] == approx(
        [first["right"].mean(), second["right"].mean()]
    )
    for own, rows in (
        (compared, first.index),
        (compared["groups"]["b"], first.index[first["team"] == "b"]),
    ):
        ours, theirs = (one["right"][rows] * 1.0 for one in (first, second))
        expected = [(theirs - ours).mean(), *stats.ttest_rel(theirs, ours).confidence_interval()]
        assert [own[f"difference{end}"] for end in ("", "_low", "_high")] == approx(expected)
    differ = first[first["best"] != second["best"]]
    listed = {
        row["source_row"]: (row["first"], row["second"])
        for row in compared["examples"]
        if "gold" in row
    }
    assert listed == {
        n: (row["best_candidate"], second["best_candidate"][n]) for n, row in differ.iterrows()
    }
    assert compared["only_first_right"] == (first["right"] & ~second["right"]).sum()
    assert "the first is higher" in cli("report", jobs.first, jobs.second).out


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 5, 30, 999, 1000, 1001, 10**7])
def test_students_t(freedom):
    assert t_quantile(freedom) == approx(stats.t.ppf(0.975, freedom))


def test_the_same_rows_saved_another_way_are_compared_and_others_refused(
    jobs, report, cli, tmp_path
):
    frame = pd.read_parquet(jobs.source)
    frame.to_json(tmp_path / "same.jsonl", orient="records", lines=True)
    frame[::-1].to_parquet(tmp_path / "other.parquet", index=False)
    same = report(jobs.first, jobs.run("same", source=tmp_path / "same.jsonl"))["comparison"]
    assert (same["difference"], same["disagreements"]) == (0, 0)
    for other in (jobs.run("other", source=tmp_path / "other.parquet"), jobs.run("few", limit=9)):
        run = cli("report", jobs.first, other)
        assert run.status == 2 and "over different rows" in run.err


def test_each_job_keeps_its_gold_and_reordered_candidates_agree(score, report, cli, tmp_path):
    frame = pd.DataFrame({"prompt": ["a", "b c", "d"], "gold": 0, "other_gold": 1, "note": None})
    frame["candidates"], frame["reversed"] = [[" x", " y z"]] * 3, [[" y z", " x"]] * 3
    frame.to_parquet(tmp_path / "in.parquet")
    frame.to_csv(tmp_path / "in.csv", index=False)
    frame.rename(columns={"prompt": "text"})[::-1].to_parquet(tmp_path / "other.parquet")
    first, second, third = (tmp_path / name for name in "abc")
    score(tmp_path / "in.parquet", "--gold-column=gold", output=first)
    flags = "--gold-column=other_gold", "--candidates-column=reversed"
    score(tmp_path / "in.csv", *flags, output=second)
    found = report(first, second)["comparison"]
    assert (found["rows"], found["difference"], found["disagreements"]) == (3, 0, 0)
    score(tmp_path / "other.parquet", "--prompt-column=text", output=third)
    assert "may be over different rows" in cli("report", first, third).err


def test_under_top_k_1_confidence_is_left_out(jobs, report, cli):
    output = jobs.run("top", top_k=1, normalize=None, limit=50)
    assert not {"coverage", "values"} & report(output).keys()
    assert "every pick has a probability of 1" in cli("report", output).out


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
    ):
        run = cli("report", *arguments)
        assert (run.status, run.err.count("\n")) == (2, 1) and message in run.err
