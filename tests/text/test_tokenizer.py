"""Tokenising only a prompt's last words again must give the ids of the whole string."""

from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from prefixscore._text.tokenizer import Tokenizer
from tests.support import TEXT

PIECES = [
    *TEXT.split()[:8],
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "'s",
    "12",
    "é",
    "\u0301",
    "你",
    "<s>",
    "<a",
    "b>",
]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = {
    "split by a pattern": (
        models.BPE,
        normalizers.NFC(),
        pre_tokenizers.Split(Regex(WORDS), "isolated"),
    ),
    "metaspace": (models.Unigram, normalizers.NFKC(), pre_tokenizers.Metaspace()),
    "unsplit": (models.BPE, normalizers.Prepend(" "), None),
    "wordpiece": (
        models.WordPiece,
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    ),
}
TRAINERS = {
    models.BPE: trainers.BpeTrainer,
    models.Unigram: lambda **options: trainers.UnigramTrainer(unk_token="[UNK]", **options),
    models.WordPiece: trainers.WordPieceTrainer,
}
REAL = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]


@cache
def tokenizer_of(kind):
    if kind in REAL:
        return Tokenizer(AutoTokenizer.from_pretrained(kind))
    model, normalizer, splitter = KINDS[kind]
    backend = Backend(model())
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    trainer = TRAINERS[model](special_tokens=["<s>", "</s>", "[UNK]"], show_progress=False)
    backend.train_from_iterator([TEXT, TEXT[::-1], "".join(PIECES)], trainer)
    marks = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    hf = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    hf.add_tokens(["<a is late and b>"])
    return Tokenizer(hf)


TEXTS = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


@pytest.mark.parametrize("kind", [*KINDS, *REAL])
@settings(max_examples=150)
@given(tail=TEXTS, endings=st.lists(TEXTS, min_size=2, max_size=3))
@example(tail=" <a is late and", endings=[" b>", ""])
def test_the_shortcut_gives_the_ids_of_the_whole_string(kind, tail, endings):
    tokenizer, prompt = tokenizer_of(kind), TEXT + tail
    whole = tokenizer.hf([prompt + end for end in ("", *endings)], add_special_tokens=False)
    assert [t.tolist() for t in tokenizer.encode_with_endings(prompt, endings)] == whole.input_ids


@pytest.mark.parametrize("kind", [*KINDS, *REAL])
def test_the_shortcut_is_taken_wherever_words_are_split(kind):
    assert (tokenizer_of(kind)._encode_from_cut(TEXT, ["a", "b"]) is None) == (kind == "unsplit")


@pytest.mark.parametrize("prompt", ["The", "<s>The", ""])
def test_bos_comes_once_and_eos_never(prompt):
    alone, [joined] = tokenizer_of("split by a pattern").encode_joined(prompt, [" parcel"])
    for tokens in (alone.tolist(), joined.tolist()):
        assert tokens[0] == 0 and tokens.count(0) == 1 and 1 not in tokens
