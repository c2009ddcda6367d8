"""The loss task: how surprising is each response, given its instruction?"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import Literal

import numpy as np
import pyarrow as pa

from prefixscore._engine.paths import Fan, joint_cost
from prefixscore._errors import NOT_FINITE, RowError, each, or_raise
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.losses import report_losses, tally_losses
from prefixscore._table.task import Result, Row
from prefixscore._text import rule
from prefixscore._text.rule import EncodedRow
from prefixscore.tasks._instruction.task import InstructionTask


@dataclass(frozen=True, slots=True)
class LossRequest:
    fans: list[Fan]
    """The response after its prompt and, for the IFD, by itself."""
    warnings: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(fan.size for fan in self.fans)


@dataclass(frozen=True, kw_only=True)
class LossTask(InstructionTask[LossRequest]):
    """Adds the response's `loss`, `perplexity` and `num_tokens` to instruction rows."""

    name = "loss"

    ifd: bool = option(False, help="Also give the loss with no prompt, and the ratio of the two.")
    truncate: Literal["left"] | None = option(None, help="Cut a prompt that is too long.")

    def result_fields(self) -> list[pa.Field]:
        fields = {"loss": pa.float64(), "perplexity": pa.float64(), "num_tokens": pa.int32()}
        if self.ifd:
            fields |= {"unconditional_loss": pa.float64(), "ifd": pa.float64()}
        return list(pa.schema(fields))

    def check(self, model: Model) -> None:
        model.check_causal()
        self._check_tokenizer(model.tokenizer)

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[LossRequest | RowError]:
        tokenizer, cut = model.tokenizer, self.truncate is not None

        def request(forms: tuple[EncodedRow | RowError, ...]) -> LossRequest:
            fitted = [rule.fit_model(tokenizer, or_raise(f), model.limits, cut=cut) for f in forms]
            return LossRequest([form.fan for form in fitted], fitted[0].warnings)

        streams = [
            self._encode(tokenizer, copy, with_prompt=number == 0)
            for number, copy in enumerate(tee(rows, 2 if self.ifd else 1))
        ]
        return each(request, zip(*streams, strict=True))

    def run(self, model: Model, rows: Sequence[LossRequest]) -> list[Result | RowError]:
        scores = model.engine.score([fan for row in rows for fan in row.fans])
        losses = np.abs(scores.totals() / scores.lengths).reshape(len(rows), -1)
        return list(map(_as_row, rows, losses.tolist()))

    def cost(self, rows: Sequence[LossRequest]) -> int:
        return joint_cost([fan for row in rows for fan in row.fans])

    def tally(self, table: pa.Table) -> Counter[str]:
        columns = (table[self.column_prefix + name] for name in ("loss", "num_tokens"))
        return tally_losses(*(column.to_pylist() for column in columns))

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        return report_losses(totals, "response tokens")


def _as_row(row: LossRequest, losses: list[float]) -> Result | RowError:
    if not np.isfinite(losses).all():
        return RowError(f"non-finite loss: {NOT_FINITE}")
    with np.errstate(over="ignore"):
        result: Result = {"loss": losses[0], "perplexity": np.exp(losses[0])}
    if len(losses) > 1:
        result["unconditional_loss"] = losses[1]
        result["ifd"] = losses[0] / losses[1] if losses[1] else None
    return result | {"num_tokens": row.fans[0].branches.longest, "warnings": row.warnings}
