"""Accuracy under every gold format at once, so that one can be chosen when all rows are in."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from prefixscore._table.gold import accuracy_text, chosen_formats


def judge(found: Mapping[str, list[int]], candidates: Sequence[object], best: int) -> Iterator[str]:
    """The tallies that one row counts in. `found` has its gold's readings."""
    yield "rows"
    for name, right in found.items():
        yield name
        if any(candidates[index] == candidates[best] for index in right):
            yield f"{name} right"


def accuracy_lines(totals: Counter[str], column: str, asked: str) -> list[tuple[str, str]]:
    name, *rivals = chosen_formats(asked, totals)
    judged, right = totals[name], totals[f"{name} right"]
    if not judged:
        how = "" if asked == "auto" else f" as {asked}"
        return [("Accuracy", f"no row was judged, as {column!r} names no candidate{how}")]
    lines = [("Accuracy", f"{accuracy_text(right, judged)}, reading {column!r} as {name}")]
    for rival in rivals:
        if (other := totals[f"{rival} right"]) != right:
            text = f"{accuracy_text(other, judged)}, reading it as {rival}"
            lines.append(("Or", f"{text}. Both fit, so choose with --gold-format"))
    if unusable := totals["rows"] - judged:
        lines.append(("Not judged", f"{unusable:,} where {column!r} names no candidate as {name}"))
    return lines
