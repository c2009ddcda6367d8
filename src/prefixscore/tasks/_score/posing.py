"""From a row's cells to the texts that `score` puts to the model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from prefixscore._engine.trie.ragged import Tokens
from prefixscore._errors import RowError
from prefixscore._images.files import ImageFile
from prefixscore._labels.asking.baseline import BLANK, KINDS, NO_CONTENT
from prefixscore._labels.asking.examples import Draw, Example, after_examples, after_turns, digest
from prefixscore._labels.asking.letters import OPTIONS, Order, gap_after, lettered
from prefixscore._labels.asking.orders import Posed
from prefixscore._table.cells import as_python
from prefixscore._table.chat_task import TOOLS
from prefixscore._table.image_task import Marked
from prefixscore._table.task import Row
from prefixscore._text import rule
from prefixscore._text.chat import Chat
from prefixscore._text.messages import holds_messages, parse_messages, text_of
from prefixscore._text.rule import TextRow
from prefixscore._text.template import Template
from prefixscore._text.tokenizer import Tokenizer

_PLACE = f"{{{OPTIONS}}}"


@dataclass(frozen=True)
class Wording:
    """Its fields are the task's options of the same names."""

    template: str | None
    prompt_column: str
    baseline: str | None
    candidate_prefix: str
    candidate_suffix: str
    chat: bool
    end_turn: bool
    letters: bool
    rotations: Any
    normalize: str | None
    image_column: Sequence[str] | None

    @cached_property
    def _template(self) -> Template | None:
        if self.template is None:
            return None
        return Template(self.template, may_be_fixed=bool(self.image_column))

    @cached_property
    def _baseline(self) -> Template | None:
        is_text = self.baseline is not None and self.baseline not in KINDS
        return Template(str(self.baseline), may_be_fixed=True) if is_text else None

    @cached_property
    def _affixed(self) -> Any:
        return lru_cache(64)(affixed)  # rows that offer the same labels then share one tuple

    @property
    def lists_options(self) -> bool:
        return bool(self._template and OPTIONS in self._template.columns)

    @cached_property
    def prompt_columns(self) -> list[str]:
        return self._read_by(self._template) if self._template else [self.prompt_column]

    @property
    def baseline_columns(self) -> list[str]:
        return self._read_by(self._baseline) if self._baseline else []

    def posed(
        self,
        marked: Marked,
        candidates: list[Any],
        draw: Draw | None,
        chat_about: Callable[[list[ImageFile]], Chat],
        tokenizer: Tokenizer,
    ) -> Posed:
        row = marked.row
        if not (self.template is not None or self.chat or self.letters or draw):
            prompt = as_python(row[self.prompt_column])
            if prompt is not None and not isinstance(prompt, str):
                return self._of_ids(prompt, candidates, tokenizer)
        texts = as_texts(candidates)
        orders = self._orders(row, texts)
        examples, warnings = draw.before({self._about(marked): _bare(texts)}) if draw else ([], ())
        if self.chat:
            chat = chat_about([*marked.files, *(file for one in examples for file in one.images)])

        def after(prompt: Any, order: Order) -> TextRow:
            if not self.chat:
                replies = self._replies(prompt, order.replies)
                return TextRow(after_examples(examples, prompt), replies, warnings)
            slot = chat.slot(after_turns(examples, prompt), row.get(TOOLS))
            if self.end_turn and not slot.end:
                raise RowError("no end of turn: the chat template writes nothing after a reply")
            replies = self._replies(prompt, order.replies, slot.end if self.end_turn else "")
            return TextRow(slot.prompt, replies, warnings + slot.warnings, pictures=slot.pictures)

        asked = [after(marked.before(self._prompt(row, order)), order) for order in orders]
        if not (self._baseline or self.baseline == BLANK):
            return Posed(asked)
        return Posed(asked, [after(self._baseline_prompt(row, order), order) for order in orders])

    def solved(self, marked: Marked, candidates: list[Any], right: int) -> Example:
        texts = as_texts(candidates)
        order = self._orders(marked.row, texts)[0]
        prompt = marked.before(self._prompt(marked.row, order))
        if self.chat:
            parse_messages(prompt)  # so that bad ones are refused now
        reply = self._replies(prompt, order.replies)[right]
        return Example(prompt, reply, texts[right].strip(), self._about(marked), marked.files)

    def _read_by(self, template: Template) -> list[str]:
        return [name for name in template.columns if not (self.letters and name == OPTIONS)]

    def _about(self, marked: Marked) -> str:
        cells = [as_python(marked.row.get(name)) for name in self.prompt_columns]
        if self.chat and not self._template and cells[0] is not None:  # a chat has many spellings
            cells = [[(one["role"], text_of(one)) for one in parse_messages(cells[0])]]
        return digest(*cells, *marked.first)

    def _orders(self, row: Row, texts: tuple[str, ...]) -> list[Order]:
        return lettered(texts, self.rotations) if self.letters else [Order("", texts)]

    def _prompt(self, row: Row, order: Order) -> Any:
        if self._template:
            return self._filled(self._template, row, order)
        if (prompt := as_python(row[self.prompt_column])) is None:
            raise RowError("null prompt")
        # Options that were pasted into written-out messages would be parsed with them.
        is_text = isinstance(prompt, str) and not (self.chat and holds_messages(prompt))
        if not is_text and (self.letters or not self.chat):
            needed_by = "--letters" if self.letters else "--examples"
            raise RowError(f"bad prompt: with {needed_by}, it must be text")
        if self.letters and _PLACE not in prompt:
            raise RowError(f"bad prompt: with --letters, it must have {_PLACE} in it")
        return prompt.replace(_PLACE, order.listing) if self.letters else prompt

    def _baseline_prompt(self, row: Row, order: Order) -> str:
        if self._baseline:
            text = self._filled(self._baseline, row, order)
            is_a_cell = self.letters and not self._template  # then it is written as the prompt is
            return text.replace(_PLACE, order.listing) if is_a_cell else text
        return self._prompt(dict.fromkeys(self.prompt_columns, NO_CONTENT), order)

    def _filled(self, template: Template, row: Row, order: Order) -> str:
        return template.render({**row, OPTIONS: order.listing} if self.letters else row)

    def _replies(self, prompt: Any, texts: tuple[str, ...], end: str = "") -> tuple[str, ...]:
        before = self.candidate_prefix
        if self.letters and not (before or self.chat):
            before = gap_after(prompt)
        return self._affixed(texts, before, self.candidate_suffix + end)

    def _of_ids(self, prompt: Any, candidates: list[Any], tokenizer: Tokenizer) -> Posed:
        ids = rule.token_ids(
            prompt, "bad prompt: expected text or token ids (messages need the chat option)"
        )
        if self.candidate_prefix or self.candidate_suffix or self.normalize == "char":
            raise RowError("bad candidates: token ids have no characters to count or add text to")
        if self._baseline or self.baseline == BLANK:
            raise RowError("bad baseline: it is text, but the prompt is token ids")
        complaint = "bad candidates: after a prompt of token ids, each must be token ids too"
        listed: Iterable[Any] = ([] if own == "" else own for own in map(as_python, candidates))
        branches: list[Tokens] = [rule.token_ids(own, complaint) for own in listed]
        return Posed([rule.join_ids(tokenizer, ids, branches)])


def affixed(texts: tuple[str, ...], before: str, after: str) -> tuple[str, ...]:
    """A blank option stays blank."""
    return tuple(text and before + text + after for text in texts) if before or after else texts


def as_texts(candidates: Sequence[Any]) -> tuple[str, ...]:
    if set(map(type, candidates)) != {str}:
        for index, candidate in enumerate(candidates):
            if not (isinstance(candidate, str) or rule.is_integer(candidate)):
                kind = type(candidate).__name__
                raise RowError(f"bad candidates: candidate {index} is a {kind}, not text")
        return tuple(map(str, candidates))
    return tuple(candidates)


def _bare(texts: Sequence[str]) -> set[str]:
    return {text.strip() for text in texts}
