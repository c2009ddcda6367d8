"""`--context`, against lm-eval's own rule for Winogrande."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks.winogrande import preprocess_winogrande as winogrande

from prefixscore import UsageError
from prefixscore.tasks import ScoreTask
from tests.support import ROOT, near
from tests.tasks.support import read_output, write_rows

ROWS = list(map(json.loads, (ROOT / "examples/blanks.jsonl").read_text().splitlines()))
ROWS += [
    {"sentence": sentence, "option1": "Zoé", "option2": "the customer", "answer": "1"}
    for sentence in ("It was late for _.", "The parcel is _'s refund ", "I play _, yes or no")
]
CONTEXTS = ["{before}{option1}", "{before}{option2}"]
OPTIONS = {"blank_column": "sentence", "context": CONTEXTS, "candidate": [" {after}"]}


def test_winogrande_gets_lm_evals_log_likelihoods(score, cli, tiny_model, tmp_path):
    flags = (
        "--blank-column=sentence",
        *(f"--context={text}" for text in CONTEXTS),
        "--candidate= {after}",
    )
    done = score(write_rows(tmp_path / "dev.jsonl", ROWS), *flags, "--gold-column=answer")
    requests = [
        SimpleNamespace(args=(context, f" {winogrande.doc_to_target(row)}"))
        for row in ROWS
        for context in winogrande.doc_to_choice(row)
    ]
    theirs = HFLM(tiny_model, device="cpu").loglikelihood(requests, disable_tqdm=True)
    expected = np.reshape([total for total, _ in theirs], (-1, 2))
    for row, totals in zip(read_output(tmp_path / "out"), expected, strict=True):
        assert [one["log_prob"] for one in row["scores"]] == near(totals.tolist())
        shares = np.exp(totals - np.logaddexp(*totals)).tolist()
        assert [one["probability"] for one in row["scores"]] == near(shares)
        assert row["best_candidate"] == winogrande.doc_to_choice(row)[totals.argmax()]
    accuracy = np.mean(expected.argmax(1) == list(map(winogrande.doc_to_text, ROWS)))
    assert f"{accuracy:.1%}" in done.out
    assert (
        json.loads(cli("report", tmp_path / "out", "--json").out)["metrics"]["accuracy"] == accuracy
    )
    assert score(tmp_path / "dev.jsonl", *flags, "--preview").out.count("  Prompt") == 6


@pytest.mark.parametrize("options", [{}, {"chat": True, "end_turn": True, "token_logprobs": True}])
def test_each_context_is_scored_as_a_prompt_of_its_own(options, scorer):
    task = ScoreTask(
        context=["Billing:", "{a} is", ""], candidate=["{b}"], candidate_prefix=" ", **options
    )
    rows = [
        {"a": a, "b": b}
        for a, b in [("x" * 600, "late"), (" ", "late"), ("It", ""), ("It", "late")]
    ]
    *bad, good = scorer(rows, task=task)
    assert [row["error"].partition(":")[0] for row in bad] == [
        "too long",
        "blank context",
        "empty candidates",
    ]
    for found, prompt in zip(good["scores"], ["Billing:", "It is", ""], strict=True):
        [alone] = scorer.score(prompt, [" late"], **options)
        assert (found["log_prob"], found["num_tokens"]) == (near(alone.log_prob), alone.num_tokens)
        assert len(found.get("tokens", ())) == len(alone.tokens or ())


def test_examples_show_the_right_context_but_never_the_rows_own(scorer):
    task = ScoreTask(**OPTIONS, examples=ROWS[:2], gold_column="answer")
    solved = [
        f"{winogrande.doc_to_choice(row)[1]} {winogrande.doc_to_target(row)}\n\n"
        for row in ROWS[:2]
    ]
    for row, shown in zip(scorer(ROWS[1:3], task=task), [solved[0], "".join(solved)], strict=True):
        ending = [f" {winogrande.doc_to_target(row)}"]
        alone = [scorer.score(shown + own, ending)[0] for own in winogrande.doc_to_choice(row)]
        assert [one["log_prob"] for one in row["scores"]] == near([one.log_prob for one in alone])


def test_a_sentence_needs_one_blank(scorer):
    rows = [ROWS[0] | {"sentence": text} for text in ("No blank", "_ and _ too", "A ___ too")]
    errors = [row["error"] for row in scorer(rows, task=ScoreTask(**OPTIONS))]
    assert errors == [*(f"bad blank: 'sentence' has {n}, and not one _" for n in (0, 2)), None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": None}, "--blank-column needs --context"),
        ({"context": CONTEXTS[:1]}, "twice or more"),
        ({"candidate": [" a", " b"]}, "exactly one --candidate"),
        ({"context": ["{a}", "{b}"], "candidate": [" c"]}, "no template has them"),
        ({"template": ""}, "--template cannot be used"),
        ({"prompt_column": "text"}, "--prompt-column cannot"),
        ({"top_k": 1}, "--top-k cannot"),
        ({"baseline": "blank"}, "--baseline cannot"),
        ({"gold_column": "answer", "gold_labels": "a,b,c"}, "3 values, but there are 2"),
    ],
)
def test_flags_that_would_mean_nothing_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        ScoreTask(**OPTIONS | options)
