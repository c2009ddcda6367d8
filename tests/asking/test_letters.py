"""Lettered options and their rotations."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from prefixscore import RowError, Scorer, UsageError
from prefixscore.tasks import DecideTask, ScoreTask
from tests.support import near
from tests.tasks.support import read_output, write_rows

OPTIONS = ["billing", "delivery", "the account"]
PROMPT = "Which team?\n{options}\nAnswer:"


def by_order(forward, prompt, options, shifts):
    """[orders, options]: the total of the letter that each option has in each order."""
    found = []
    for shift in shifts:
        shown = options[shift:] + options[:shift]
        lines = "\n".join(f"{letter}. {text}" for letter, text in zip("ABCD", shown, strict=False))
        letters = [f" {'ABCD'[shown.index(text)]}" for text in options]
        found.append(forward(prompt.replace("{options}", lines), letters)[0])
    return np.array(found)


@pytest.mark.parametrize(
    ("rotations", "shifts"), [(None, [0]), (2, [0, 2]), (9, range(4)), ("all", range(4))]
)
def test_an_option_gets_the_mean_of_its_letters(scorer, forward, rotations, shifts):
    options = [*OPTIONS, "none"]
    scores = scorer.score(PROMPT, options, letters=True, rotations=rotations)
    totals = by_order(forward, PROMPT, options, shifts)
    assert [score.log_prob for score in scores] == near(totals.mean(0).tolist())
    assert scores.best == totals.mean(0).argmax()
    agreeing = np.mean(totals.argmax(1) == scores.best) if rotations else None
    assert scores.consistency == agreeing


def test_each_order_has_its_own_blank_baseline(scorer, forward):
    task = ScoreTask(template="{text} " + PROMPT, letters=True, rotations="all", baseline="blank")
    pair, row = scorer(
        [{"text": "Hi.", "candidates": OPTIONS[:2]}, {"text": "Late.", "candidates": OPTIONS}],
        task=task,
    )
    own, blank = (by_order(forward, f"{t} {PROMPT}", OPTIONS, range(3)) for t in ("Late.", "N/A"))
    assert [score["baseline_log_prob"] for score in row["scores"]] == near(blank.mean(0).tolist())
    best = (own - blank).mean(0).argmax()
    assert row["best_candidate"] == OPTIONS[best]
    assert row["consistency"] == np.mean((own - blank).argmax(1) == best)
    assert len(pair["scores"]) == 2


def test_rotating_the_options_changes_no_probability(scorer, plain):
    def shares(options):
        asked = {"letters": True, "rotations": "all"}
        examples = [
            {"prompt": "Who?\n{options}\nAnswer:", "candidates": OPTIONS, "gold": "billing"}
        ]
        scores = scorer.score(PROMPT, options, examples=examples, **asked)
        question = {"question": "Who?", "options": options}
        answers = (one.decide("Late.", [question], **asked)[0] for one in (scorer, plain))
        rows = [[s.probability for s in scores], *([*a["distribution"].values()] for a in answers)]
        return np.array(rows)[:, np.argsort(options)]

    expected = shares(OPTIONS)
    assert expected.std() > 0.01
    for shift in (1, 2):
        assert shares(OPTIONS[shift:] + OPTIONS[:shift]) == pytest.approx(expected, abs=1e-4)


def test_the_examples_and_the_question_are_computed_once_for_all_rotations(tiny_model):
    fresh, examples = (
        Scorer(tiny_model, prefix_cache_mb=0),
        [{"text": "~" * 150, "gold": "billing"}],
    )
    task = ScoreTask(
        template="{text}\n{options}\n",
        candidates=OPTIONS,
        examples=examples,
        gold_column="gold",
        letters=True,
        rotations="all",
    )
    [request] = fresh.prepare(task, [{"text": "^" * 150}])
    stems = [fan.stem.tolist() for fan in request.fans]
    fresh.run(task, [request])
    distinct = {tuple(stem[: n + 1]) for stem in stems for n in range(len(stem))}
    assert len(stems) == 3 and min(map(len, stems)) > 300
    assert fresh.stats.computed_tokens == len(distinct) < 400


def test_a_blank_option_gets_no_letter_and_a_bracket_no_space(scorer, forward):
    scores = scorer.score("{options}\n(", [" yes", "", " no"], letters=True)
    first, second = forward("A. yes\nB. no\n(", ["A", "B"])[0]
    assert [score.log_prob for score in scores] == [near(first), None, near(second)]


def test_levels_keep_their_order_and_a_template_places_the_fields(plain, forward):
    template = "{question} {state}\n{options}\nPick:"
    questions = [
        {"type": "score", "question": "How bad?", "levels": OPTIONS},
        {"type": "boolean", "question": "Late?"},
    ]
    asked = {"template": template, "letters": True, "rotations": "all", "baseline": "none"}
    level, late = plain.decide("It is.", questions, **asked)
    for answer, text, options, shifts in (
        (level, "How bad?", OPTIONS, [0]),
        (late, "Late?", ["Yes", "No"], [0, 1]),
    ):
        totals = by_order(forward, f"{text} It is.\n{{options}}\nPick:", options, shifts).mean(0)
        expected = totals - np.logaddexp.reduce(totals)
        assert np.log([*answer["distribution"].values()]) == pytest.approx(expected, abs=1e-3)
    assert "consistency" not in level and late["consistency"] in (0.5, 1)


MANY = [f"label {n}" for n in range(27)]


@pytest.mark.parametrize(
    ("task", "options", "complaint"),
    [
        (ScoreTask, {"rotations": 2}, "--rotations needs --letters"),
        (ScoreTask, {"letters": True, "rotations": "0"}, "all or a number"),
        (ScoreTask, {"letters": True, "template": "{text}"}, "needs {options}"),
        (ScoreTask, {"letters": True, "candidates": MANY}, "there are 27"),
        (ScoreTask, {"letters": True, "candidate": ["{a}"] * 27}, "there are 27"),
        (ScoreTask, {"letters": True, "normalize": "char"}, "--normalize"),
        (ScoreTask, {"letters": True, "rotations": 2, "top_k": 1}, "--top-k cannot"),
        (ScoreTask, {"letters": True, "baseline": "blank"}, "needs a template"),
        (DecideTask, {"letters": True, "question": "Q?", "candidates": MANY}, "there are 27"),
        (DecideTask, {"letters": True, "template": "{state}{question}"}, "no {options}"),
        (DecideTask, {"letters": True, "list_options": True}, "--list-options cannot"),
        (DecideTask, {"template": "{text}{question}"}, "has {text}"),
    ],
)
def test_flags_that_cannot_work_are_refused_at_once(task, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        task(**options)


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [(PROMPT, MANY, "too many options"), ("Who?", OPTIONS, "{options}"), ([1], [[2]], "not text")],
)
def test_a_row_that_cannot_be_lettered_fails(scorer, prompt, options, complaint):
    with pytest.raises(RowError, match=complaint):
        scorer.score(prompt, options, letters=True)


def test_a_pairwise_judge_sees_both_orders_with_one_command(score, forward, tmp_path):
    """The columns are those of the Chatbot Arena's preference data."""
    rows = [
        {"prompt": "Is it late?", "response_a": "yes", "response_b": "no", "winner": "model_a"},
        {"prompt": "Which team?", "response_a": "12", "response_b": "billing", "winner": "model_b"},
        {"prompt": "Hello", "response_a": "Hi", "response_b": "Hi!", "winner": "tie"},
    ]
    done = score(
        write_rows(tmp_path / "battles.jsonl", rows),
        *("--template", r"{prompt}\n{options}\nBetter:", "--letters", "--rotations", "all"),
        *("--candidate", "{response_a}", "--candidate", "{response_b}"),
        *("--gold-column", "winner", "--gold-labels", "model_a,model_b"),
    )
    found, right = read_output(tmp_path / "out"), 0
    for row in found:
        replies = [row["response_a"], row["response_b"]]
        totals = by_order(forward, row["prompt"] + "\n{options}\nBetter:", replies, [0, 1])
        assert [score["log_prob"] for score in row["scores"]] == near(totals.mean(0).tolist())
        right += row["winner"] == f"model_{'ab'[totals.mean(0).argmax()]}"
    metrics = json.loads((tmp_path / "out" / "_summary.json").read_text())["metrics"]
    assert (metrics["judged"], metrics["accuracy"]) == (2, right / 2)
    assert metrics["consistency"] == near(np.mean([row["consistency"] for row in found]))
    assert "Consistency" in done.out


def test_decide_gives_consistency_for_each_answer_each_row_and_the_job(cli, tiny_model, tmp_path):
    questions = [{"question": "Who?", "options": OPTIONS}, {"type": "boolean", "question": "Late?"}]
    rows = write_rows(tmp_path / "in.jsonl", [{"state": s, "questions": questions} for s in "ab"])
    flags = "--model", tiny_model, "--no-ray", "--letters", "--rotations", "all"
    assert cli("decide", rows, tmp_path / "out", *flags).status == 0
    found = pq.read_table(tmp_path / "out").to_pylist()
    for row in found:
        assert row["consistency"] == near(np.mean([a["consistency"] for a in row["answers"]]))
    metrics = json.loads((tmp_path / "out" / "_summary.json").read_text())["metrics"]
    assert metrics["consistency"] == near(np.mean([row["consistency"] for row in found]))
    assert cli("report", tmp_path / "out").status == 0


def test_options_are_not_pasted_into_messages_that_are_written_out(scorer):
    row = {"prompt": '[{"role": "user", "content": "{options}"}]', "candidates": [r"\frac", "b"]}
    [found] = scorer([row], task=ScoreTask(chat=True, letters=True))
    assert found["error"] == "bad prompt: with --letters, it must be text"
