"""Blank options, nested candidates, and a candidate's own characters."""

import csv

import numpy as np
import pytest

from prefixscore import RowError, Scorer, UsageError
from prefixscore.tasks import DecideTask, ScoreTask
from tests.support import CASES, near, read_cases, save_model, tiny_module

QUESTION = "Question: {question}\nAnswer:"


def test_a_blank_column_is_never_the_best_option(smollm):
    with (CASES / "faults/blank_options.csv").open() as file:
        rows = list(csv.DictReader(file))
    task = ScoreTask(template=QUESTION, candidate=[" {A}", " {B}", " {C}", " {D}"])
    found = smollm(rows, task=task)
    assert ["ABCD"[row["best"]] for row in found] == [row["answer"] for row in rows]
    assert [score["num_tokens"] for score in found[0]["scores"][2:]] == [0, 0]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ({"candidates": ["no", "", None, float("nan")]}, {}),
        ({"candidates": "['no', '', None, nan]"}, {"normalize": "char"}),
        ({"candidates": '["no", "", null, null]'}, {"chat": True, "end_turn": True}),
        ({"a": "no", "b": " ", "c": None}, {"candidate": ["{a}", "B. {b}", "{c}", "{b}{c}"]}),
    ],
)
def test_a_blank_option_has_no_tokens_whatever_is_around_it(scorer, cells, options):
    task = ScoreTask(candidate_prefix=" ", candidate_suffix="\n", **options)
    [row] = scorer([{"prompt": "Late?", **cells}], task=task)
    assert [score["probability"] for score in row["scores"]] == [1, 0, 0, 0]
    assert [score["log_prob"] for score in row["scores"][1:]] == [None] * 3


def test_blank_token_ids_and_a_row_of_blanks(scorer):
    assert [score.num_tokens for score in scorer.score([5], [None, [6], []])] == [0, 1, 0]
    with pytest.raises(RowError, match="no candidate has any tokens"):
        scorer.score("Late?", [None, ""])


def test_normalizing_by_characters_picks_what_lm_eval_picks(smollm):
    rows = read_cases("faults/char_norm.jsonl")
    task = ScoreTask(
        template=QUESTION, candidates_column="choices", candidate_prefix=" ", normalize="char"
    )
    found = smollm(rows, task=task)
    assert sum(row["best"] == row["gold"] for row in found) == 1
    for row in found:
        sizes = [len(choice) for choice in row["choices"]]
        assert row["best"] == np.argmax(np.divide([s["log_prob"] for s in row["scores"]], sizes))


def test_a_suffix_and_an_end_of_turn_are_not_a_candidates_characters(scorer):
    task = ScoreTask(chat=True, end_turn=True, candidate_suffix="!!", normalize="char")
    [row] = scorer([{"prompt": "Late?", "candidates": [" no ", "a refund", "\n"]}], task=task)
    weights = np.exp(np.divide([score["log_prob"] for score in row["scores"]], [2, 8, 1]))
    assert [s["probability"] for s in row["scores"]] == near((weights / weights.sum()).tolist())


@pytest.mark.parametrize("top_k", [None, 1])
def test_a_whole_reply_beats_its_first_word(smollm_instruct, top_k):
    replies = ["The", "The capital of France is Paris.", "Rome", "I do not know."]
    scores = smollm_instruct.score(
        "What is the capital of France?", replies, chat=True, top_k=top_k
    )
    assert scores.best == 1


@pytest.fixture(scope="module")
def sure(tmp_path_factory):
    """A model that puts most of its probability on one token, so that nesting changes ranks."""
    module = tiny_module()
    module.lm_head.weight.data *= 8
    return Scorer(save_model(tmp_path_factory.mktemp("sure"), module))


def nested_paths(scorer, prompt):
    """The greedy path's starts, one of them twice, with a rival at each step and long others."""
    path, paths = [], []
    for _ in range(3):
        [token] = scorer.score(prompt + path, [[1]], top_logprobs=2)[0].tokens
        first, second = (rival.token_id for rival in token.top_logprobs)
        paths += [[*path, second], [*path, first]]
        path.append(first)
    return [*paths, paths[3], *([token] * 6 for token in range(300, 310))]


@pytest.mark.parametrize("prompt", [[5, 6], [7], [8, 9, 10]])
def test_the_shorter_candidate_keeps_what_no_longer_one_takes(sure, prompt):
    paths = nested_paths(sure, prompt)
    scores = sure.score(prompt, paths)
    whole = np.exp([score.log_prob for score in scores])
    kept = whole.copy()
    kept[1] -= whole[2] + whole[3]
    kept[[3, 6]] -= whole[4] + whole[5]
    assert [score.probability for score in scores] == near((kept / kept.sum()).tolist())
    assert scores.best == kept.argmax()

    for k in (1, 2, 5):
        top = sure.score(prompt, paths, top_k=k)
        expected = sorted(np.argsort(-kept, kind="stable")[:k])
        assert [index for index, own in enumerate(top) if own.log_prob is not None] == expected
        assert top.best == scores.best and {own.probability for own in top} == {None}

    weights = np.exp([score.length_normalized_log_prob for score in scores])
    normalized = [score.probability for score in sure.score(prompt, paths, normalize="token")]
    assert normalized == near((weights / weights.sum()).tolist())


def test_a_baseline_compares_nested_totals_as_they_are(scorer):
    scores = scorer.score("The parcel", [" is", " is late"], baseline="N/A")
    weights = np.exp([score.log_prob - score.baseline_log_prob for score in scores])
    assert [score.probability for score in scores] == near((weights / weights.sum()).tolist())


@pytest.mark.parametrize(
    "task",
    [
        ScoreTask(template="{text}", prompt_column="other"),
        ScoreTask(candidates=["a"], candidates_column="other"),
        DecideTask(questions=[{"question": "A?", "type": "boolean"}], questions_column="other"),
    ],
)
def test_a_column_that_would_be_ignored_is_refused(scorer, task):
    with pytest.raises(UsageError, match="not both"):
        scorer([{"text": "a", "other": "b"}], task=task)
