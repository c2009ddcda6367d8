"""The loss task: how surprising is each response, given its instruction?"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, tee
from typing import Literal

import numpy as np
import pyarrow as pa

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.ragged import Flags, Tokens
from prefixscore._errors import RowError, UsageError, check_finite, each, or_raise
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.image_task import ImageTask
from prefixscore._table.losses import loss_metrics, report_losses, tally_losses
from prefixscore._table.task import Result, Row
from prefixscore._text import rule
from prefixscore._text.conversation import Conversation
from prefixscore._text.rule import TextRow
from prefixscore.tasks._instruction.sample import Response
from prefixscore.tasks._instruction.task import InstructionTask


@dataclass(frozen=True, slots=True)
class LossRequest:
    responses: list[Response]
    """The response after its prompt and, for the IFD, by itself."""

    @property
    def fans(self) -> list[Fan]:
        return [response.row.fan for response in self.responses]

    @property
    def size(self) -> int:
        return sum(fan.size for fan in self.fans)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.responses[0].row.warnings

    @property
    def tokens(self) -> Tokens:
        return self.fans[0].paths()[0]

    @property
    def labelled(self) -> Flags:
        return np.pad(self.responses[0].turns >= 0, (len(self.fans[0].stem), 0))


@dataclass(frozen=True, kw_only=True)
class LossTask(InstructionTask[LossRequest], ImageTask[LossRequest]):
    """Adds the response's `loss`, `perplexity` and `num_tokens` to instruction rows."""

    name = "loss"

    ifd: bool = option(False, help="Also give the loss with no prompt, and the ratio of the two.")
    truncate: Literal["left"] | None = option(None, help="Cut a prompt that is too long.")

    def required_columns(self) -> list[tuple[str, ...]]:
        return [*super().required_columns(), *((name,) for name in self._image_columns)]

    def optional_columns(self) -> list[str]:
        return [*super().optional_columns(), *ImageTask.optional_columns(self)]

    def prompt_columns(self) -> list[str]:
        return [*self._image_columns, *super().prompt_columns()]

    def message_columns(self) -> list[str]:
        return [self.messages_column or self.instruction_column] * self._is_chat

    def result_fields(self) -> list[pa.Field]:
        fields = {"loss": pa.float64(), "perplexity": pa.float64(), "num_tokens": pa.int32()}
        if self.ifd:
            fields |= {"unconditional_loss": pa.float64(), "ifd": pa.float64()}
        if self.messages_column or self.turns == "all":
            fields["turn_losses"] = pa.list_(pa.float64())
        return list(pa.schema(fields))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ifd and self.messages_column:
            raise UsageError("--ifd is for instructions, and the input holds conversations")
        if self.ifd and self.turns == "all":
            raise UsageError("--ifd is for one response, so it cannot be used with --turns all")

    @property
    def _ends_turn(self) -> bool:
        # An instruction's loss is that of its response alone, with or without a chat template.
        return bool(self.append_eos or self.messages_column or self.turns == "all")

    def check(self, model: Model) -> None:
        super().check(model)
        self._check_tokenizer(model)

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[LossRequest | RowError]:
        tokenizer, limits, cut = model.tokenizer, model.limits, self.truncate is not None

        def conversation(row: Row) -> Conversation:
            row, marks, images = self.marked(row)
            return self._conversation(self._chat_about(model, images), row, marks)

        def of_conversation(whole: Conversation) -> Response:
            may_drop = cut and not whole.pictures
            found = tokenizer.excess(whole.text, limits.context, at_end=True) if may_drop else None
            dropped = len(whole.text) - found[0] if found else 0
            if not 0 < dropped < min(whole.replies.values(), default=(0, 0))[0]:
                tokenizer.refuse_huge(whole.text, limits.context, "the conversation")
                return self._labelled(model, whole)
            response = self._labelled(model, whole.from_character(dropped))
            return replace(response, row=replace(response.row, dropped=dropped))

        def of_texts(texts: Iterable[TextRow | RowError]) -> Iterator[Response | RowError]:
            bounded = each(lambda row: rule.bound(tokenizer, row, limits.context, cut=cut), texts)
            return self._responses(model, rule.encode_rows(tokenizer, bounded))

        def request(*forms: Response | RowError) -> LossRequest:
            return LossRequest(
                [
                    replace(form, row=rule.fit_model(tokenizer, form.row, limits, cut=cut))
                    for form in map(or_raise, forms)
                ]
            )

        if self._is_chat:
            chats = tee(each(conversation, rows), 1 + self.ifd)
            streams = [each(of_conversation, chats[0])]
            if self.ifd and self.image_column:  # or thousands of rows would wait with their images
                alone = each(_last_reply, chats[1])
                streams.append(response for row in alone for response in of_texts([row]))
            else:
                streams += [of_texts(each(_last_reply, copy)) for copy in chats[1:]]
        else:
            texts = tee(each(partial(self._texts, model), rows), 1 + self.ifd)
            streams = [of_texts(texts[0])]
            streams += [of_texts(each(lambda row: replace(row, prompt=""), t)) for t in texts[1:]]
        return each(request, *streams)

    def run(self, model: Model, rows: Sequence[LossRequest]) -> Iterator[Result | RowError]:
        scores = model.engine.score([fan for row in rows for fan in row.fans])
        losses = iter(np.split(np.abs(scores.log_probs), scores.offsets[1:]))
        return each(_as_row, rows, (list(islice(losses, len(row.responses))) for row in rows))

    def tally(self, table: pa.Table) -> Counter[str]:
        columns = (table[self.column_prefix + name] for name in ("loss", "num_tokens"))
        return tally_losses(*(column.to_pylist() for column in columns))

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        return loss_metrics(totals)

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        return report_losses(totals, "response tokens")


def _last_reply(whole: Conversation) -> TextRow:
    start, _ = max(whole.replies.values())
    return TextRow("", (whole.text[start:],))


def _as_row(row: LossRequest, token_losses: list[np.ndarray]) -> Result:
    own, turns = token_losses[0], row.responses[0].turns
    losses = [own[turns >= 0].mean(), *map(np.mean, token_losses[1:])]
    check_finite(losses, what="loss")
    with np.errstate(over="ignore"):
        result: Result = {"loss": losses[0], "perplexity": np.exp(losses[0])}
    if len(losses) > 1:
        result["unconditional_loss"] = losses[1]
        result["ifd"] = losses[0] / losses[1] if losses[1] else None
    each_turn = (own[turns == turn] for turn in range(turns.max() + 1))
    result["turn_losses"] = [turn.mean() if len(turn) else None for turn in each_turn]
    return result | {"num_tokens": (turns >= 0).sum(), "warnings": row.warnings}
