import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefixscore import RowError, Scorer
from tests.batch.jobs import log_probs
from tests.support import (
    eager_log_probs,
    near,
    save_model,
    tiny_module,
)

TEXTS = st.lists(st.sampled_from([" the", " par", "cel", " ", "é"]), max_size=4).map("".join)
CANDIDATES = st.lists(TEXTS.filter(bool), min_size=1, max_size=6)


@given(st.lists(st.tuples(TEXTS, CANDIDATES), min_size=1, max_size=4))
def test_results_do_not_depend_on_the_batch_or_on_order(scorer, rows):
    table = pa.Table.from_pylist([{"prompt": p, "candidates": c} for p, c in rows])
    alone = [s.log_prob for p, c in rows for s in reversed(scorer.score(p, c[::-1]))]
    assert log_probs(scorer(table)) == near(alone)


@given(TEXTS, CANDIDATES, st.integers(1, 4))
def test_top_k_keeps_the_best_of_a_full_run(scorer, prompt, candidates, k):
    full, top = scorer.score(prompt, candidates), scorer.score(prompt, candidates, top_k=k)
    kept = sorted(range(len(full)), key=lambda index: -full[index].probability)[:k]
    assert top.best == full.best
    for index, (ours, theirs) in enumerate(zip(top, full, strict=True)):
        expected = theirs.log_prob if index in kept else None
        assert (ours.log_prob, ours.probability) == (near(expected), None)
        assert ours.num_tokens == theirs.num_tokens


@pytest.mark.parametrize("normalize", ["token", "char"])
def test_normalize_changes_only_the_ranking(scorer, normalize):
    candidates = [" no", " the customer would like a refund"]
    plain, scores = (scorer.score("Say", candidates, normalize=n) for n in (None, normalize))
    sizes = [s.num_tokens for s in plain] if normalize == "token" else [2, 32]
    ranks = torch.tensor([s.log_prob / size for s, size in zip(plain, sizes, strict=True)])
    assert [s.probability for s in scores] == near(ranks.softmax(0).tolist())
    assert [s.log_prob for s in scores] == near([s.log_prob for s in plain])


def test_token_ids_are_joined_as_they_are(scorer):
    expected = sum(eager_log_probs(tiny_module(), [5, 6, 7, 8], 2))
    table = pa.table({"prompt": [[5, 6], [5, 9999]], "candidates": [[[7, 8]], [[7]]]})
    assert scorer.score([5, 6], [[7, 8]])[0].log_prob == near(expected)
    assert log_probs(scorer(table)) == near([expected])
    assert "id 9999 is outside" in scorer(table)["error"][1].as_py()


def test_truncation_is_asked_for_cuts_once_and_keeps_bos(scorer):
    prompt, candidates = [0, *range(10, 310), *range(10, 310)], [[7], [7, 8, 9]]
    with pytest.raises(RowError, match="604 tokens, but the model's context is 512"):
        scorer.score(prompt, candidates)
    cut = scorer.score(prompt, candidates, truncate="left")
    expected = scorer.score([0, *prompt[93:]], candidates)
    assert [s.log_prob for s in cut] == near([s.log_prob for s in expected])
    assert cut.warnings == ["truncated: 92 tokens were cut from the start of the prompt"]
    with pytest.raises(RowError, match="would not be enough"):
        scorer.score([5], [[7] * 512], truncate="left")


def test_a_candidate_that_is_too_long_is_named(scorer):
    with pytest.raises(RowError, match=r"context is 512 \(candidate 2\)$"):
        scorer.score([5], [[], [6], [7] * 512])
    with pytest.raises(RowError, match="too long: candidate 1 has"):
        scorer.score("a", ["b", "~" * 200_000])


def test_a_token_across_the_join_gives_a_warning(scorer):
    assert scorer.score("I play th", ["e", " games"]).warnings[0].startswith("starts differ")
    assert scorer.score("I play", [" football", " games"]).warnings == []


@pytest.mark.parametrize(
    ("prompt", "candidates"),
    [
        ("a", "abc"),
        ("a", [1.5]),
        ("a", [[1]]),
        ([1], ["a"]),
        ([-1], [[1]]),
        (7, ["a"]),
        ("\ud800", ["a"]),
    ],
)
def test_a_row_of_the_wrong_types_is_a_row_error(scorer, prompt, candidates):
    with pytest.raises(RowError):
        scorer.score(prompt, candidates)


def test_a_non_finite_score_is_its_rows_error(tmp_path):
    scorer = Scorer(save_model(tmp_path, tiny_module()))
    scorer._model.engine.backbone.body.embed_tokens.weight.data[4] = torch.inf
    table = scorer(pa.table({"prompt": [[3, 4], [3, 5]], "candidates": [[[6]], [[6]]]}))
    assert table["error"][0].as_py().startswith("non-finite score")
    assert log_probs(table) == near(eager_log_probs(tiny_module(), [3, 5, 6], 2))
