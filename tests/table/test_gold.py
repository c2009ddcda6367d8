"""Gold is read one way for a whole input, and the same from any format."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import binomtest

from prefixscore import Scorer, UsageError
from prefixscore._labels.gold import readings
from prefixscore._labels.metrics import interval
from prefixscore.tasks import DecideTask, ScoreTask
from prefixscore.tasks._decide.fitting.encode import EncodeTask
from prefixscore.tasks._decide.fitting.labelling import settle
from tests.support import CASES

TOPICS = ["World", "Sports", "Business", "Science"]
TOPIC = {"id": "topic", "question": "Topic?", "options": TOPICS}
ASKED = ["--state-column", "text", "--questions-file", CASES / "faults/topics.json"]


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
        (0, [" Yes.", " No."], {"text": [1], "index": [0]}),
        (True, ["1", "0"], {"text": [0]}),
        ("positive", [" Negative", " Positive"], {"text": [1]}),
        (2, ["a", "b", "", ""], {"one-based": [1]}),
        ("C", ["x", "y", "x"], {"letter": [0, 2]}),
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


def metrics(folder):
    return json.loads((folder / "_summary.json").read_text())["metrics"]


def test_ambiguous_gold_is_scored_and_judged_only_once_a_flag_settles_it(score, tmp_path):
    flags = ["--template", "{left} = {right}?", "--candidate", " yes", "--candidate", " no"]
    job, out = [CASES / "faults/zero_one_gold.csv", *flags, "--gold-column=gold"], tmp_path / "out"
    run = score(*job)
    assert run.status == 0 and metrics(out) == {} and "%" not in run.out
    assert re.search("not known: .* as text and as index.*--gold-format.*--gold-labels", run.out)

    best = pq.read_table(out)["best"].to_pylist()
    right = sum(pick == gold for pick, gold in zip(best, [0, 1, 1], strict=True))
    for flag, expected in [
        ("--gold-labels=1,0", right),
        ("--gold-format=index", 3 - right),
        ("--gold-format=text", right),
    ]:
        assert re.search(
            rf"3 of these in an earlier run.*\({expected} of 3;", score(*job, flag).out, re.S
        )
        assert metrics(out)["accuracy"] == pytest.approx(expected / 3)
    assert "no row was judged" in score(*job, "--gold-format=letter").out
    assert "no column 'x.y[0]z'" in score(*job, "--gold-column", "x.y[0]z").err


def judged(task, rows):
    """The metrics of rows that hold their results already."""
    return task.metrics(task.tally(pa.Table.from_pylist(rows)))


@pytest.mark.parametrize(
    ("candidates", "golds", "picks", "options", "accuracy"),
    [
        (TOPICS, [1, 2], [0, 1], {}, None),
        (TOPICS, [1, 2], [0, 1], {"gold_format": "one-based"}, 1),
        (TOPICS, [1, 2], [3, 3], {}, None),  # the readings differ, though both give 0%
        (TOPICS, [1, 4], [0, 3], {}, 1),
        (TOPICS, ["A", 0], [0, 0], {}, None),
        (["no", "yes"], [0, 1], [0, 1], {}, 1),
        (["A", "B"], ["A", "B"], [0, 0], {}, 0.5),
        (["bad", "good"], [-1, 1], [0, 1], {"gold_labels": [-1, 1]}, 1),
        (["yes", "sure", "no"], [True, False], [1, 2], {"gold_labels": "1,1,0"}, 1),
        (["x", "y"], ["a,b", "c"], [0, 1], {"gold_labels": '"a,b",c'}, 1),
    ],
)
def test_score_and_decide_read_gold_alike(candidates, golds, picks, options, accuracy):
    rows = [
        {"gold": str(gold), "best": pick, "answers": [picking(pick, len(candidates))]}
        for gold, pick in zip(golds, picks, strict=True)
    ]
    questions = [TOPIC | {"options": candidates}]
    for task in (
        ScoreTask(candidates=candidates, gold_column="gold", **options),
        DecideTask(questions=questions, gold_column="gold", **options),
    ):
        assert judged(task, rows).get("accuracy") == accuracy


def picking(pick, keys):
    keys = range(keys) if isinstance(keys, int) else keys
    shares = [{"key": str(k), "probability": float(n == pick)} for n, k in enumerate(keys)]
    return {"distribution": shares}


@pytest.mark.parametrize("flags", [{}, {"gold_format": "one-based"}, {"gold_labels": "1,2,3,4"}])
def test_each_question_has_its_own_format(flags):
    keys = ["2", "3", "1"]
    questions = [
        TOPIC,
        {"id": "size", "type": "score", "question": "Size?", "levels": ["S", "M", "L"]},
        {"id": "late", "type": "boolean", "question": "Late?"},
        {"id": "team", "question": "Team?", "options": {"x": "sales", "a": "legal"}},
    ]
    golds = [(4, "S", 1, "a"), (1, "L", 0, "a")]
    picks = [(3, 0, 0, 1), (0, 2, 1, 1)]
    rows = [
        {
            "gold": dict(zip(["topic", "size", "late", "team"], gold, strict=True)),
            "answers": list(map(picking, pick, [4, 3, ["true", "false"], "xa"])),
        }
        for gold, pick in zip(golds, picks, strict=True)
    ]
    found = judged(DecideTask(questions=questions, gold_column="gold", **flags), rows)
    assert (found["accuracy"], found["judged"]) == (1, 8)

    keyed = DecideTask(
        questions=[TOPIC | {"options": dict(zip(keys, "xyz", strict=True))}], gold_column="gold"
    )
    assert judged(keyed, [{"gold": 2, "answers": [picking(0, keys)]}])["accuracy"] == 1


@pytest.mark.parametrize(
    ("kind", "options", "complaint"),
    [
        (ScoreTask, {"candidates": TOPICS}, "has 2 values, but there are 4 candidates"),
        (DecideTask, {"questions": [TOPIC]}, "no question has that many"),
        (ScoreTask, {"gold_format": "index"}, "not both"),
        (ScoreTask, {"gold_column": None}, "needs --gold-column"),
        (ScoreTask, {"gold_labels": "1 0"}, "with commas between"),
    ],
)
def test_labels_that_cannot_apply_are_refused(kind, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        kind(**{"gold_column": "gold", "gold_labels": "1,0"} | options)


@pytest.mark.parametrize("flags", [[], ["--gold-format=one-based"]])
def test_decide_reads_the_options_gold_from_one(flags, cli, tiny_model, tmp_path):
    source, out = CASES / "faults/one_based_topics.csv", tmp_path / "out"
    run = cli(
        "decide",
        source,
        out,
        "--model",
        tiny_model,
        "--no-ray",
        *ASKED,
        "--gold-column=gold",
        *flags,
    )
    picks = [answer["description"] for [answer] in pq.read_table(out)["answers"].to_pylist()]
    right = sum(map(str.__eq__, picks, ["Sports", "Business", "World", "Science"]))
    assert "reading their gold as one-based" in run.out and f"({right} of 4;" in run.out


def test_fit_refuses_ambiguous_gold_before_it_encodes(cli, tiny_model, tmp_path):
    source, head = tmp_path / "in.csv", tmp_path / "head"
    source.write_text("text,gold\n" + "".join(f"News {n},1\n" for n in range(12)))
    job = ["fit", source, head, "--model", tiny_model, "--no-ray", *ASKED, "--gold-column=gold"]
    run = cli(*job)
    assert run.status == 2 and "--gold-labels" in run.err and not head.exists()
    run = cli(*job, "--gold-format=letter")
    assert run.status == 2 and "nothing to fit on" in run.err and not head.exists()

    for name, meant in (("one-based", "World"), ("index", "Sports")):
        assert f"read as {name}\n" in cli(*job, f"--gold-format={name}").out
        questions = json.loads(ASKED[-1].read_text())
        [answer] = Scorer(tiny_model, head=head).decide("News 3", questions)
        assert answer["description"] == meant


@pytest.mark.parametrize(
    ("levels", "shift"), [(list("abcde"), 1), (list("abcde"), 0), ([1, 2, 3, 4, 5], 1)]
)
def test_levels_are_labelled_by_the_format_that_fits(levels, shift):
    question = {"type": "score", "question": "How good?", "levels": levels}
    rows = [{"state": str(n), "questions": [question | {"gold": n % 5 + shift}]} for n in range(10)]
    task, _ = settle([pa.Table.from_pylist(rows)], EncodeTask())
    golds = [task.gold_of(*task.labelled_questions(row)) for row in rows]
    assert [gold.index(1) for gold in golds] == list(range(5)) * 2


def test_questions_and_gold_as_pandas_writes_them():
    questions = "[{'question': 'Topic?', 'options': array(['a', 'b'], dtype=object)}]"
    rows = [{"questions": questions, "gold": "{0: 'b'}", "answers": [picking(1, 2)]}]
    assert judged(DecideTask(gold_column="gold"), rows)["accuracy"] == 1


def test_a_scale_of_eleven_numbers(scorer):
    [answer] = scorer.decide(
        "Late", [{"type": "score", "question": "How?", "levels": [*range(10), 10.0]}]
    )
    assert answer["legend"] == [str(n) for n in range(11)]


def test_many_twins_are_not_compared_with_every_other_candidate():
    compared = []

    class Text(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(self)
            return super().__eq__(other)

    assert readings("no", [Text("no")] * 200 + [Text("so")] * 200) == {"text": list(range(200))}
    assert len(compared) < 2000


def test_the_labels_of_a_lone_question_do_not_settle_a_tie_as_keys_would(scorer):
    task = DecideTask(question="Stars?", candidates=list("12345"), gold_column="g")
    rows = pa.table({"state": ["a", "b"], "g": [1, 4]})
    verdict = task.verdict(task.tally(scorer(rows, task=task)))
    assert list(verdict.doubts.values()) == [["text", "index"]]
