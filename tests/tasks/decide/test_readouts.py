"""The kinds of question that a head is fitted on, and the arithmetic, against scikit-learn's."""

import json
import random

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from prefixscore import RowError, Scorer
from prefixscore._inputs.checksums import sealed
from prefixscore.tasks._decide.fitting import train
from prefixscore.tasks._decide.fitting.calibrate import calibrate, fit_thresholds
from prefixscore.tasks._decide.fitting.ridge import Ridge

WORDS = {"billing": "refund", "delivery": "parcel", "sport": "football"}


@pytest.fixture
def fit(cli, tiny_model, tmp_path):
    """Gives what it printed, its `head.json`, and a scorer with the head."""

    def run(rows, *flags, labels=None):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        if labels:
            (tmp_path / "labels.txt").write_text("\n".join(labels))
            flags += "--question=Topic?", "--candidates-file", tmp_path / "labels.txt"
            flags += ("--gold-column=gold",)
        head = tmp_path / "head"
        done = cli("fit", tmp_path / "rows.json", head, "--model", tiny_model, "--no-ray", *flags)
        assert done.status == 0, done.err
        return done.out, json.loads((head / "head.json").read_text()), Scorer(tiny_model, head=head)

    return run


def topic(labels, kind="choice"):
    return [{"type": kind, "question": "Topic?", "options": {label: label for label in labels}}]


@pytest.mark.parametrize("landmarks", [2048, 20])
def test_one_question_from_flags_and_a_label_known_only_by_its_name(landmarks, fit, monkeypatch):
    monkeypatch.setattr(train, "_MOST_LANDMARKS", landmarks)
    rows = [{"state": f"{n} {WORDS[t]}", "gold": t} for n in range(15) for t in list(WORDS)[:2]]
    text, stored, scorer = fit(rows + rows[:2], labels=WORDS)
    assert stored["report"]["metrics"]["accuracy"] == 1 and stored["report"]["states"] == 30
    assert "no row has 1 of the 3 labels of 'Topic?' as its gold, such as 'sport'" in text
    assert scorer.decide("99 parcel", topic(WORDS))[0]["value"] == "delivery"
    if landmarks > len(rows):
        assert scorer.decide("sport", topic(WORDS))[0]["value"] == "sport"


def test_the_head_knows_every_row_but_its_report_does_not_count_that(fit):
    """Gold that is drawn at random can only be memorised, and each state is there twice."""
    draw = random.Random(0)
    rows = [{"state": f"{n * 7919} days", "gold": draw.choice(list(WORDS))} for n in range(60)]
    text, stored, _ = fit(rows * 2, labels=WORDS)
    found = stored["report"]["metrics"]
    assert found["accuracy"] < 0.5 and found["log_loss"] > found["majority_log_loss"] - 0.05
    assert "Fitted on" in text and "120 questions about 60 states" in text


def test_each_label_of_a_multi_question_gets_a_threshold(fit, tiny_model, tmp_path):
    draw = random.Random(0)
    golds = [[tag for tag in WORDS if draw.random() < 0.35] for _ in range(80)]
    rows = [
        {"state": " ".join([str(n), *(WORDS[tag] for tag in gold)]), "gold": gold}
        for n, gold in enumerate(golds)
    ]
    text, stored, scorer = fit(rows, "--multi-label", labels=WORDS)
    [readout], found = stored["readouts"], stored["report"]["metrics"]
    assert found["micro_f1"] > 0.9 > found["majority_micro_f1"] and "Macro-F1" in text
    cuts = dict(zip(readout["labels"], readout["thresholds"], strict=True))
    assert len(set(cuts.values())) == 3
    asked = topic(reversed(WORDS), "multi")
    assert scorer.decide("99 refund football", asked)[0]["values"] == ["sport", "billing"]
    for n in range(10):
        [answer] = scorer.decide(f"{n} ref parc", asked)
        assert answer["values"] == [t for t, p in answer["distribution"].items() if p >= cuts[t]]

    # In half precision, a close call is one near the label's own threshold.
    row = {"state": "99 refund", "questions": asked}
    assert not Scorer(tiny_model, head=tmp_path / "head", dtype="float16")([row])[0]["warnings"]
    readout["thresholds"][0] = scorer.decide("99 refund", asked)[0]["distribution"]["billing"]
    (tmp_path / "head/head.json").write_text(json.dumps(sealed(stored)))
    [found] = Scorer(tiny_model, head=tmp_path / "head", dtype="float16")([row])
    assert "closer than float16's drift" in found["warnings"][0]


@pytest.mark.parametrize("kind", ["choice", "multi"])
def test_new_options_in_every_row_are_ranked(kind, fit):
    def asked(n):
        options = [f"{n}{end}" for end in (" no", " yes", "0 no")][: 2 + n % 2]
        gold = [options[1]] if kind == "multi" else options[1]
        return [{"type": kind, "question": f"Why {n}?", "options": options, "gold": gold}]

    _, stored, scorer = fit([{"state": f"{n} days", "questions": asked(n)} for n in range(30)])
    assert stored["readouts"][0]["question"] is None
    assert stored["report"]["metrics"]["accuracy"] > 0.8
    [answer] = scorer.decide("77 days", asked(77))
    assert answer.get("values", [answer.get("value")]) == ["1"]


def test_a_question_with_too_few_usable_rows_is_left_out_and_refused(fit):
    late, big = ({"id": text, "type": "boolean", "question": text} for text in ("Late?", "Big?"))
    rows = [{"state": f"{n} days", "questions": [late | {"gold": n > 5}]} for n in range(12)]
    rows.append({"state": "rare", "questions": [topic(WORDS)[0] | {"gold": "sport"}]})
    rows += [  # these are enough until the last proves too long
        {"state": f"{n} days" * (1 + n // 9 * 600), "questions": [big | {"gold": n > 5}]}
        for n in range(10)
    ]
    text, _, scorer = fit(rows)
    assert "1 rare question left out" in text and "'Big?', which has under 10" in text
    assert scorer.decide("s", [late])[0]["type"] == "boolean"
    for question in topic(WORDS), [big]:
        with pytest.raises(RowError, match="unknown question"):
            scorer.decide("s", question)


def test_ridge_is_scikit_learns_with_each_state_left_out_and_with_none():
    draw = np.random.default_rng(0)
    kernel, targets = rbf_kernel(draw.normal(size=(30, 5))), draw.normal(size=(30, 3))
    states, theirs = draw.integers(0, 14, 30), KernelRidge(alpha=0.1, kernel="precomputed")
    ridge, wanted = Ridge(*[torch.tensor(kernel)] * 2, states.tolist()), torch.tensor(targets)
    expected = cross_val_predict(theirs, kernel, targets, groups=states, cv=LeaveOneGroupOut())
    assert ridge.held_out(wanted, 0.1).numpy() == approx(expected, abs=1e-5)
    assert ridge.weights(wanted, 0.1).numpy() == approx(theirs.fit(kernel, targets).dual_coef_)


def test_scale_bias_and_thresholds_are_scikit_learns():
    draw = np.random.default_rng(0)
    scores, offered = draw.normal(size=(2000, 3)), draw.random((2000, 3)) < 0.9
    gold = (draw.random(scores.shape) < 1 / (1 + np.exp(1 - 2 * scores))) * offered * 1.0
    theirs = LogisticRegression(C=1e9).fit(scores[offered, None], gold[offered])
    found = calibrate("multi", scores, gold, offered)
    assert found[1:] == approx([theirs.coef_.item(), theirs.intercept_.item()], abs=0.02)
    misled = calibrate("multi", -scores, gold, offered)
    assert 0 < misled.scale < 0.01
    assert 1 / (1 + np.exp(-misled.bias)) == approx(gold[offered].mean(), abs=0.01)

    predicted = theirs.predict_proba(scores.reshape(-1, 1))[:, 1].reshape(scores.shape)
    cuts = fit_thresholds(predicted, gold, offered, each=True)
    for cut, own, right, rows in zip(cuts, predicted.T, gold.T, offered.T, strict=True):
        precision, recall, _ = precision_recall_curve(right[rows], own[rows])
        best = (2 * precision * recall / (precision + recall + 1e-12)).max()
        assert f1_score(right[rows], own[rows] >= cut) == approx(best)
    assert fit_thresholds(predicted, 0 * gold, offered, each=True) == [0.5] * 3
