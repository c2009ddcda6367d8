"""The report in a terminal."""

from collections.abc import Iterable, Iterator

from rich.cells import cell_len, set_cell_size

from prefixscore._batch.store.summary import aligned
from prefixscore._report.show.charts import Bars
from prefixscore._report.show.sections import Section

_WIDEST_CELL, _LONGEST_BAR = 60, 40


def as_text(sections: Iterable[Section]) -> str:
    return "\n\n".join("\n".join(_lines(section)) for section in sections)


def _lines(section: Section) -> Iterator[str]:
    yield _printable(section.title)
    body = [section.note] if section.note else []
    body += aligned((label, _printable(text)) for label, text in section.lines).splitlines()
    if section.table:
        rows = [list(section.table[0]), *(list(row.values()) for row in section.table)]
        body += _table([[_shortened(_printable(cell)) for cell in row] for row in rows])
    if isinstance(bars := section.chart, Bars):
        body += _table(
            [f"from {low:.4g}", f"{count:,}", "#" * -(-count * _LONGEST_BAR // max(bars.counts))]
            for low, count in zip(bars.edges, bars.counts, strict=False)
        )
    yield from (f"  {line}".rstrip() for line in body)


def _table(cells: Iterable[list[str]]) -> list[str]:
    rows = list(cells)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)) for row in rows]


def _shortened(text: str) -> str:
    """A prompt's end tells rows apart, where its start is often a header."""
    return text if len(text) <= _WIDEST_CELL else f"{text[:15]}...{text[18 - _WIDEST_CELL :]}"


def _printable(text: str) -> str:
    """A row's text must not move the cursor, or break a table."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
