"""The options that `score` and `decide` share for how they ask."""

import json
import os
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from prefixscore._errors import RowError, UsageError
from prefixscore._labels.asking.baseline import NONE, SAMPLE
from prefixscore._labels.asking.examples import Draw, Example, names_in, subject_of
from prefixscore._labels.asking.letters import lettered, parse_rotations
from prefixscore._labels.asking.orders import CONSISTENCY
from prefixscore._labels.gold_task import GoldTask, tally_readings
from prefixscore._model import Model
from prefixscore._options import flag, option
from prefixscore._table.cells import is_absent
from prefixscore._table.column_names import find_column
from prefixscore._table.task import Prepared, Row

_USUAL_SHOTS = 5
_ROTATED = "rotated rows"
_Found = TypeVar("_Found")


@dataclass(frozen=True, kw_only=True)
class AskingTask(GoldTask[Prepared]):
    """Its prepared rows have `asked`: an `Asked` for each question that is put to the model."""

    examples: str | os.PathLike[str] | Sequence[Row] | None = option(
        None, help="Labelled rows, of which a few are shown, solved, before each row."
    )
    examples_split: str | None = option(None, help="The split of --examples, if it has several.")
    shots: int | None = option(
        None, minimum=1, help="How many examples to show. Default: 5, or all if there are fewer."
    )
    examples_by: str | None = option(
        None, help="Draw examples for each value of this column, or source_file for each file."
    )
    letters: bool = option(False, help="List the options as 'A. text', and score the letters.")
    rotations: int | str | None = option(
        None, help="With --letters, average over this many cyclic orders of the options."
    )
    baseline: str | None = None
    _draws: Mapping[str, Draw] | None = field(default=None, repr=False)
    """By their names, once the examples have been read."""
    _means: Sequence[Sequence[float]] = field(default=(), repr=False)
    """The sample baseline, once a job has measured it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("examples_split", "shots", "examples_by"):
            if getattr(self, name) is not None and self.examples is None:
                raise UsageError(f"{flag(name)} needs --examples")
        if self.rotations is not None:
            object.__setattr__(self, "rotations", parse_rotations(self.rotations))
            if not self.letters:
                raise UsageError("--rotations needs --letters")

    @abstractmethod
    def _golds(self, row: Row) -> Iterable[tuple[str, Mapping[str, Any]]]:
        """For each gold value of an example's row: its group, and its reading in each format."""

    @abstractmethod
    def examples_in(self, row: Row) -> Iterable[tuple[str, Example]]:
        """The examples in a row, each with the kind of question that it serves. It is settled."""

    def _check_fixed(self, labels: Sequence[Sequence[str]] | None) -> None:
        """`labels` has the options of each question, if they are the same in every row."""
        if self.baseline == SAMPLE and labels is None:
            raise UsageError("--baseline sample needs the same labels in every row, from a file")
        for options in (labels or ()) if self.letters else ():
            self._check_letters(options)

    @staticmethod
    def _check_letters(options: Sequence[str]) -> None:
        try:
            lettered(options, None)
        except RowError as error:
            raise UsageError(str(error)) from None

    @property
    def has_baseline(self) -> bool:
        return self.baseline not in (None, NONE)

    @property
    def lacks_examples(self) -> bool:
        return self.examples is not None and self._draws is None

    def with_examples(self, rows: Sequence[tuple[str, Row]]) -> Self:
        """This task with its draw from these rows. Each comes with its place, for an error."""

        def found_in(find: Callable[[Row], Iterable[_Found]]) -> Iterator[tuple[Row, _Found]]:
            for place, row in rows:
                try:
                    yield from ((row, found) for found in find(row))
                except RowError as error:
                    raise UsageError(f"--examples: {place}: {error}") from None

        tally: Counter[str] = Counter()
        for _, (group, readings) in found_in(self._golds):
            tally.update(tally_readings(group, readings, lambda _: {}))
        if doubt := next(self.verdict(tally).doubt_texts(), None):
            raise UsageError(f"--examples: {doubt}")
        settled, pools = self.settled(tally), defaultdict(list)

        def named(row: Row) -> list[tuple[str, Example]]:
            return [(self._draw_name(row, kind), one) for kind, one in settled.examples_in(row)]

        for _, (name, example) in found_in(named):
            pools[name].append(example)
        if not pools:
            raise UsageError("--examples has no row with gold")
        if self._draws_by_file:
            _check_told_apart({str(row.get(self.examples_by or "")) for _, row in rows})
        shots = self.shots or _USUAL_SHOTS
        draws = {name: Draw.of(pool, shots, f"{self.seed} {name}") for name, pool in pools.items()}
        for name, draw in draws.items():
            if len(draw.shown) < (self.shots or 0):
                has = f"{len(draw.shown)} for {name}" if name else len(draw.shown)
                raise UsageError(f"--shots is {self.shots}, but --examples has only {has}")
        return replace(self, _draws=draws)

    def with_means(self, means: Sequence[Sequence[float]]) -> Self:
        return replace(self, _means=means)

    def _draw_for(self, row: Row, *kinds: str) -> Draw | None:
        """That of the first of these kinds of question which has one."""
        if self.examples is None:
            return None
        assert self._draws is not None, "the examples are read before any row is prepared"
        names = [self._draw_name(row, kind) for kind in kinds]
        if not (name := [name for name in names if name in self._draws]):
            raise RowError(f"no examples: --examples has none for {names[-1]:.120}")
        return self._draws[name[0]]

    def _draw_name(self, row: Row, kind: str) -> str:
        if not self.examples_by:
            return kind
        if is_absent(value := row.get(self.examples_by)):
            raise RowError(f"null field: --examples-by needs {self.examples_by!r}")
        value = subject_of(str(value)) if self._draws_by_file else str(value).strip()
        return f"{kind} of {value!r}" if kind else repr(value)

    @property
    def _draws_by_file(self) -> bool:
        return self.examples_by == self.column_prefix + "source_file"

    def _group_columns(self) -> list[str]:
        """The input's own column that chooses a row's examples, if there is one."""
        return [self.examples_by] if self.examples_by and not self._draws_by_file else []

    def optional_columns(self) -> list[str]:
        by_file = [self.examples_by] if self.examples_by and self._draws_by_file else []
        return [*super().optional_columns(), *by_file]

    def for_columns(self, names: Collection[str]) -> Self:
        """The examples need gold, but the rows to be labelled may have none."""
        if self._draws and self.gold_column and not find_column(self.gold_column, names):
            return replace(self, gold_column=None, gold_labels=None)
        return self

    def identity(self) -> dict[str, Any]:
        """The draw stands for the file, which may move or be read by other flags."""
        draws = {
            name: asdict(draw, dict_factory=_no_images)
            for name, draw in (self._draws or {}).items()
        }
        return super().identity() | {"examples": json.loads(json.dumps(draws, default=str)) or None}

    def load(self, model: Model) -> None:
        if self.baseline == SAMPLE and not self._means:
            raise UsageError(
                "--baseline sample is measured over a whole input, so it needs a batch job"
            )
        super().load(model)

    def _consistency_fields(self) -> list[pa.Field]:
        return [pa.field(CONSISTENCY, pa.float64())] * bool(self.rotations)

    def _consistency_tally(self, table: pa.Table) -> Counter[str]:
        if not self.rotations:
            return Counter()
        shares = table[self.column_prefix + CONSISTENCY].drop_null()
        return Counter({CONSISTENCY: pc.sum(shares).as_py() or 0, _ROTATED: len(shares)})

    def _consistency_metrics(self, totals: Counter[str]) -> dict[str, float]:
        return {CONSISTENCY: totals[CONSISTENCY] / totals[_ROTATED]} if totals[_ROTATED] else {}

    def _consistency_lines(self, totals: Counter[str]) -> list[tuple[str, str]]:
        shares = self._consistency_metrics(totals).values()
        return [("Consistency", f"{s:.1%} of the orders agree with the pick") for s in shares]


def _no_images(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    """An example's prompt has their digests."""
    return {name: value for name, value in entries if name != "images"}


def _check_told_apart(files: Iterable[str]) -> None:
    """`anatomy/dev/0.parquet` and `law/dev/0.parquet` would share one draw."""
    first: dict[str, str] = {}
    for file in sorted(files):
        if names_in(other := first.setdefault(subject_of(file), file)) != names_in(file):
            raise UsageError(
                f"--examples-by matches files by their names, which do not tell {other} from "
                f"{file}; rename them, or draw by a column"
            )
