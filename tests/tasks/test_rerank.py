import json
from itertools import permutations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sentence_transformers import CrossEncoder
from sklearn.metrics import ndcg_score

from prefixscore import RowError, Scorer, UsageError
from prefixscore._labels.ranking import figures_of
from prefixscore.tasks import RerankTask
from tests.support import CASES, TEXT, near, save_model, tiny_module, tiny_tokenizer
from tests.tasks.test_pairs import classifier

QUERY = "Which team should answer the message?"
DOCUMENTS = ["It is about billing", "I play football", "", "The parcel is late. " * 4, "é"]
FLAT = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<verdict>"
STRUCTURED = FLAT.replace("m.content", "m.content[0].text")
BY_ROLE = (
    "{% for role in ['query', 'document'] %}"
    "[{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}]"
    "{% endfor %}{% if add_generation_prompt %}!{% endif %}?"
)
BY_PLACE = "Query: {{ messages[-2].content }} Document: {{ messages[-1].content }} Fits?"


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
    ("build", "template", "settings"),
    [
        (classifier, None, {"max_length": 32}),
        (tiny_module, FLAT, {"max_length": 48}),
        (tiny_module, None, {"max_length": 32, "processor_kwargs": {"truncation_side": "left"}}),
        (classifier, BY_ROLE, {"processing": {"text": {"max_length": 48}}}),
    ],
)
def test_a_saved_length_cuts_as_cross_encoder_does(build, template, settings, tmp_path):
    model = save_model(tmp_path / "model", build(vocab_size=330), tokenizer_with(template))
    encoder = CrossEncoder(model, **{k: v for k, v in settings.items() if k != "processing"})
    encoder[0].processing_kwargs = settings.get("processing", {})
    encoder.save_pretrained(model := str(tmp_path / "saved"), create_model_card=False)
    scorer, documents = Scorer(model, task=RerankTask()), ["late", TEXT]
    short, long = scorer([{"query": query, "documents": documents} for query in ("Is it", TEXT)])
    for row in (short, long):
        expected = encoder.predict([(row["query"], document) for document in documents])
        assert row["relevance"] == near(expected.tolist())
    assert short["warnings"][0].endswith("tokens cut the prompt of document 1")
    assert len(scorer._model.tokenizer.encode([TEXT])[0]) > 48  # other calls are not cut


@pytest.mark.parametrize("template", [FLAT, BY_ROLE, BY_PLACE])
def test_a_causal_model_with_a_template_for_pairs_is_a_reranker(template, tmp_path):
    model = save_model(tmp_path, tiny_module(vocab_size=330), tokenizer_with(template))
    expected = CrossEncoder(model).predict([(QUERY, document) for document in DOCUMENTS])
    assert Scorer(model).rerank(QUERY, DOCUMENTS) == near(expected.tolist())


def test_a_saved_reranker_may_forbid_or_narrow_its_cuts(tmp_path):
    model = save_model(tmp_path / "model", classifier(vocab_size=330), tokenizer_with(FLAT))
    encoder = CrossEncoder(model, max_length=48)
    for number, setting in enumerate([{"restore_suffix": False}, {"truncation": False}]):
        encoder[0].processing_kwargs = {"text" if number else "chat_template": setting}
        encoder.save_pretrained(saved := str(tmp_path / str(number)), create_model_card=False)
        expected = encoder.predict([(QUERY, TEXT)]).tolist()
        assert Scorer(saved).rerank(QUERY, [TEXT]) == near(expected)
    with pytest.raises(RowError, match="the limit is 40"):
        Scorer(tmp_path / "0").rerank(QUERY, [TEXT], max_length=40)


def test_a_pair_that_the_saved_strategy_cannot_cut_fails_alone(tmp_path):
    model = save_model(tmp_path / "model", classifier(vocab_size=330), tokenizer_with(None))
    encoder = CrossEncoder(model, max_length=32)
    encoder[0].processing_kwargs = {"text": {"truncation": "only_second"}}
    encoder.save_pretrained(saved := str(tmp_path / "saved"), create_model_card=False)
    rows = [{"query": query, "documents": [TEXT]} for query in ("Is it", TEXT)]
    short, long = Scorer(saved, task=RerankTask())(rows)
    assert short["relevance"] == near(encoder.predict([("Is it", TEXT)]).tolist())
    assert long["error"].startswith("too long: Truncation error")


def test_a_reranker_that_cuts_on_the_left_keeps_the_end_of_a_huge_document(tmp_path):
    model = save_model(tmp_path / "model", classifier(vocab_size=330), tokenizer_with(None))
    encoder = CrossEncoder(model, max_length=32, processor_kwargs={"truncation_side": "left"})
    encoder.save_pretrained(saved := str(tmp_path / "saved"), create_model_card=False)
    huge = TEXT * 2000 + " The parcel is late."
    expected = encoder.predict([("Is it", huge[-900:])]).tolist()
    assert Scorer(saved).rerank("Is it", [huge]) == near(expected)


def test_a_template_for_pairs_needs_the_tokens_yes_and_no(tmp_path):
    tokenizer = tiny_tokenizer().train_new_from_iterator(["a"], 260)
    tokenizer.chat_template = BY_ROLE
    with pytest.raises(UsageError, match="no tokens 'yes' and 'no'"):
        Scorer(save_model(tmp_path, tiny_module(), tokenizer), task=RerankTask())


@pytest.mark.parametrize(
    ("options", "prompt", "space"),
    [
        ({}, "Say whether the document answers the query.\n\nQuery: {}\n\nDocument: {}\n\n"
         "Does the document answer the query, yes or no?\nAnswer:", " "),
        ({"template": "{query} | {document}\n"}, "{} | {}\n", ""),
        ({"instruction": "Find {it}."}, "Find {{it}}.\n\nQuery: {}\n\nDocument: {}\n\n"
         "Does the document answer the query, yes or no?\nAnswer:", " "),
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
        scorer.rerank(QUERY, long[:2], truncate=None)
    with pytest.raises(RowError, match="too long"):
        scorer.rerank(TEXT * 2, long)
    shorter = CrossEncoder(model, max_length=48).predict([(QUERY, TEXT)]).tolist()
    assert scorer.rerank(QUERY, [TEXT], max_length=48) == near(shorter)
    with pytest.raises(RowError, match="the limit is 48"):
        scorer.rerank(QUERY, [TEXT], max_length=48, truncate=None)
    with pytest.raises(UsageError, match="needs both"):
        RerankTask(template="{query}")


def test_the_command_gives_ndcg_and_mrr(cli, tiny_model, tmp_path):
    documents, draw = [f"Day {n}" for n in range(14)], np.random.default_rng(0)
    grades = [*draw.integers(0, 3, (3, 14)).tolist(), [int(n == 0) for n in range(14)]]
    golds = [grades[0], json.dumps(grades[1]), str(np.array(grades[2], float)), 0, None, 15]
    golds += [10**400, [1.7e308] * 14, [10**400] * 14]
    rows = [{"query": f"Q{n}", "documents": documents, "gold": g} for n, g in enumerate(golds)]
    (tmp_path / "in.json").write_text(json.dumps([*rows, {"query": "a", "documents": []}]))
    flags = "--model", tiny_model, "--no-ray", "--gold-column=gold"
    run = cli("rerank", tmp_path / "in.json", tmp_path / "out", *flags)
    *found, failed = pq.read_table(tmp_path / "out").to_pylist()
    relevance = np.array([row["relevance"] for row in found[:4]])
    assert [row["ranking"] for row in found[:4]] == np.argsort(-relevance).tolist()
    firsts = np.take_along_axis(np.array(grades), np.argsort(-relevance), 1).astype(bool).argmax(1)
    ours, given = (ndcg_score(grades, r, k=10) for r in (relevance, [range(14, 0, -1)] * 4))
    line = f"{ours:.4f} among the listed documents; the input's own order has {given:.4f}"
    assert line in run.out and "4 queries" in run.out
    assert f"{(1 / (firsts + 1)).mean():.4f} among" in run.out and "5 where 'gold'" in run.out
    assert failed["error"] == "no documents"


def test_a_model_that_scores_all_alike_gains_nothing_from_the_inputs_order(cli, tmp_path):
    module = classifier()
    torch.nn.init.zeros_(module.score.weight)
    flags = "--model", save_model(tmp_path / "model", module), "--no-ray", "--gold-column=grades"
    cli("rerank", CASES / "faults/tied_documents.jsonl", tmp_path / "out", *flags)
    found = json.loads(cli("report", tmp_path / "out", "--json").out)["metrics"]
    expected = {"ndcg_at_10": 0.4544, "mrr": 0.2929, "judged": 1}
    expected |= {"first_stage_ndcg_at_10": 1, "first_stage_mrr": 1}
    assert found == pytest.approx(expected, abs=1e-4)


def test_ties_are_averaged_over_all_their_orders():
    draw = np.random.default_rng(0)
    for count in [6] * 10 + [25] * 10:
        grades, relevance = (
            draw.integers(0, 3, count) * (draw.random(count) < 0.4),
            draw.integers(0, 3, count),
        )
        grades[draw.integers(count)] = 2
        found = figures_of(grades.tolist(), relevance.tolist())
        assert found["ndcg_at_10"] == pytest.approx(ndcg_score([grades], [relevance], k=10))
        if count == 6:
            orders = np.argsort(np.array(list(permutations(range(6)))) - 10 * relevance)
            assert found["mrr"] == pytest.approx(np.mean(1 / ((grades[orders] > 0).argmax(1) + 1)))


@pytest.mark.parametrize(
    ("golds", "options", "right"),
    [
        ([1, 2], {}, None),
        ([1, 2], {"gold_format": "one-based"}, [0, 1]),
        ([1, 3], {}, [0, 2]),
        ([0, 1], {}, [0, 1]),
        (["y", "z"], {}, [1, 2]),
        (["[True, False, False]", "[ True False False]"], {}, [0, 0]),
    ],
)
def test_gold_is_read_as_for_other_tasks(golds, options, right, scorer):
    task = RerankTask(gold_column="gold", **options)
    rows = [{"query": "Q", "documents": ["x", "y", "z"], "gold": gold} for gold in golds]
    table = scorer(pa.Table.from_pylist(rows), task=task)
    totals = task.tally(table)
    if right is None:
        assert not task.metrics(totals) and "--gold-format" in task.report(totals)[0][1]
    else:
        places = np.array([table["ranking"][0].as_py().index(number) for number in right])
        assert task.metrics(totals)["mrr"] == pytest.approx(np.mean(1 / (places + 1)))
        assert list(task.settled(totals).ndcgs(table)) == pytest.approx(1 / np.log2(places + 2))
