"""The perplexity task: how surprising is each document, whatever its length?"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.ragged import Ragged, Tokens
from prefixscore._errors import RowError, UsageError, check_finite, each
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_text
from prefixscore._table.losses import (
    loss_metrics,
    mean_loss,
    perplexity_of,
    report_losses,
    tally_losses,
)
from prefixscore._table.rows import read_rows
from prefixscore._table.task import Result, Row, Task
from prefixscore._text.joins import whole_tokens
from prefixscore._text.rule import check_tokens
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks._perplexity.words import Words

_USUAL_WINDOW, _TOKENS_PER_CALL = 4096, 1 << 17
_COUNTS = ("scored_bytes", "scored_words")
_WORD = {"text": pa.string(), "start": pa.int64(), "surprisal": pa.float64()}
_GAP = re.compile(r"\s+")


@dataclass(frozen=True, slots=True)
class ScoredText:
    """How much of a text its tokens spell. What the tokenizer drops was never predicted."""

    bytes: int
    words: int
    dropped: int = 0

    @staticmethod
    def whole(text: str) -> "ScoredText":
        gaps = sum(1 for _ in _GAP.finditer(text))
        return ScoredText(len(text.encode()), 1 + gaps)  # as lm-eval counts words

    @staticmethod
    def of(tokenizer: Tokenizer, text: str, tokens: Tokens) -> "ScoredText":
        text = text.removeprefix("".join(map(tokenizer.speller.alone, tokenizer.opening.tolist())))
        distinct, places = np.unique(tokens, return_inverse=True)
        pieces = [
            b"" if token == tokenizer.unknown else tokenizer.speller.bytes_of(token)
            for token in distinct.tolist()
        ]
        spelt = b"".join(np.array(pieces, object)[places])
        if tokenizer.speller.adds_space and not text.startswith(" "):
            spelt = spelt.removeprefix(b" ")
        whole, read = ScoredText.whole(text), spelt.decode(errors="replace")
        if len(spelt) >= whole.bytes or normalize("NFKC", read) == normalize("NFKC", text):
            return whole
        return ScoredText(len(spelt), ScoredText.whole(read).words, whole.bytes - len(spelt))


@dataclass(frozen=True, slots=True)
class Document:
    tokens: Tokens
    start: int
    """The tokens before this open the text, and are not scored."""
    own_opening: int
    """How many of those the tokenizer itself adds. Its model expects them in every window."""
    text: ScoredText
    window: int
    stride: int
    words: Words | None = None

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def warnings(self) -> tuple[str, ...]:
        lost = f"text dropped: the tokenizer has no tokens for {self.text.dropped} of its bytes"
        found = [lost] * bool(self.text.dropped)
        if self.words and self.stride == self.window and self.size > self.window + 1:
            found.append(
                f"context restarts: every {self.window} tokens a word has almost none before it; "
                f"--stride {self.window // 2} keeps half a window"
            )
        return (*found, *(self.words.warnings if self.words else ()))

    @property
    def fans(self) -> Iterator[Fan]:
        """Each is fed `window` tokens at most, and scores those that none before it has."""
        start, end = self.start, self.window + 1
        opening, room = self.tokens[: self.own_opening], self.window + 1 - self.own_opening
        while start < len(self.tokens):
            end = min(end, len(self.tokens))
            stem = np.append(opening, self.tokens[max(len(opening), end - room) : start])
            yield Fan(stem, Ragged.of([self.tokens[start:end]]), last_is_fed=False)
            start, end = end, end + min(self.stride, room)


@dataclass(frozen=True, kw_only=True)
class PerplexityTask(Task[Document]):
    """Adds `log_prob`, `loss`, `perplexity`, `bits_per_byte` and their counts to rows of text."""

    name = "perplexity"
    reads_whole_files = True

    text_column: str = option("text", help="The column that holds the document.")
    window: int | None = option(
        None, minimum=2, help="Tokens that the model sees. Default: its context, 4096 at most."
    )
    stride: int | None = option(
        None, minimum=1, help="Tokens that each later window scores. Default: the window."
    )
    words: bool = option(False, help="Also give each word's surprisal, in nats.")

    def required_columns(self) -> list[tuple[str, ...]]:
        return [(self.text_column,)]

    def result_fields(self) -> list[pa.Field]:
        fields = {"log_prob": pa.float64(), "num_tokens": pa.int64()}
        figures = dict.fromkeys(["loss", "perplexity", "bits_per_byte"], pa.float64())
        words = {"words": pa.list_(pa.struct(_WORD))} if self.words else {}
        return list(pa.schema(fields | figures | dict.fromkeys(_COUNTS, pa.int64()) | words))

    def check(self, model: Model) -> None:
        super().check(model)
        window, context = self._window(model), model.limits.context
        if context and window > context:
            raise UsageError(f"--window is {window}, but the model's context is {context}")
        if (self.stride or 0) > window:
            raise UsageError(f"--stride {self.stride} would skip tokens, as the window is {window}")
        if window < len(model.tokenizer.opening):
            raise UsageError(f"--window {window} has no room for the tokenizer's opening tokens")
        if model.tokenizer.opener is None:
            raise UsageError("the tokenizer has no BOS or EOS to put before a document")
        if self.words and not hasattr(model.tokenizer.hf, "backend_tokenizer"):
            raise UsageError("--words needs a tokenizer that tells where each token is in the text")

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[Document | RowError]:
        tokenizer, window = model.tokenizer, self._window(model)

        def document(row: Row) -> Document:
            text = as_text(row[self.text_column], "text")
            tokens = tokenizer.with_bos(whole_tokens(tokenizer, text))
            if not (start := len(tokenizer.opening)):
                tokens, start = np.insert(tokens, 0, tokenizer.opener or 0), 1
            if not (scored := ScoredText.of(tokenizer, text, tokens[start:])).bytes:
                raise RowError("empty text: it has no tokens")
            check_tokens(Fan.of_path(tokens, start), model.limits)
            opening = len(tokenizer.opening)
            words = Words.of(tokenizer, text, len(tokens) - start) if self.words else None
            return Document(tokens, start, opening, scored, window, self.stride or window, words)

        return each(document, rows)

    def run(self, model: Model, rows: Sequence[Document]) -> Iterator[Result | RowError]:
        totals, by_token = np.zeros(len(rows)), [[np.empty(0)] for _ in rows]
        windows = ((number, fan) for number, row in enumerate(rows) for fan in row.fans)
        while batch := list(_up_to(_TOKENS_PER_CALL, windows)):
            numbers, fans = zip(*batch, strict=True)
            found = model.engine.score(fans)
            np.add.at(totals, list(numbers), found.totals())
            for number, own in zip(
                numbers, np.split(found.log_probs, found.offsets[1:-1]), strict=True
            ):
                if rows[number].words:
                    by_token[number].append(own)
        return each(_as_row, rows, totals.tolist(), map(np.concatenate, by_token))

    def cost(self, rows: Sequence[Document]) -> int:
        return sum(max(row.size, row.size * row.window // row.stride - row.window) for row in rows)

    def tally(self, table: pa.Table) -> Counter[str]:
        columns = (table[self.column_prefix + name] for name in ("loss", "num_tokens"))
        tally = tally_losses(*(column.to_pylist() for column in columns))
        names = [self.column_prefix + name for name in _COUNTS]
        if set(names) <= set(table.column_names):
            texts = map(ScoredText, *(table[name].to_pylist() for name in names))
        else:  # a stored job may lack them
            cells = (row[self.text_column] for row in read_rows(table, [self.text_column]))
            texts = map(ScoredText.whole, (as_text(cell, "text") for cell in cells))
        for text in texts:
            tally.update(bytes=text.bytes, words=text.words)
        return tally

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        if not totals["weight"]:
            return {}
        nats = mean_loss(totals) * totals["weight"]
        return loss_metrics(totals) | {
            "word_perplexity": perplexity_of(nats / totals["words"]),
            "bits_per_byte": nats / totals["bytes"] / math.log(2),
        }

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        if not (found := self.metrics(totals)):
            return []
        by_token, by_word = found["perplexity"], found["word_perplexity"]
        return [
            ("Perplexity", f"{by_token:.5g} by token, {by_word:.5g} by word"),
            ("Bits per byte", f"{found['bits_per_byte']:.4f}"),
            *report_losses(totals, "tokens"),
        ]

    def _window(self, model: Model) -> int:
        return self.window or min(model.limits.context or _USUAL_WINDOW, _USUAL_WINDOW)


def _up_to(tokens: int, windows: Iterator[tuple[int, Fan]]) -> Iterator[tuple[int, Fan]]:
    for number, fan in windows:
        yield number, fan
        if (tokens := tokens - fan.size) <= 0:
            return


def _as_row(document: Document, total: float, by_token: np.ndarray) -> Result:
    check_finite(total, what="loss")
    count = document.size - document.start
    return {
        "log_prob": total,
        "num_tokens": count,
        "loss": -total / count,
        "perplexity": perplexity_of(-total / count),
        "bits_per_byte": -total / document.text.bytes / math.log(2),
        "scored_bytes": document.text.bytes,
        "scored_words": document.text.words,
        "words": document.words and document.words.surprisals(by_token),
        "warnings": document.warnings,
    }
