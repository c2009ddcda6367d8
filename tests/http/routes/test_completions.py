"""The texts of echoed tokens and of their rivals. The numbers are in test_clients.py."""

import unicodedata

import pytest
import torch
from fastapi.testclient import TestClient
from tokenizers import normalizers, processors
from transformers import ByT5Tokenizer

from prefixscore._text.tokenizer import Tokenizer
from tests.support import near, save_model, tiny_module, tiny_tokenizer
from tests.text.test_spelling import sentencepiece

DECOMPOSED = unicodedata.normalize("NFD", "The café is 한 late")
USER = [{"role": "user", "content": "Late?"}]


def with_nfc():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


def lower_case_with_bos():
    tokenizer = sentencepiece(normalizer=normalizers.Lowercase())
    tokenizer.add_bos_token = True
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "prompt", "some_tokens"),
    [
        (with_nfc, DECOMPOSED, {"e\u0301", " is", unicodedata.normalize("NFD", "한")}),
        (lower_case_with_bos, "A BÉ a", {"", "A", " B", "É", " a"}),
    ],
)
def test_echo_gives_the_prompt_as_it_was_written(
    make_app, tmp_path, tokenizer, prompt, some_tokens
):
    asked = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    with TestClient(make_app(save_model(tmp_path, tiny_module(), tokenizer()))) as client:
        listed, plain, new = (
            client.post("/v1/completions", json=asked | change).json()["choices"][0]
            for change in ({}, {"logprobs": None}, {"echo": False, "max_tokens": 1})
        )
    tokens = listed["logprobs"]["tokens"]
    assert listed["text"] == plain["text"] == "".join(tokens) == prompt
    assert all(map(prompt.startswith, tokens, listed["logprobs"]["text_offset"]))
    assert some_tokens <= set(tokens)
    assert new["logprobs"]["text_offset"] == [len(prompt)]


def test_a_rewritten_prompt_is_refused_where_the_tokenizer_has_no_offsets(make_app, tmp_path):
    """ByT5's is written in Python, and drops the spaces around its special tokens."""
    model = save_model(tmp_path, tiny_module(), ByT5Tokenizer(extra_ids=0))
    asked = {"echo": True, "logprobs": 1, "max_tokens": 0}
    with TestClient(make_app(model)) as client:
        kept, rewritten = (
            client.post("/v1/completions", json=asked | {"prompt": prompt})
            for prompt in ("a</s>b", "a </s> b")
        )
    assert kept.json()["choices"][0]["logprobs"]["tokens"] == ["a", "</s>", "b"]
    assert (rewritten.status_code, "gives no offsets" in rewritten.text) == (400, True)


def test_every_rival_is_listed_under_a_name_of_its_own(client):
    prompt = "The 日本 is"
    asked = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 1}
    found = client.post("/v1/completions", json=asked).json()["choices"][0]["logprobs"]
    logits = tiny_module()(torch.tensor([tiny_tokenizer()(prompt)["input_ids"]])).logits[0]
    places = zip(
        *(found[key][1:] for key in ("tokens", "token_logprobs", "top_logprobs")), strict=True
    )
    for (token, value, rivals), best in zip(
        places, logits.log_softmax(-1).topk(20)[0], strict=True
    ):
        assert (list(rivals.values())[:20], rivals[token]) == (near(best.tolist()), near(value))
        assert not any("\ufffd" in name for name in rivals)


def test_a_rival_that_is_part_of_a_character_has_its_bytes(client):
    asked = {"messages": USER, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
    [choice] = client.post("/v1/chat/completions", json=asked).json()["choices"]
    rivals = {
        r["token"]: bytes(r["bytes"]) for r in choice["logprobs"]["content"][0]["top_logprobs"]
    }
    parts = {name: value for name, value in rivals.items() if not value.isascii()}
    assert len(rivals) == 20 and parts
    assert all(name == f"bytes:\\x{value.hex()}" for name, value in parts.items())


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece])
def test_the_bytes_of_a_texts_tokens_join_to_the_text(make):
    tokenizer, text = Tokenizer(make()), "a 日😀é\ufffd\n"
    joined = b"".join(map(tokenizer.speller.bytes_of, tokenizer.encode([text])[0].tolist()))
    assert joined.decode().lstrip() == text


def test_a_chat_that_the_template_cannot_show_is_refused(client, base_model):
    asked = {"messages": USER, "max_tokens": 1}
    for change, words in [
        ({"tools": [{"type": "function", "function": {"name": "track"}}]}, "tools not used"),
        ({"model": base_model}, "has no chat template"),
    ]:
        reply = client.post("/v1/chat/completions", json=asked | change)
        assert (reply.status_code, words in reply.text, "--" in reply.text) == (400, True, False)
