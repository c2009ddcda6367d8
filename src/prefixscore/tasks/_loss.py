"""The loss task: how surprising is each response, given its instruction?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from prefixscore._engine.paths import Path, PathScores
from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._text import rule
from prefixscore.tasks._instruction import InstructionTask
from prefixscore.tasks._loss_summary import report_losses, tally_losses
from prefixscore.tasks._task import Result, Row


@dataclass(frozen=True, slots=True)
class LossRequest:
    paths: list[Path]
    """The response after its prompt and, for the IFD, by itself."""
    warnings: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(len(path.tokens) for path in self.paths)


@dataclass(frozen=True, kw_only=True)
class LossTask(InstructionTask[LossRequest]):
    """Adds the response's `loss`, `perplexity` and `num_tokens` to instruction rows."""

    _name = "loss"

    ifd: bool = option(False, help="Also give the loss with no prompt, and the ratio of the two.")
    truncate: Literal["left"] | None = option(None, help="Cut a prompt that is too long.")

    def _result_fields(self) -> list[pa.Field]:
        fields = {"loss": pa.float64(), "perplexity": pa.float64(), "num_tokens": pa.int32()}
        if self.ifd:
            fields |= {"unconditional_loss": pa.float64(), "ifd": pa.float64()}
        return list(pa.schema(fields))

    def _check(self, model: Model) -> None:
        model.check_causal()
        self._check_tokenizer(model.tokenizer)

    def _load(self, model: Model) -> None:
        _ = model.engine

    def _prepare(self, model: Model, row: Row) -> LossRequest:
        tokenizer, backbone = model.tokenizer, model.engine.backbone
        forms = [self._encode(tokenizer, row)]
        if self.ifd:
            forms.append(self._encode_after(tokenizer, "", row))
        truncate = self.truncate is not None
        forms = [rule.fit_context(tokenizer, f, backbone.context, truncate=truncate) for f in forms]
        for form in forms:
            rule.check_vocabulary(form, backbone.vocabulary)
        return LossRequest([Path(f.paths[0], f.starts[0]) for f in forms], forms[0].warnings)

    def _run(self, model: Model, rows: Sequence[LossRequest]) -> list[Result | RowError]:
        scores = iter(model.engine.log_probs([path for row in rows for path in row.paths]))
        return [_as_row([next(scores) for _ in row.paths], row.warnings) for row in rows]

    def _tally(self, table: pa.Table) -> Counter[str]:
        columns = (table[self.column_prefix + name] for name in ("loss", "num_tokens"))
        return tally_losses(*(column.to_pylist() for column in columns))

    def _report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        return report_losses(totals, "response tokens")


def _as_row(scores: list[PathScores], warnings: tuple[str, ...]) -> Result | RowError:
    losses = [abs(float(path.log_probs.mean())) for path in scores]
    if not np.isfinite(losses).all():
        return RowError("non-finite loss: the model gave NaN or infinity; try --dtype float32")
    with np.errstate(over="ignore"):
        result: Result = {"loss": losses[0], "perplexity": np.exp(losses[0])}
    if len(losses) > 1:
        result["unconditional_loss"] = losses[1]
        result["ifd"] = losses[0] / losses[1] if losses[1] else None
    return result | {"num_tokens": len(scores[0].log_probs), "warnings": warnings}
