"""Every token of a prompt with its log-probability, and the likeliest next one: OpenAI's `echo`.

The prefix cache cannot serve a token that is read, so the results of recent prompts are kept here.
A prompt that starts like one of those is read only from where the two part.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.pictures import Picture, numbered
from prefixscore._engine.trie.ragged import Ragged, Tokens, common_prefix
from prefixscore._errors import RowError, check_finite, each
from prefixscore._model import Model
from prefixscore._table.chat_task import TOOLS
from prefixscore._table.image_task import ImageTask
from prefixscore._table.task import Row
from prefixscore._text import rule
from prefixscore._text.messages import parse_messages
from prefixscore._text.tokenizer import Tokenizer

_REMEMBERED = 64


@dataclass(frozen=True, slots=True)
class Reading:
    """Row `i` of each array is for the place after `tokens[i]`, so the last is for a new token."""

    tokens: Tokens
    log_probs: np.ndarray
    top: np.ndarray
    """[tokens, 2, N]: log-probabilities and ids."""


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Tokens
    text: str | None
    known: int
    """The places that need not be read: `earlier` has them, or they are not echoed."""
    earlier: Reading | None
    pictures: Sequence[Picture] = ()

    @property
    def fan(self) -> Fan:
        # Any token will do at the end, where only the likeliest ones are of use.
        targets = np.append(self.tokens[self.known + 1 :], 0).astype(np.int32)
        stem, branches = self.tokens[: self.known + 1], Ragged.of([targets])
        return Fan(stem, branches, last_is_fed=False, pictures=self.pictures)


@dataclass(frozen=True, slots=True)
class EchoRequest:
    prompts: list[Prompt]
    top: int

    @property
    def fans(self) -> list[Fan]:
        return [prompt.fan for prompt in self.prompts]

    @property
    def size(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)


@dataclass(frozen=True, kw_only=True)
class EchoTask(ImageTask[EchoRequest]):
    """A row has `prompts` or `messages`. `run` gives each row's readings, which are no table."""

    echo: bool = False
    top: int = 1

    def required_columns(self) -> list[tuple[str, ...]]:
        return [("prompts", "messages")]

    def result_fields(self) -> list[pa.Field]:
        return []

    def message_columns(self) -> list[str]:
        return ["messages"]

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[EchoRequest | RowError]:
        def request(row: Row) -> EchoRequest:
            pictures: Sequence[Picture] = ()
            if "messages" in row:
                self._check_template(model, "a chat")
                row, _, images = self.marked(row)
                chat = self._chat_about(model, images)
                if unused := chat.unused(row.get(TOOLS)):  # a completion has no warnings
                    raise RowError(unused[0])
                slot = chat.slot(row["messages"], row.get(TOOLS))
                text, pictures = slot.prompt, slot.pictures
                # A space that a template writes before the reply is part of its first token.
                is_begun = parse_messages(row["messages"])[-1]["role"] == "assistant"
                given = [text if is_begun else text.removesuffix(" ")]
            else:
                given = row["prompts"]
            recent = [r for r in list(_recent(model)) if r.top.shape[2] >= self.top]
            prompts = [self._prompt(model, one, pictures, recent) for one in given]
            return EchoRequest(prompts, self.top)

        return each(request, rows)

    def run(self, model: Model, rows: Sequence[EchoRequest]) -> list:
        fans = [fan for row in rows for fan in row.fans]
        scores = model.engine.score(fans, max(row.top for row in rows))
        spans = map(slice, scores.offsets, scores.offsets[1:])

        def readings(row: EchoRequest) -> list[Reading]:
            found = [
                _joined(prompt, scores.log_probs[span], scores.top[span, :, : row.top])
                for prompt, span in zip(row.prompts, spans, strict=False)
            ]
            for reading in found:
                check_finite(reading.log_probs, reading.top)
            _recent(model).extend(r for r in found if len(r.log_probs) == len(r.tokens))
            return found

        return list(each(readings, rows))

    def _prompt(
        self,
        model: Model,
        given: str | list[int],
        pictures: Sequence[Picture],
        recent: list[Reading],
    ) -> Prompt:
        tokenizer, context = model.tokenizer, model.limits.context
        if isinstance(given, str):
            tokenizer.refuse_huge(given, context, "the prompt")
            tokens = tokenizer.with_bos(*tokenizer.encode([given]))
        else:
            tokens = rule.token_ids(given, "bad prompt: expected text or token ids")
        if not len(tokens):
            raise RowError("empty prompt: it has no tokens")
        rule.check_length(len(tokens), context)
        tokens = numbered(tokens, pictures) if pictures else tokens
        rule.check_tokens(Fan.to_last(tokens), model.limits)
        text = given if isinstance(given, str) else None
        if not self.echo:
            return Prompt(tokens, text, len(tokens) - 1, None, pictures)
        earlier = max(recent, key=lambda r: common_prefix(r.tokens, tokens), default=None)
        known = max(common_prefix(earlier.tokens, tokens) - 1, 0) if earlier else 0
        return Prompt(tokens, text, known, earlier)


def prompt_texts(tokenizer: Tokenizer, prompt: Prompt) -> list[str]:
    """The tokens' texts, which join to the prompt. What the tokenizer added has none."""
    texts = tokenizer.speller.spell(prompt.tokens.tolist())
    if prompt.text is None:
        return texts
    added = len(tokenizer.opening)
    if added and prompt.text.startswith(texts[0]):
        added = 0
    texts[:added] = [""] * added
    if "".join(texts) == f" {prompt.text}" and tokenizer.speller.adds_space:
        texts[added] = texts[added][1:]
    return texts if "".join(texts) == prompt.text else _as_written(tokenizer, prompt.text, texts)


def _as_written(tokenizer: Tokenizer, text: str, spelt: list[str]) -> list[str]:
    """Each token's part of a text that the tokenizer changed, by NFC or lower case for example."""
    found = tokenizer.hf(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in found:
        raise RowError("bad prompt: the tokenizer rewrites it and gives no offsets; send token ids")
    spans = found["offset_mapping"]
    starts = [0] * min(len(spelt) - len(spans) + 1, len(spelt))  # any opening tokens, and the first
    for ((_, earlier_end), (start, _)), own in zip(
        pairwise(spans), spelt[len(starts) :], strict=True
    ):
        between = text[earlier_end:start]  # offsets may leave out a token's opening spaces
        starts.append(start - (len(between) - len(between.rstrip(" "))) * own.startswith(" "))
    return [text[start:end] for start, end in pairwise([*accumulate(starts, max), len(text)])]


def _recent(model: Model) -> deque[Reading]:
    return model.memo(EchoTask, lambda: deque[Reading](maxlen=_REMEMBERED))


def _joined(prompt: Prompt, log_probs: np.ndarray, top: np.ndarray) -> Reading:
    earlier, known = prompt.earlier, prompt.known
    if earlier is None:
        return Reading(prompt.tokens, log_probs.copy(), top.copy())
    return Reading(
        prompt.tokens,
        np.concatenate([earlier.log_probs[:known], log_probs]),
        np.concatenate([earlier.top[:known, :, : top.shape[2]], top]),
    )
