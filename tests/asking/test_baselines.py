"""The blank and the sample baseline."""

import json

import numpy as np
import pytest

from prefixscore import RowError, Scorer, UsageError, run
from prefixscore.tasks import DecideTask, ScoreTask
from tests.support import CASES, near
from tests.tasks.support import PRIMER, read_output, write_rows

LABELS = ["billing", "the account", "no", "no idea"]
REPLIES = [f" {label}" for label in LABELS]
PLAIN = PRIMER + 'Text: "{}"\nQuestion: Q?\nAnswer:'
CHAT = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<|end|>{% endfor %}"
TEXTS = [f"{n} days late" for n in range(12)]


def log_softmax(logits):
    return pytest.approx(logits - np.logaddexp.reduce(logits), abs=1e-3)


@pytest.mark.parametrize(
    ("chat", "prompt", "gap"),
    [
        (None, PLAIN, " "),
        (CHAT, "<user>\n{}\n\nQuestion: Q?<|end|><assistant>\n", ""),
    ],
)
def test_decide_subtracts_the_blank_state_and_divides_by_length(plain, forward, chat, prompt, gap):
    questions = [
        {"question": "Q?", "options": LABELS},
        {"question": "Q?", "type": "boolean"},
        {"question": "Q?", "type": "boolean", "criteria": {"true": "TRUE"}},
    ]
    answers = plain.decide("Late.", questions, chat_template=chat)
    for answer, labels in zip(answers, [LABELS, ["Yes", "No"], ["TRUE", "No"]], strict=True):
        replies = [gap + label for label in labels]
        (own, lengths), (blank, _) = (forward(prompt.format(s), replies) for s in ("Late.", "N/A"))
        found = np.log([*answer["distribution"].values()])
        assert found == log_softmax(2 * (own - blank) / (lengths + 1))


def test_a_boolean_whose_answers_would_read_alike_is_refused(scorer):
    with pytest.raises(RowError, match="'No' describes both answers"):
        scorer.decide("S", [{"question": "Q?", "type": "boolean", "criteria": {"true": "No"}}])


def test_a_labels_baseline_is_computed_once_whatever_it_is_offered_with(plain):
    fresh = Scorer(plain.info.name, prefix_cache_mb=0)

    def cost(options):
        before = fresh.stats.computed_tokens
        fresh.decide("Late.", [{"question": "Q?", "options": options}])
        return fresh.stats.computed_tokens - before

    cost(LABELS[:2])
    assert cost(LABELS[2:]) > cost(LABELS[2:])
    assert cost(LABELS[1:3]) == cost(LABELS[1:3])


def test_the_blank_baseline_of_score_is_its_template_with_no_content(scorer, forward):
    task = ScoreTask(template="{a}, {b}:", candidates=REPLIES, baseline="blank")
    [row] = scorer([{"a": "Late", "b": "again"}], task=task)
    own, blank = forward("Late, again:", REPLIES)[0], forward("N/A, N/A:", REPLIES)[0]
    assert [score["baseline_log_prob"] for score in row["scores"]] == near(blank.tolist())
    assert np.log([score["probability"] for score in row["scores"]]) == log_softmax(own - blank)
    lone = scorer.score("Late:", REPLIES, baseline="blank")
    assert lone[0].baseline_log_prob == near(forward("N/A", REPLIES)[0][0])
    assert scorer.score("Late:", REPLIES, baseline="none")[0].baseline_log_prob is None


def test_the_sample_baseline_is_measured_once_and_survives_a_resume(
    tiny_model, forward, tmp_path, monkeypatch
):
    monkeypatch.setattr("prefixscore._batch.baseline.MOST_ROWS", 11)
    rows, out = write_rows(tmp_path / "in.jsonl", [{"t": t} for t in TEXTS]), tmp_path / "out"
    task = ScoreTask(template="{t}:", candidates=REPLIES, baseline="sample")
    flags = {"model": tiny_model, "task": task, "no_ray": True, "rows_per_part": 5}
    run(rows, out, **flags)
    [means] = json.loads((out / "_manifest.json").read_text())["baseline"]
    totals = np.array([forward(f"{text}:", REPLIES)[0] for text in TEXTS])
    assert any(means == near(np.delete(totals, n, 0).mean(0).tolist()) for n in range(12))
    found = read_output(out)
    for row, own in zip(found, totals, strict=True):
        assert [score["baseline_log_prob"] for score in row["scores"]] == means
        assert np.log([score["probability"] for score in row["scores"]]) == log_softmax(own - means)

    (out / "part-00001.parquet").unlink()
    monkeypatch.setattr("prefixscore._batch.baseline.MOST_ROWS", 10)  # it would now differ
    assert run(rows, out, **flags).rows == 12
    assert {row["scores"][0]["baseline_log_prob"] for row in read_output(out)} == {means[0]}


def test_decide_takes_a_sample_baseline_for_each_question(plain, forward, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"state": text} for text in [*TEXTS, " "]])
    questions = [{"question": "Q?", "type": "boolean"}, {"question": "Q?", "options": LABELS}]
    flags = {"task": DecideTask(questions=questions), "baseline": "sample", "no_ray": True}
    run(rows, tmp_path / "out", model=plain.info.name, **flags)
    found = [forward(PLAIN.format(text), REPLIES) for text in TEXTS]
    (own, lengths), means = found[0], np.mean(found, 0)[0]
    shares = read_output(tmp_path / "out")[0]["answers"][1]["distribution"]
    logits = 2 * (own - means) / (lengths + 1)
    assert np.log([entry["probability"] for entry in shares]) == log_softmax(logits)


def test_a_baseline_that_would_mean_nothing_is_refused(scorer, score, tmp_path):
    with pytest.raises(UsageError, match="same labels in every row"):
        ScoreTask(baseline="sample", candidate=["{a}", "b"])
    with pytest.raises(UsageError, match="same labels in every row"):
        DecideTask(baseline="sample")
    with pytest.raises(UsageError, match="a template with a column"):
        ScoreTask(baseline="blank", template="")
    with pytest.raises(UsageError, match="needs a batch job"):
        scorer([{"prompt": "a"}], task=ScoreTask(baseline="sample", candidates=LABELS))
    with pytest.raises(UsageError, match="--baseline has no effect with a head"):
        Scorer(CASES / "decision_tiny", task=DecideTask(baseline="blank"))
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": None}])
    done = score(rows, "--candidate=a", "--candidate=b", "--baseline=sample")
    assert done.status == 2 and "and found 1; null prompt in row 1" in done.err
