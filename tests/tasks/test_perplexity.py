import math
import re
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lm_eval.models.huggingface import HFLM
from tokenizers import Regex, normalizers
from tokenizers.processors import TemplateProcessing

from prefixscore import Scorer, UsageError
from prefixscore.tasks import PerplexityTask
from tests.engine.test_architectures import LONGROPE
from tests.support import (
    TEXT,
    eager_log_probs,
    near,
    read_cases,
    save_model,
    tiny_module,
    tiny_tokenizer,
)
from tests.text.test_spelling import sentencepiece

TEXTS = ["I", "café 日本", *(TEXT[:length] for length in range(40, 70, 3)), TEXT * 3]


def rolling(model, texts, window=None):
    requests = [SimpleNamespace(args=(text,)) for text in texts]
    return HFLM(model, device="cpu", max_length=window).loglikelihood_rolling(requests, True)


@pytest.mark.parametrize("sharing", ["auto", "off"])
@pytest.mark.parametrize(
    ("kind", "settings", "window"),
    [
        ("llama", {}, 24),
        ("gpt2", {"num_key_value_heads": None, "max_position_embeddings": 24}, None),
        ("phi3", LONGROPE, 24),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, 24),
    ],
)
def test_documents_match_lm_evals_rolling_rule(
    kind, settings, window, sharing, tmp_path, monkeypatch
):
    monkeypatch.setattr("prefixscore.tasks._perplexity.task._TOKENS_PER_CALL", 100)
    model = save_model(tmp_path, tiny_module(kind, **settings))
    table = Scorer(model, task=PerplexityTask(window=window), sharing=sharing)(
        pa.table({"text": TEXTS})
    )
    assert table["log_prob"].to_pylist() == near(rolling(model, TEXTS, window))
    assert table["num_tokens"].to_pylist() == list(map(len, tiny_tokenizer()(TEXTS)["input_ids"]))


def test_a_stride_scores_each_token_once_after_as_much_as_fits(tiny_model):
    tokens, module = [0, *tiny_tokenizer()(TEXT)["input_ids"]], tiny_module()
    expected, start = sum(eager_log_probs(module, tokens[:17], 1)), 17
    while start < len(tokens):
        end = min(start + 5, len(tokens))
        expected += sum(eager_log_probs(module, tokens[end - 17 : end], 17 - (end - start)))
        start = end
    table = Scorer(tiny_model, task=PerplexityTask(window=16, stride=5))(pa.table({"text": [TEXT]}))
    assert table["log_prob"].to_pylist() == near([expected])
    for options, message in (({"window": 513}, "context is 512"), ({"stride": 513}, "would skip")):
        with pytest.raises(UsageError, match=message):
            Scorer(tiny_model, task=PerplexityTask(**options))


@pytest.mark.parametrize(("opening", "stride"), [([0], None), ([0], 5), ([0, 7, 8], None)])
def test_every_window_opens_as_the_tokenizer_opens_a_text(opening, stride, tmp_path):
    module, tokenizer = tiny_module(), tiny_tokenizer()
    text, names = tokenizer(TEXT)["input_ids"], tokenizer.convert_ids_to_tokens(opening)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=[*names, "$A"], special_tokens=list(zip(names, opening, strict=True))
    )
    room = 17 - len(opening)
    ends = [*range(room, len(text), stride or room), len(text)]
    expected = sum(
        sum(eager_log_probs(module, opening + text[end - room : end], 17 - (end - start)))
        for start, end in zip([0, *ends], ends, strict=False)
    )
    scorer = Scorer(save_model(tmp_path, module, tokenizer))
    rows = [{"text": TEXT}, {"text": "".join(names) + TEXT}]
    plain, spelt_out = scorer(rows, task=PerplexityTask(window=16, stride=stride))
    assert (plain["log_prob"], plain["num_tokens"]) == (near(expected), len(text))
    assert spelt_out["bits_per_byte"] == near(plain["bits_per_byte"])
    if len(opening) > 2:
        with pytest.raises(UsageError, match="no room"):
            scorer(rows, task=PerplexityTask(window=2))


def test_text_that_the_tokenizer_drops_is_not_counted(smollm):
    task = PerplexityTask()
    table = smollm(pa.Table.from_pylist(read_cases("faults/dropped_bytes.jsonl")), task=task)
    clean, padded, parted, halves = table.to_pylist()
    assert [row["bits_per_byte"] for row in (clean, padded)] == pytest.approx([1.98] * 2, abs=0.01)
    assert clean["warnings"] == [] and "200 of its bytes" in padded["warnings"][0]
    assert (parted["scored_bytes"], parted["scored_words"]) == (24, 5)
    assert halves["scored_bytes"] == len(halves["text"].encode()) - 3  # each sign's first byte
    alone, pooled = (task.metrics(task.tally(table[:rows])) for rows in (1, 2))
    assert pooled == pytest.approx(alone)
    stored = table[:1].drop_columns(["scored_bytes", "scored_words"])
    assert task.tally(stored) == task.tally(table[:1])


def test_collapsed_spaces_are_dropped_text_and_composed_accents_are_not(tmp_path):
    tokenizer = tiny_tokenizer()
    steps = [normalizers.NFC(), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    scorer = Scorer(save_model(tmp_path, tiny_module(), tokenizer), task=PerplexityTask())
    spaced, accented = scorer([{"text": "It" + " " * 99 + "is"}, {"text": "cafe\u0301"}])
    assert spaced["scored_bytes"] == 5 and "98 of its bytes" in spaced["warnings"][0]
    assert (accented["scored_bytes"], accented["warnings"]) == (6, [])


def test_sentencepieces_own_space_is_no_text_and_an_unknown_token_spells_none(tmp_path):
    model = save_model(tmp_path, tiny_module(), sentencepiece(byte_fallback=False))
    rows = Scorer(model, task=PerplexityTask())([{"text": t} for t in ("a b", " a b", "a 日 b")])
    assert [row["scored_bytes"] for row in rows] == [3, 4, 4]
    lost = "text dropped: the tokenizer has no tokens for 3 of its bytes"
    assert [row["warnings"] for row in rows] == [[], [], [lost]]


def test_the_command_pools_all_rows(cli, tiny_model, tmp_path):
    pq.write_table(pa.table({"body": [*TEXTS, "", None]}), tmp_path / "in.parquet")
    flags = "--model", tiny_model, "--text-column=body", "--no-ray", "--rows-per-part=5"
    run = cli("perplexity", tmp_path / "in.parquet", tmp_path / "out", *flags)
    *rows, empty, null = pq.read_table(tmp_path / "out").to_pylist()
    assert (empty["error"], null["error"]) == ("empty text: it has no tokens", "null text")
    nats = -sum(rolling(tiny_model, TEXTS))
    tokens, words = sum(r["num_tokens"] for r in rows), sum(len(re.split(r"\s+", t)) for t in TEXTS)
    found = re.search(r"Perplexity +(\S+) by token, (\S+) by word\nBits per byte +(\S+)", run.out)
    bits = nats / len("".join(TEXTS).encode()) / math.log(2)
    expected = [math.exp(nats / tokens), math.exp(nats / words), bits]
    assert list(map(float, found.groups())) == pytest.approx(expected, rel=1e-3)
    assert rows[1]["bits_per_byte"] == near(-rows[1]["log_prob"] / 12 / math.log(2))
    assert rows[1]["perplexity"] == near(math.exp(-rows[1]["log_prob"] / rows[1]["num_tokens"]))
