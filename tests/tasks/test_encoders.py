"""BERT cross-encoders and their kin, against sentence-transformers."""

import json
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder
from tokenizers.processors import RobertaProcessing, TemplateProcessing
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    BertForSequenceClassification,
)

from prefixscore import RowError, Scorer, UsageError
from prefixscore._engine.cpu.int16 import build
from prefixscore._engine.trie.fans import Stats
from prefixscore._engine.trie.pairs import Pair
from prefixscore._engine.unpacked.encoder import Encoder
from prefixscore.tasks import PairsTask
from tests.inputs.test_beir import write_benchmark
from tests.support import SMALL, TEXT, near, save_model, tiny_tokenizer
from tests.tasks.support import read_output

QUERY = "Which team?"
DOCUMENTS = ["It is about billing", " I play football ", "", "é", TEXT, "The parcel is late. " * 3]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
CLS, PAD, SEP = range(320, 323)
FAMILIES = {
    "bert": {},
    "electra": {"embedding_size": 16},
    "distilbert": {"hidden_dim": 48},
    "xlm-roberta": {"max_position_embeddings": 48 + PAD + 1, "type_vocab_size": 1},
    "deberta-v2": {"pooler_hidden_size": 32, "relative_attention": True},
    "modernbert": {"local_attention": 8, "cls_token_id": CLS, "sep_token_id": SEP},
}


def encoder_tokenizer(kind="bert", length=48):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"cls_token": "[CLS]"})
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_special_tokens({"sep_token": "[SEP]"})
    cls, sep = ("[CLS]", CLS), ("[SEP]", SEP)
    processor = TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [cls, sep])
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind in ("bert", "electra"))]
    if kind == "xlm-roberta":
        processor = RobertaProcessing(sep, cls, add_prefix_space=False)
    tokenizer.backend_tokenizer.post_processor, tokenizer.chat_template = processor, None
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    tokenizer.model_max_length = length or int(1e30)
    return tokenizer


def encoder(kind="bert", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 330, "max_position_embeddings": 48, "pad_token_id": PAD, "num_labels": 1}
    config = AutoConfig.for_model(kind, **SMALL | sizes | FAMILIES[kind] | settings)
    return AutoModelForSequenceClassification.from_config(config).eval()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    module = encoder(sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    return save_model(tmp_path_factory.mktemp("bert"), module, encoder_tokenizer(length=None))


@pytest.mark.parametrize("kind", FAMILIES)
def test_an_encoder_gives_what_cross_encoder_predicts(kind, tmp_path):
    model = save_model(tmp_path, encoder(kind), encoder_tokenizer(kind))
    scorer, theirs = Scorer(model), CrossEncoder(model)
    for row in scorer([{"query": query, "documents": DOCUMENTS} for query in (QUERY, TEXT)]):
        expected = theirs.predict([(row["query"], document) for document in DOCUMENTS])
        assert row["relevance"] == pytest.approx(expected.tolist(), abs=1e-5)
        assert np.ptp(expected) > 1e-3 and "limit of 48 tokens cut" in row["warnings"][0]
    assert scorer.info.mode == "plain" and scorer.info.context == 48
    assert scorer.stats.computed_tokens == scorer.stats.path_tokens > 0


def test_its_settings_and_our_flags_apply(bert, tmp_path):
    theirs, scorer = CrossEncoder(bert), Scorer(bert, max_batch_tokens=60)
    assert scorer.rerank(QUERY, DOCUMENTS * 7) == near(theirs.predict(PAIRS * 7).tolist())
    expected = theirs.predict(PAIRS, prompt="Find: ").tolist()
    assert scorer.rerank(QUERY, DOCUMENTS, instruction="Find: ") == near(expected)
    assert scorer.rerank(QUERY, [TEXT * 5000]) == near(theirs.predict([(QUERY, TEXT)]).tolist())

    shorter = CrossEncoder(bert, max_length=32)
    expected = near(shorter.predict(PAIRS).tolist())
    assert scorer.rerank(QUERY, DOCUMENTS, max_length=32, truncate="right") == expected
    with pytest.raises(RowError, match="the limit is 32"):
        scorer.rerank(QUERY, DOCUMENTS, max_length=32)
    shorter.save_pretrained(saved := str(tmp_path), create_model_card=False)
    assert Scorer(saved).rerank(QUERY, DOCUMENTS) == expected
    in_memory = AutoModelForSequenceClassification.from_pretrained(bert)
    assert Scorer(in_memory, tokenizer=shorter.tokenizer).rerank(QUERY, DOCUMENTS) == expected


def test_cores_take_runs_of_pairs_and_the_last_mlp_is_skipped(bert, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    scorer, documents = Scorer(bert), [TEXT[:length] for length in range(1, 80)] * 4
    lanes, seen = scorer._model.encoder._lanes, set()

    def note(module, inputs, _):
        if type(module).__name__ == "BertIntermediate":
            seen.add((threading.current_thread().name, inputs[0].shape[1] == 1))

    with torch.nn.modules.module.register_module_forward_hook(note):
        found = scorer.rerank(QUERY, documents)
    assert found == near(CrossEncoder(bert).predict([(QUERY, own) for own in documents]).tolist())
    assert len(seen) == 2 * lanes.count and all("lane" in name for name, _ in seen)


def test_a_head_that_reads_every_token_keeps_the_last_mlp():
    class Pooled(BertForSequenceClassification):
        def forward(self, input_ids, attention_mask):
            states = self.bert(input_ids, attention_mask).last_hidden_state
            return SimpleNamespace(
                logits=self.classifier((states * attention_mask[..., None]).sum(1))
            )

    module, pair = Pooled(encoder().config).eval(), Pair.of(np.arange(30, dtype=np.int32))
    expected = module(torch.arange(30)[None], torch.ones(1, 30)).logits.item()
    assert Encoder(module, Stats(), None, may_copy=False)([pair]).tolist() == near([expected])


def test_an_adapter_may_bring_the_head(tmp_path):
    base = save_model(
        tmp_path / "base", (module := encoder()).bert, tokenizer := encoder_tokenizer()
    )
    adapted = get_peft_model(module, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted.eval()(**tokenizer(PAIRS[:1], return_tensors="pt")).logits.sigmoid().item()
    scorer = Scorer(base, adapter=tmp_path / "adapter")
    assert scorer.rerank(QUERY, DOCUMENTS[:1]) == near([expected])


@pytest.mark.filterwarnings("ignore:two best closer")
def test_half_precision_warns_of_close_calls_and_widens_an_overflow(bert, tmp_path):
    exact, scorer = Scorer(bert).rerank(QUERY, DOCUMENTS), Scorer(bert, dtype="half")
    twins = DOCUMENTS[:1] * 2
    found, close = scorer([{"query": QUERY, "documents": own} for own in (DOCUMENTS, twins)])
    assert found["relevance"] == pytest.approx(exact, abs=0.02) and scorer.info.dtype == "float16"
    assert close["warnings"][0].startswith("two best closer than float16's drift")

    (module := encoder()).bert.embeddings.token_type_embeddings.weight.data[1, 0] = 6e4
    module.bert.embeddings.position_embeddings.weight.data[:, 0] = 1e4
    model = save_model(tmp_path, module, encoder_tokenizer())
    expected = Scorer(model).rerank(QUERY, DOCUMENTS)
    assert Scorer(model, dtype="float16").rerank(QUERY, DOCUMENTS) == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.skipif(not build.supported(), reason="needs an x86 CPU with AVX2")
def test_int16_converts_an_encoders_layers(bert):
    exact, scorer = Scorer(bert).rerank(QUERY, DOCUMENTS), Scorer(bert, dtype="int16")
    found = scorer.rerank(QUERY, DOCUMENTS)
    assert 0 < np.abs(np.subtract(found, exact)).max() < 0.005
    assert scorer.info.dtype == "int16" and 0 < scorer._model.drift.token < 0.005


def test_other_uses_and_heads_are_refused(bert, tmp_path):
    with pytest.raises(UsageError, match=r"is an encoder \(bert\).* suits only rerank"):
        Scorer(bert, task=PairsTask())
    with pytest.raises(UsageError, match="has 2 labels"):
        Scorer(save_model(tmp_path, encoder(num_labels=2), encoder_tokenizer()))


def test_report_compares_an_encoder_with_a_causal_reranker(bert, tiny_model, cli, tmp_path):
    folder, jobs = write_benchmark(tmp_path / "beir"), [tmp_path / "bert", tmp_path / "causal"]
    flags = "--no-ray", "--run", folder / "run.trec", "--depth=5"
    assert "[CLS]Is it 0?[SEP]" in cli("rerank", folder, "--model", bert, *flags, "--preview").out
    for job, model in zip(jobs, (bert, tiny_model), strict=True):
        assert cli("rerank", folder, job, "--model", model, *flags).status == 0
    row = read_output(jobs[0])[0]
    expected = CrossEncoder(bert).predict([(row["query"], text) for text in row["documents"]])
    assert row["relevance"] == near(expected.tolist())
    found = json.loads(cli("report", *jobs, "--json").out)
    compared, own = found["comparison"], [job["metrics"]["ndcg_at_10"] for job in found["jobs"]]
    assert compared["measure"] == "nDCG@10"
    assert [compared["first"], compared["second"]] == pytest.approx(own)
