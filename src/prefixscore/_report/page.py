"""The report as one page that needs nothing else. It is built as a tree, so text stays text."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

from prefixscore._report.sections import Section

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#1c2330, #e4e8f0);
  --soft: light-dark(#5b6577, #9aa3b2); --rule: light-dark(#e1e5ec, #343b48);
  --blue: light-dark(#2257d6, #7da2ff); }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); max-width: 1060px;
  margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1rem; color: var(--soft); } h2 { font-size: 1.15rem; margin: 0 0 .6rem; }
section { display: flex; flex-wrap: wrap; gap: 1rem 2rem; align-items: start;
  border-top: 1px solid var(--rule); padding: 1.1rem 0; }
section div { flex: 1 1 420px; min-width: 0; overflow-x: auto; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem 1rem; margin: 0 0 .7rem; }
dt, th, p { color: var(--soft); } dd { margin: 0; } p { margin: 0 0 .5rem; }
dd, td, h2 { white-space: pre-wrap; overflow-wrap: break-word; unicode-bidi: plaintext; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .2rem 1.2rem .2rem 0; font-weight: normal;
  border-bottom: 1px solid var(--rule); }
svg { flex: 0 1 440px; font-size: 12px; } text { fill: var(--soft); }
.middle { text-anchor: middle; } .end { text-anchor: end; } .mark { fill: var(--blue); }
polyline { fill: none; } .grid { stroke: var(--rule); }
.guide { stroke: var(--soft); stroke-dasharray: 4 4; }
.data { stroke: var(--blue); stroke-width: 2; }
"""


def as_page(title: str, sections: Iterable[Section]) -> str:
    root = Element("html", lang="en")
    head, body = SubElement(root, "head"), SubElement(root, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "title").text, SubElement(head, "style").text = title, _STYLE
    SubElement(body, "h1").text = "prefixscore report"
    body.extend(list(map(_element, sections)))
    return "<!doctype html>\n" + tostring(root, "unicode", method="html")


def _element(section: Section) -> Element:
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
        table = SubElement(text, "table")
        for tag, cells in [
            ("th", list(section.table[0])),
            *(("td", list(r.values())) for r in section.table),
        ]:
            row = SubElement(table, "tr")
            for cell in cells:
                SubElement(row, tag).text = cell
    if section.chart:
        root.append(section.chart.svg())
    return root
