"""`perplexity --words`."""

import re

import pytest
from tokenizers.processors import TemplateProcessing

from prefixscore import Scorer
from prefixscore.tasks import PerplexityTask
from prefixscore.tasks._perplexity import words
from tests.support import TEXT, eager_log_probs, near, save_model, tiny_module, tiny_tokenizer
from tests.text.test_spelling import sentencepiece

STORY = f"  Café 日本 🙂,\n\n\t{TEXT}  "


def by_prefixes(tokenizer, module, text):
    """A word's surprisal is what it adds to the total of the text before it."""
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    each, done = eager_log_probs(module, [tokenizer.bos_token_id or 0, *ids], 1), 0
    ends = [word.end() for word in re.finditer(r"\S+", text)]
    for end in [*ends[:-1], len(text)]:
        start, done = done, len(tokenizer(text[:end], add_special_tokens=False)["input_ids"])
        yield -sum(each[start:done])


def with_bos():
    tokenizer = tiny_tokenizer()
    processor = TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", 0)])
    tokenizer.backend_tokenizer.post_processor = processor
    return tokenizer


@pytest.mark.parametrize("build", [tiny_tokenizer, with_bos, sentencepiece])
def test_each_word_has_the_surprisal_of_its_tokens(build, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "_CHARACTERS_AT_ONCE", 40)
    tokenizer = build()
    module = tiny_module(vocab_size=len(tokenizer))
    scorer = Scorer(save_model(tmp_path, module, tokenizer), task=PerplexityTask(words=True))
    for row in scorer([{"text": STORY}, {"text": "I"}]):
        found = [(word["text"], word["start"]) for word in row["words"]]
        assert found == [(word[0], word.start()) for word in re.finditer(r"\S+", row["text"])]
        expected = list(by_prefixes(tokenizer, module, row["text"]))
        assert [word["surprisal"] for word in row["words"]] == near(expected)
        assert not row["warnings"]


@pytest.mark.parametrize("stride", [None, 7])
def test_the_words_of_a_long_story_add_up_to_its_total(stride, scorer, monkeypatch):
    monkeypatch.setattr("prefixscore.tasks._perplexity.task._TOKENS_PER_CALL", 100)
    rows, options = [{"text": STORY * 3}, {"text": TEXT}], {"window": 24, "stride": stride}
    plain = scorer(rows, task=PerplexityTask(**options))
    found = scorer(rows, task=PerplexityTask(words=True, **options))
    for row, other in zip(found, plain, strict=True):
        assert [word["text"] for word in row["words"]] == row["text"].split()
        assert sum(word["surprisal"] for word in row["words"]) == pytest.approx(-row["log_prob"])
        assert row["log_prob"] == near(other["log_prob"]) and "words" not in other
        assert [text.partition(":")[0] for text in row["warnings"]] == ["context restarts"] * (
            not stride
        )


def test_a_token_over_two_words_and_a_text_with_none_are_warned_of(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["New York"])
    model = save_model(tmp_path, tiny_module(vocab_size=330), tokenizer)
    scorer = Scorer(model, task=PerplexityTask(words=True))
    city, blank = scorer([{"text": "New York is"}, {"text": " \n"}])
    assert [word["surprisal"] > 0 for word in city["words"]] == [True, False, True]
    assert city["warnings"][0].startswith("tokens span words: 1 of them")
    assert blank["words"] == [] and blank["warnings"][0].startswith("no words")
