"""Tokenising a text in pieces must give the ids of the whole string."""

import random
from functools import cache
from itertools import takewhile
from operator import eq

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from prefixscore import RowError
from prefixscore._text import rule
from prefixscore._text.joins import Joins
from prefixscore._text.tokenizer import Tokenizer
from tests.support import TEXT

PIECES = [
    *TEXT.split()[:8],
    *[" "] * 6,
    *("  ", "\n", "\n\n", "\t", "\r\n", "'s", "12", ".", ":", ">", "</", "foot", "ball", "é", "ж"),
    *("\u0301", "\u00a8", "\u200b", "\u2581", "你", "<s>", "</s>", "<a", "b>", "<|endoftext|>"),
]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def bytes_after(pattern):
    return pre_tokenizers.Sequence([split(pattern), pre_tokenizers.ByteLevel(False, False, False)])


def spelled_spaces(*first):
    return normalizers.Sequence([*first, normalizers.Replace(" ", "\u2581")])


def bpe_with_unknown():
    return models.BPE(unk_token="[UNK]", fuse_unk=True)


UNSPLIT = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
WITH_CUTS = {
    "byte-level": (models.BPE, normalizers.NFC(), bytes_after(WORDS)),
    "byte-level, with a space first": (models.BPE, None, pre_tokenizers.ByteLevel(True)),
    "as BLOOM's": (models.BPE, None, bytes_after(r" ?[^\s.:]+")),
    "unigram": (models.Unigram, normalizers.NFKC(), pre_tokenizers.Metaspace()),
    "as Llama 2's": (bpe_with_unknown, None, UNSPLIT),
    "as Llama 2's older form": (bpe_with_unknown, spelled_spaces(normalizers.Prepend("▁")), None),
    "as Gemma's": (bpe_with_unknown, spelled_spaces(), None),
    "wordpiece": (
        lambda: models.WordPiece(unk_token="[UNK]"),
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    ),
}
WITH_NO_CUT_AT_SPACES = {
    "unsplit": (models.BPE, normalizers.Prepend(" "), None),
    "several words a token": (models.BPE, None, bytes_after(r"[\p{L} ]+")),
    "looks behind": (models.BPE, None, bytes_after(r"(?<=is) late|\s?\S+")),
    "rewrites phrases": (models.BPE, normalizers.Replace("is late", "x"), bytes_after(WORDS)),
}
KINDS = WITH_CUTS | WITH_NO_CUT_AT_SPACES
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
    # Whatever a tokenizer does not split, it learns to merge: soup of the very pieces that we draw.
    texts = [TEXT, "".join(random.Random(0).choices(PIECES, k=3000)).replace("s>", "")]
    if model is bpe_with_unknown:  # SentencePiece merges within words; Gemma has a few exceptions
        texts = [*(f" {word}" for text in texts for word in text.split(" ")), "> </", "s  "] * 2
    trainer = TRAINERS[type(backend.model)]
    backend.train_from_iterator(
        texts, trainer(special_tokens=["<s>", "</s>", "[UNK]"], show_progress=False)
    )
    marks = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    hf = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    hf.add_tokens(["<a is late and b>", AddedToken("12.", lstrip=True, rstrip=True)])
    return Tokenizer(hf)


def texts(most):
    return st.lists(st.sampled_from(PIECES), max_size=most).map("".join)


ROWS = st.tuples(
    st.tuples(st.sampled_from(["", TEXT]), texts(25)).map("".join),
    st.lists(texts(6), min_size=1, max_size=3).map(tuple),
)


def by_the_rule(hf, prompt, candidates):
    """Each candidate's path and start, or None if it has no tokens, from whole strings."""
    adds_bos = hf("a").input_ids[0] == hf.bos_token_id
    ids = hf([prompt + end for end in ("", *candidates)], add_special_tokens=False).input_ids
    if adds_bos:
        ids = [each if each[:1] == [hf.bos_token_id] else [hf.bos_token_id, *each] for each in ids]
    alone, *paths = ids
    starts = [len([*takewhile(bool, map(eq, alone, path))]) for path in paths]
    found = [(path, n) if n < len(path) else None for path, n in zip(paths, starts, strict=True)]
    if any(each and each[1] == 0 for each in found):
        return [each and ([hf.bos_token_id, *each[0]], each[1] + 1) for each in found]
    return found


def as_paths(row):
    paths, stem = iter(row.fan.paths()), len(row.fan.stem)
    return [(next(paths).tolist(), stem + start) if start >= 0 else None for start in row.starts]


@settings(max_examples=150)
@given(st.lists(ROWS, min_size=1, max_size=4))
@example([(TEXT + " <a is late and", (" b>", ""))])
@example([("I play foot", ("ball", " ball")), ("", ("<s>The", "The")), ("12.", (" is",))])
def test_pieces_give_the_ids_of_the_whole_string(rows):
    for kind in (*KINDS, *REAL):  # drawing the rows takes longer than checking them
        tokenizer = tokenizer_of(kind)
        encoded = rule.encode_rows(tokenizer, [rule.TextRow(*row) for row in rows])
        for row, ours in zip(rows, encoded, strict=True):
            expected = by_the_rule(tokenizer.hf, *row)
            assert as_paths(ours) == expected if any(expected) else isinstance(ours, RowError), kind


@pytest.mark.parametrize("kind", [*KINDS, *REAL])
def test_text_is_cut_wherever_words_stay_apart(kind):
    cuts = tokenizer_of(kind).cuts
    assert bool(cuts and cuts.last("You may")) == (kind not in WITH_NO_CUT_AT_SPACES)


@pytest.mark.parametrize("ending", ["\nIntent:", "<|im_end|>\n<|im_start|>assistant\n"])
def test_a_header_and_its_labels_are_tokenised_once_for_all_rows(ending, monkeypatch):
    tokenizer, seen = tokenizer_of(REAL[1]), []
    ids, joins = tokenizer.ids, Joins(tokenizer)
    monkeypatch.setattr(tokenizer, "ids", lambda texts: seen.extend(texts) or ids(texts))
    labels = tuple(f" label {number}" for number in range(77))
    for number in range(50):
        joins.add(f"{TEXT * 10} {number}{ending}", labels)
    assert len({fork for _, fork in joins}) == 1
    assert sum(map(len, seen)) < len(TEXT) * 10 + 50 * 200 + 77 * 40


def test_rows_keep_their_places_across_batches_and_errors(monkeypatch):
    monkeypatch.setattr(rule, "_CHARACTERS_AT_ONCE", 20)
    tokenizer = tokenizer_of("byte-level")
    ids = rule.join_ids(tokenizer, np.array([5], np.int32), [np.array([6], np.int32)])
    text, unread = rule.TextRow("The parcel", (" is",)), RowError("unread")
    rows = [text, unread, rule.TextRow("a", ("\ud800",)), ids, rule.TextRow("a", ("",))] * 5
    found = list(rule.encode_rows(tokenizer, rows))
    assert all(as_paths(r) == by_the_rule(tokenizer.hf, "The parcel", [" is"]) for r in found[::5])
    assert found[1::5] == [unread] * 5 and found[3::5] == [ids] * 5
    assert all("surrogate" in str(error) for error in found[2::5])
    assert all("empty candidates" in str(error) for error in found[4::5])


@pytest.mark.parametrize("prompt", ["The", "<s>The", ""])
def test_bos_comes_once_and_eos_never(prompt):
    [row] = rule.encode_rows(tokenizer_of("byte-level"), [rule.TextRow(prompt, (" parcel",))])
    [(tokens, _)] = as_paths(row)
    assert tokens[0] == 0 and tokens.count(0) == 1 and 1 not in tokens
