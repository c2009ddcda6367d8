import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sentence_transformers import CrossEncoder
from sklearn.metrics import ndcg_score

from prefixscore import RowError, Scorer, UsageError
from prefixscore.tasks import RerankTask
from tests.support import TEXT, near, save_model, tiny_module, tiny_tokenizer
from tests.tasks.test_pairs import classifier

QUERY = "Which team should answer the message?"
DOCUMENTS = ["It is about billing", "I play football", "", "The parcel is late. " * 4, "é"]
FLAT = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<verdict>"
STRUCTURED = FLAT.replace("m.content", "m.content[0].text")


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, template
    return tokenizer


@pytest.mark.parametrize("template", [None, FLAT, STRUCTURED])
@pytest.mark.parametrize("kind", ["classifier", "saved classifier", "yes or no", "yes alone"])
def test_rerankers_give_what_cross_encoder_predicts(kind, template, tmp_path):
    module = (classifier if "classifier" in kind else tiny_module)(vocab_size=330)
    model = save_model(tmp_path / "model", module, tokenizer_with(template))
    if kind != "classifier":
        activation = torch.nn.Sigmoid() if kind == "yes or no" else torch.nn.Identity()
        prompts = {"prompts": {"find": "Find the team. "}, "default_prompt_name": "find"}
        encoder = CrossEncoder(model, activation_fn=activation, **prompts)
        if kind == "yes alone":
            encoder[1].false_token_id = None
        encoder.save_pretrained(model := str(tmp_path / "saved"), create_model_card=False)
    theirs, scorer = CrossEncoder(model), Scorer(model, prefix_cache_mb=0)
    pairs = [(QUERY, document) for document in DOCUMENTS]
    assert scorer.rerank(QUERY, DOCUMENTS) == near(theirs.predict(pairs).tolist())
    assert scorer.stats.computed_tokens < 0.6 * scorer.stats.path_tokens
    expected = theirs.predict(pairs, prompt="Other: ").tolist()
    assert scorer.rerank(QUERY, DOCUMENTS, instruction="Other: ") == near(expected)


@pytest.mark.parametrize(
    ("options", "prompt", "space"),
    [
        ({}, "Say whether the document answers the query.\n\nQuery: {}\n\nDocument: {}\n\n"
         "Does the document answer the query, yes or no?\nAnswer:", " "),
        ({"template": r"{query} | {document}\n"}, "{} | {}\n", ""),
        ({"template": "{query}{document}", "chat": True}, "user: {}{}<|end|>\nassistant: ", ""),
    ],
)  # fmt: skip
def test_a_plain_model_gives_yes_against_no(options, prompt, space, scorer):
    answers = [f"{space}yes", f"{space}no"]
    expected = [scorer.score(prompt.format(QUERY, d), answers)[0].probability for d in DOCUMENTS]
    assert scorer.rerank(QUERY, DOCUMENTS, **options) == pytest.approx(expected, rel=1e-3)


def test_a_long_document_is_an_error_or_loses_its_end(tmp_path):
    module = classifier(vocab_size=330, max_position_embeddings=64)
    model = save_model(tmp_path, module, tokenizer_with(None))
    scorer, long = Scorer(model, task=RerankTask(truncate="right")), [TEXT * 2, "late", TEXT * 2000]
    [row] = scorer(pa.table({"query": [QUERY], "documents": [long]})).to_pylist()
    expected = CrossEncoder(model, max_length=64).predict([(QUERY, text[:900]) for text in long])
    assert row["relevance"] == near(expected.tolist())
    assert row["warnings"] == ["truncated: the end was cut from document 0, 2"]
    with pytest.raises(RowError, match=r"too long: with document 0 .* context is 64"):
        scorer.rerank(QUERY, long, truncate=None)
    with pytest.raises(RowError, match="too long"):
        scorer.rerank(TEXT * 2, long)
    with pytest.raises(UsageError, match="needs both"):
        RerankTask(template="{query}")


def test_the_command_gives_ndcg_and_mrr(cli, tiny_model, tmp_path):
    documents, draw = [f"Day {n}" for n in range(14)], np.random.default_rng(0)
    grades = [*draw.integers(0, 3, (3, 14)).tolist(), [int(n == 4) for n in range(14)]]
    golds = [grades[0], json.dumps(grades[1]), str(np.array(grades[2], float)), 4, None, 15]
    rows = [{"query": f"Q{n}", "documents": documents, "gold": g} for n, g in enumerate(golds)]
    (tmp_path / "in.json").write_text(json.dumps([*rows, {"query": "a", "documents": []}]))
    flags = "--model", tiny_model, "--no-ray", "--gold-column=gold"
    run = cli("rerank", tmp_path / "in.json", tmp_path / "out", *flags)
    *found, failed = pq.read_table(tmp_path / "out").to_pylist()
    relevance = np.array([row["relevance"] for row in found[:4]])
    assert [row["ranking"] for row in found[:4]] == np.argsort(-relevance).tolist()
    firsts = np.take_along_axis(np.array(grades), np.argsort(-relevance), 1).astype(bool).argmax(1)
    assert f"{ndcg_score(grades, relevance, k=10):.4f} over 4 queries" in run.out
    assert f"{(1 / (firsts + 1)).mean():.4f}\n" in run.out and "2 where 'gold'" in run.out
    assert failed["error"] == "no documents"


@pytest.mark.parametrize(
    ("golds", "judged"), [([1, 2], None), ([0, 1, 2], 2), (["[True, False]", "[ True False]"], 2)]
)
def test_gold_that_counts_from_one_gives_no_figure(golds, judged, cli, tiny_model, tmp_path):
    rows = [{"query": "Q", "documents": ["a", "b"], "gold": gold} for gold in golds]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    flags = "--model", tiny_model, "--no-ray", "--gold-column=gold"
    run = cli("rerank", tmp_path / "in.json", tmp_path / "out", *flags)
    assert ("seems to count from 1" in run.out) == (not judged)
    found = json.loads(cli("report", tmp_path / "out", "--json", "--by=gold").out)
    assert found["metrics"].get("judged") == judged
    assert any(group["metrics"] for group in found["groups"].values()) == bool(judged)
