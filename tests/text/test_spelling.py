"""Tokens' texts, and the warnings for candidates that are probably not what was meant."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prefixscore import Scorer
from prefixscore._text import rule
from prefixscore._text.tokenizer import Tokenizer
from tests.support import save_model, tiny_module, tiny_tokenizer


def sentencepiece(*, byte_fallback=True, normalizer=None):
    pieces = ["<unk>", "<s>", "\u2581", *"abé", "\u2581a", "\u2581b"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] * byte_fallback
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    merges = [("\u2581", "a"), ("\u2581", "b")]
    backend = Backend(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    if normalizer:
        backend.normalizer = normalizer
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")


TOKENIZERS = [Tokenizer(tiny_tokenizer()), Tokenizer(sentencepiece())]
TEXTS = st.text(st.sampled_from("ab é日😀\n\ufffd"), min_size=1, max_size=8)


@given(st.sampled_from(TOKENIZERS), TEXTS | st.just(""), TEXTS)
def test_a_candidates_tokens_give_back_its_text(tokenizer, prompt, candidate):
    [row] = rule.encode_rows(tokenizer, [rule.TextRow(prompt, (candidate,))])
    if isinstance(row, rule.EncodedRow):  # SentencePiece gives a lone opening space no token
        [texts] = row.spelt(tokenizer, [True])
        assert "".join(texts) in (candidate, " " * prompt.endswith(" ") + candidate)


@pytest.mark.parametrize("tokenizer", [tiny_tokenizer, sentencepiece])
def test_a_character_stands_whole_on_its_last_token(tokenizer, tmp_path):
    scorer = Scorer(save_model(tmp_path, tiny_module(), tokenizer()))
    [score] = scorer.score("a", [" a日😀"], token_logprobs=True)
    assert [token.token for token in score.tokens] == [" a", "", "", "日", "", "", "", "😀"]


@pytest.mark.parametrize(
    ("prompt", "candidates", "causes"),
    [
        ("a", [" a", " b", " a"], []),
        ("a", [" a", " z"], ["unknown token"]),
        ("a", [" a", " A"], ["same tokens"]),
        ("a", [" y", " z"], ["unknown token", "same tokens"]),
        ("a ", [" a"], ["doubled space"]),
        ("a", ["  a"], ["doubled space"]),
        ("a\n", ["  a"], []),
    ],
)
def test_warnings(prompt, candidates, causes):
    tokenizer = Tokenizer(sentencepiece(byte_fallback=False, normalizer=normalizers.Lowercase()))
    [row] = rule.encode_rows(tokenizer, [rule.TextRow(prompt, tuple(candidates))])
    assert [warning.partition(":")[0] for warning in row.warnings] == causes
