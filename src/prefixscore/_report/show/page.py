"""The report as one page that needs nothing else. It is built as a tree, so text stays text."""

from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.cells import cell_len

from prefixscore._report.show.charts import as_svg
from prefixscore._report.show.sections import Section

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_UNBROKEN, _FITS_A_PHONE, _FITS_BESIDE_A_CHART = 14, 40, 60  # in characters
_STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#1c2330, #e4e8f0);
  --soft: light-dark(#5b6577, #9aa3b2); --rule: light-dark(#e1e5ec, #343b48);
  --blue: light-dark(#2257d6, #7da2ff); }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); max-width: 1060px;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1rem; color: var(--soft); } h2 { font-size: 1.15rem; margin: 0 0 .6rem; }
section { display: flex; flex-wrap: wrap; gap: 1rem 2rem; align-items: start;
  border-top: 1px solid var(--rule); padding: 1.1rem 0; }
section div { flex: 1 1 540px; min-width: 0; } section div:has(.wide) { flex-basis: 100%; }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: .15rem 1rem;
  margin: 0 0 .7rem; }
dt, th, p { color: var(--soft); } dd { margin: 0; } p { margin: 0 0 .5rem; }
dd, td, h2 { white-space: pre-wrap; unicode-bidi: plaintext; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
tr { border-bottom: 1px solid var(--rule); }
th, td { text-align: left; vertical-align: top; padding: .2rem 1.2rem .2rem 0; font-weight: normal;
  overflow-wrap: break-word; }
th:last-child, td:last-child { padding-right: 0; }
.short { white-space: nowrap; } .long { overflow-wrap: anywhere; min-width: 8.5em; }
@media (max-width: 1000px) {
  .stacks, .stacks tbody { display: block; } .stacks thead, .stacks td:empty { display: none; }
  .stacks tr { display: flex; flex-wrap: wrap; gap: 0 1rem; padding: .4rem 0; }
  .stacks td { padding: 0; min-width: 0; white-space: pre-wrap; overflow-wrap: anywhere; }
  .stacks td::before { content: attr(data-heading) " "; color: var(--soft); }
}
@media (max-width: 480px) { dl { display: block; } dd { margin-bottom: .3rem; } }
td img { max-width: 96px; max-height: 96px; margin: 0 .3rem .3rem 0; vertical-align: top;
  outline: 1px solid var(--rule); }
svg { flex: 0 1 420px; min-width: 0; } text { font-family: inherit !important; }
"""


Thumbnails = Mapping[str, Sequence[str]]
"""URLs, by the name that a table gives a row of the input."""


def as_page(title: str, sections: Iterable[Section], thumbnails: Thumbnails) -> str:
    root = Element("html", lang="en")
    head, body = SubElement(root, "head"), SubElement(root, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "title").text, SubElement(head, "style").text = title, _STYLE
    SubElement(body, "h1").text = "prefixscore report"
    body.extend([_element(section, thumbnails) for section in sections])
    return "<!doctype html>\n" + tostring(root, "unicode", method="html")


def _element(section: Section, thumbnails: Thumbnails) -> Element:
    root = Element("section")
    text = SubElement(root, "div")
    SubElement(text, "h2").text = section.title
    if section.note:
        SubElement(text, "p").text = section.note
    if section.lines:
        listed = SubElement(text, "dl")
        for label, value in section.lines:
            SubElement(listed, "dt").text, SubElement(listed, "dd").text = label, value
    if section.table:
        text.append(_table(section.table, thumbnails))
    if section.chart:
        root.append(as_svg(section.chart))
    return root


def _table(rows: list[dict[str, str]], thumbnails: Thumbnails) -> Element:
    """Long cells wrap anywhere. On a narrow screen, a wide table's rows become labelled blocks."""
    widths = {
        heading: max(map(cell_len, [*heading.split(), *(row[heading] for row in rows)]))
        for heading in rows[0]
    }
    kinds = {heading: "short" if n <= _UNBROKEN else "long" for heading, n in widths.items()}
    width = sum(widths.values()) + 3 * len(widths)
    layout = ["stacks"] * (width > _FITS_A_PHONE) + ["wide"] * (width > _FITS_BESIDE_A_CHART)
    table = Element("table", {"class": " ".join(layout)})
    headings, body = SubElement(SubElement(table, "thead"), "tr"), SubElement(table, "tbody")
    if has_images := any(row.get("input") in thumbnails for row in rows):
        SubElement(headings, "th").text = "image"
    for heading, kind in kinds.items():
        SubElement(headings, "th", {"class": kind} if kind == "long" else {}).text = heading
    for row in rows:
        line = SubElement(body, "tr")
        if has_images:
            pictures = SubElement(line, "td")
            for url in thumbnails.get(row["input"], ()):
                SubElement(pictures, "img", src=url, alt=f"An image of {row['input']}")
        for heading, cell in row.items():
            SubElement(line, "td", {"class": kinds[heading], "data-heading": heading}).text = cell
    return table
