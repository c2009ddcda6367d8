"""Gold is read one way for a whole input, and the same from any format."""

import json
import re

import pandas as pd
import pyarrow.parquet as pq
import pytest
from scipy.stats import binomtest

from prefixscore._table.gold import interval, readings
from tests.support import CASES


@pytest.mark.parametrize(
    ("gold", "candidates", "expected"),
    [
        (1, ["a", "b"], {"index": [1], "one-based": [0]}),
        ("2.0", [" 2", "b"], {"text": [0], "one-based": [1]}),
        (1.5, ["1.50", "2"], {"text": [0]}),
        ("007", ["7", "007"], {"text": [1]}),
        ("(b)", ["a", "x"], {"letter": [1]}),
        ("B", [" B", " A"], {"text": [0], "letter": [1]}),
        (True, [" yes", " no"], {"text": [0]}),
        ("False", ["bad", "good"], {"index": [0]}),
        ([0, 1, 1], ["a", "b", "c"], {"flags": [1, 2]}),
        ("[False  True]", ["a", "b"], {"flags": [1]}),
        ([0, 1], ["a", "b", "c"], {}),
        (-1, ["a", "b"], {}),
        (None, ["None", ""], {}),
    ],
)
def test_readings(gold, candidates, expected):
    assert readings(gold, candidates) == expected


@pytest.mark.parametrize(("right", "judged"), [(0, 4), (3, 4), (500, 1000), (7, 7)])
def test_the_interval_is_wilsons(right, judged):
    expected = binomtest(right, judged).proportion_ci(method="wilson")
    assert interval(right, judged) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("name", "flags", "golds", "read_as"),
    [
        ("one_based.csv", "--gold-column gold", [[0], [1], [0]], "one-based"),
        ("stars.csv", "--gold-column gold", [[0], [1], [2], [3], [4]], "text"),
        ("stars.parquet", "--gold-column gold", [[0], [1], [2], [3], [4]], "text"),
        (
            "nested_choices.jsonl",
            "--prompt-column question --candidates-column choices.text --gold-column answerKey",
            [[0], [1], [0]],
            "letter",
        ),
        (
            "flagged.jsonl",
            "--prompt-column question --candidates-column targets.choices "
            "--gold-column targets.labels",
            [[0], [1, 2], [2]],
            "flags",
        ),
        (
            "two_columns.jsonl",
            "--prompt-column goal --candidate {sol1} --candidate {sol2} --gold-column label",
            [[0]] * 3,
            "index",
        ),
    ],
)
def test_cases(name, flags, golds, read_as, score, tmp_path):
    run = score(CASES / "inputs" / name, *flags.split())
    best = pq.read_table(tmp_path / "out")["best"].to_pylist()
    right = sum(pick in gold for pick, gold in zip(best, golds, strict=True))
    assert re.search(rf"\({right} of {len(golds)};.* as {read_as}\n", run.out), run.out


def test_a_doubt_between_text_and_index_gives_both_and_no_gold_is_said(score, scorer, tmp_path):
    best = scorer.score("Stars:", ["1", "0"]).best
    frame = pd.DataFrame(
        {"prompt": ["Stars:"], "candidates": [["1", "0"]], "Label": [best], "x": ["?"]}
    )
    frame.to_parquet(source := tmp_path / "in.parquet")
    assert score(source).status == 0
    both = score(source, "--gold-column", "label").out
    assert re.search(r"Accuracy +0.0% .* as text\nOr +100.0% .* as index.*--gold-format", both)
    chosen = score(source, "--gold-column", "label", "--gold-format", "index").out
    assert "100.0%" in chosen and "\nOr" not in chosen
    assert re.search("Accuracy +no row was judged", score(source, "--gold-column", "x").out)
    assert "no column 'x.y[0]z'" in score(source, "--gold-column", "x.y[0]z").err


@pytest.mark.parametrize(
    ("levels", "shift", "read_as"),
    [(list("abcde"), 1, "one-based"), (list("abcde"), 0, "index"), ([1, 2, 3, 4, 5], 1, "text")],
)
def test_levels_gold_in_decide_and_fit(levels, shift, read_as, cli, tiny_model, tmp_path):
    question = {"type": "score", "question": "How good?", "levels": levels}
    rows = [
        {"state": f"Review {n}", "questions": [question | {"gold": n % 5 + shift}]}
        for n in range(20)
    ]
    (source := tmp_path / "in.json").write_text(json.dumps(rows))
    run = cli("decide", source, tmp_path / "out", "--model", tiny_model, "--no-ray")
    answers = pq.read_table(tmp_path / "out")["answers"].to_pylist()
    right = sum(answer["level"] == n % 5 for n, [answer] in enumerate(answers))
    assert f"reading levels as {read_as}\n" in run.out and f"({right} of 20;" in run.out

    from prefixscore.tasks._decide.fitting.encode import EncodeTask
    from prefixscore.tasks._decide.fitting.examples import read_examples

    run = cli("fit", source, tmp_path / "head", "--model", tiny_model, "--no-ray")
    examples, _ = read_examples([pq.read_table(tmp_path / "head/vectors")], EncodeTask())
    assert f"gold is read as {read_as}\n" in run.out
    assert [int(example.gold.argmax()) for example in examples] == [n % 5 for n in range(20)]


def test_a_scale_of_eleven_numbers(scorer):
    [answer] = scorer.decide(
        "Late", [{"type": "score", "question": "How?", "levels": [*range(10), 10.0]}]
    )
    assert answer["legend"] == [str(n) for n in range(11)]
