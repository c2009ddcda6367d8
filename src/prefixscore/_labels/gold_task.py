"""The options of every task that has gold among candidates, and one format for a whole input."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any, Self, TypeVar

from prefixscore._errors import UsageError
from prefixscore._labels.gold import FORMATS, KEYS, LABELS, GoldFormat, parse_labels
from prefixscore._options import option
from prefixscore._table.image_task import ImageTask
from prefixscore._table.task import Prepared

GOLD_OPTIONS = ("gold_column", "gold_format", "gold_labels")
WITH_GOLD = "with gold"
"""A tally's key for how many gold values there are, whether or not a format fits them."""
HOW_TO_SETTLE = "Choose with --gold-format, or give each candidate's value with --gold-labels"

_Reading = TypeVar("_Reading")
_Sums = Mapping[str, Counter[str]]
"""For each format, the sums over the gold values that it fits."""


def tally_readings(
    group: str, found: Mapping[str, _Reading], judge: Callable[[_Reading], Mapping[str, Any]]
) -> dict[str, Any]:
    """One gold value's share of the tallies under every format, to choose one when all are in.

    The values of a `group` are read in one format. `judge` gives the sums for one reading.
    """
    tally = {}
    for name, reading in found.items():
        for measure, value in {**judge(reading), "judged": 1}.items():
            tally[f"{name}\t{measure}\t{group}"] = value
    for name, other in permutations(found, 2):
        tally[f"{name}\tsame as {other}\t{group}"] = int(found[name] == found[other])
    return tally


@dataclass(frozen=True)
class Verdict:
    """How a whole input's gold is read."""

    formats: Mapping[str, str]
    """For each group that is judged. It is empty if any is in doubt."""
    sums: Counter[str]
    """Under those formats."""
    doubts: Mapping[str, list[str]]
    """For a group that cannot be read, the formats that fit it equally and disagree."""
    left_out: int
    """How many gold values are not judged."""

    @property
    def judged(self) -> int:
        return self.sums["judged"]

    def left_out_lines(self, which: str) -> list[tuple[str, str]]:
        return [("Not judged", f"{self.left_out:,} {which}")] if self.left_out else []

    def doubt_texts(self) -> Iterator[str]:
        for group, names in self.doubts.items():
            fits = " and ".join(f"as {name}" for name in names)
            whose = f"the gold of {group}" if group else "the gold"
            yield f"{whose} fits {fits}, which disagree. {HOW_TO_SETTLE}"

    def __str__(self) -> str:
        if len(names := set(self.formats.values())) == 1:
            return f"as {names.pop()}"
        return ", ".join(f"as {name} for {group}" for group, name in self.formats.items())


@dataclass(frozen=True, kw_only=True)
class GoldTask(ImageTask[Prepared]):
    gold_column: str | None = option(None, help="The column that names the right candidate.")
    gold_format: GoldFormat = option(
        "auto", help="How gold names a candidate. auto takes the format that fits the most rows."
    )
    gold_labels: Sequence[str] | None = option(
        None, help="The gold value of each candidate, in their order, such as 1,0."
    )
    _formats: Mapping[str, str] | None = field(default=None, repr=False)
    """For each group, once the task is settled."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gold_labels is not None:
            object.__setattr__(self, "gold_labels", parse_labels(self.gold_labels))
            if self.gold_format != "auto":
                raise UsageError("give either --gold-labels or --gold-format, not both")

    def identity(self) -> dict[str, Any]:
        """Gold changes only the summary, and private fields follow from the input."""
        given = super().identity().items()
        return {name: own for name, own in given if name not in GOLD_OPTIONS and name[0] != "_"}

    def verdict(self, totals: Counter[str]) -> Verdict:
        groups = _by_group(totals)
        if self._formats is None:
            chosen = _chosen(LABELS if self.gold_labels else self.gold_format, groups)
        else:
            chosen = {group: [name] for group, name in self._formats.items() if group in groups}
        doubts = {group: names for group, names in chosen.items() if len(names) > 1}
        formats = {} if doubts else {group: name for group, [name] in chosen.items()}
        sums: Counter[str] = Counter()
        for group, name in formats.items():
            sums.update(groups[group][name])
        return Verdict(formats, sums, doubts, totals[WITH_GOLD] - sums["judged"])

    def settled(self, totals: Counter[str]) -> Self:
        """This task with the formats of a whole input, so that no part is read in another way."""
        return replace(self, _formats=self.verdict(totals).formats)

    def _settled_reading(self, group: str, found: Mapping[str, _Reading]) -> _Reading | None:
        assert self._formats is not None, "only a settled task can judge one row"
        return found.get(self._formats.get(group, ""))


def _by_group(totals: Counter[str]) -> dict[str, _Sums]:
    groups: dict[str, _Sums] = defaultdict(lambda: defaultdict(Counter))
    for key, value in totals.items():
        if "\t" in key:
            name, measure, group = key.split("\t", 2)
            groups[group][name][measure] = value
    return dict(sorted(groups.items()))


def _chosen(asked: str, groups: Mapping[str, _Sums]) -> dict[str, list[str]]:
    """What was asked for holds for the groups that it fits, and if it fits none, none is read."""
    fitted = {group: [asked] for group, sums in groups.items() if sums[asked]["judged"]}
    if asked != "auto" and not fitted:
        return {}
    return {group: fitted.get(group) or _best_fitting(sums) for group, sums in groups.items()}


def _best_fitting(sums: _Sums) -> list[str]:
    """The format that fits the most values, and then those that tie with it and disagree."""
    fits = {name: sums[name]["judged"] for name in (KEYS, *FORMATS)}
    first, *tied = (name for name, count in fits.items() if count == max(fits.values()))
    if first == KEYS:  # the user wrote them for this
        return [first]
    return [first, *(name for name in tied if sums[first][f"same as {name}"] < fits[first])]
