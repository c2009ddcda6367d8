"""--top-logprobs and --baseline."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from prefixscore import Scorer
from prefixscore.tasks import ScoreTask
from tests.support import TEXT, near, save_model, tiny_module

LABELS = [f" {a} {b}" for a in TEXT.split()[:6] for b in TEXT.split()[6:12]]


@pytest.mark.parametrize(
    "options", [{}, {"sharing": "off"}, {"sharing": "off", "max_batch_tokens": 1}]
)
@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_the_likeliest_tokens_are_the_eager_ones(kind, options, tmp_path):
    module = tiny_module(kind, vocab_size=5000, num_key_value_heads=None)
    scorer, path = Scorer(save_model(tmp_path, module), **options), [5, 6, 7, 8, 9]
    expected = module(torch.tensor([path])).logits[0, 1:-1].log_softmax(-1).topk(4)
    for top_k in (None, 1):
        scores = scorer.score(path[:2], [path[2:], [7] * 20], top_logprobs=4, top_k=top_k)
        tops = [token.top_logprobs for token in scores[0].tokens]
        assert [[t.token_id for t in top] for top in tops] == expected.indices.tolist()
        assert np.array([[t.log_prob for t in top] for top in tops]) == near(
            expected.values.detach().numpy()
        )


def test_the_likeliest_tokens_in_a_table(tiny_model):
    table = pa.table({"prompt": ["The parcel"], "candidates": [[" is", ""]]})
    [[score, empty]] = Scorer(tiny_model, task=ScoreTask(top_logprobs=320))(table)[
        "scores"
    ].to_pylist()
    [token] = score["tokens"]
    top = token.pop("top_logprobs")
    assert token | {"log_prob": near(token["log_prob"])} in top and empty["tokens"] == []
    assert np.exp([entry["log_prob"] for entry in top]).sum() == near(1)


@pytest.mark.parametrize("top_k", [None, 1, 3])
def test_a_baseline_is_subtracted_and_computed_once(top_k, tiny_model, scorer):
    task = ScoreTask(
        template="Message: {text}\nIntent:", candidates=LABELS, baseline="N/A:", top_k=top_k
    )
    with_baseline, texts = Scorer(tiny_model, task=task), ["late", "a refund", "football"]
    rows = [with_baseline(pa.table({"text": [text]})).to_pylist()[0] for text in texts]
    before = scorer.stats.path_tokens
    baseline = np.array([score.log_prob for score in scorer.score("N/A:", LABELS)])
    for text, row in zip(texts, rows, strict=True):
        own = np.array(
            [score.log_prob for score in scorer.score(f"Message: {text}\nIntent:", LABELS)]
        )
        kept = np.argsort(baseline - own)[:top_k]
        assert row["best"] == kept[0]
        assert [score["baseline_log_prob"] for score in row["scores"]] == near(baseline.tolist())
        assert [row["scores"][index]["log_prob"] for index in kept] == near(own[kept].tolist())
        expected = torch.tensor((own - baseline)[kept]).softmax(0).tolist()
        assert [row["scores"][index]["probability"] for index in kept] == (
            [None] * top_k if top_k else near(expected)
        )
    assert with_baseline.stats.path_tokens == scorer.stats.path_tokens - before


def test_a_baseline_from_columns_and_from_python(tiny_model, scorer):
    table = pa.table({"prompt": ["The parcel is"], "other": ["{It} is"], "candidates": [LABELS]})
    [row] = Scorer(tiny_model, task=ScoreTask(baseline="{other}"))(table).to_pylist()
    expected = [score.log_prob for score in scorer.score("{It} is", LABELS)]
    assert [score["baseline_log_prob"] for score in row["scores"]] == near(expected)
    assert scorer.score("The parcel is", LABELS, baseline="{It} is").best == row["best"]
