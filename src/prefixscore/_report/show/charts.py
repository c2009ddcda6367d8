"""The report's three kinds of chart, which matplotlib draws as SVG."""

import io
import math
import re
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element, SubElement, fromstring

from rich.cells import cell_len, set_cell_size

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 240, 64, 28, 10, 46
_MOST_INTERVALS, _ROW_HEIGHT, _LONGEST_NAME = 40, 36, 28
_INK, _SOFT, _RULE, _BLUE = "#000001", "#000002", "#000003", "#000004"
_PAGE_COLOURS = {_INK: "--ink", _SOFT: "--soft", _RULE: "--rule", _BLUE: "--blue"}
"""What is drawn in these takes the page's colours, and so follows its dark mode."""
_STYLE = {"svg.fonttype": "none", "font.size": 12, "axes.grid": True, "grid.color": _RULE}
_STYLE |= {"axes.edgecolor": _RULE, "axes.axisbelow": True, "axes.formatter.useoffset": False}
_STYLE |= dict.fromkeys(["axes.labelcolor", "xtick.color", "ytick.color"], _SOFT)

Point = tuple[float, float]


@dataclass(frozen=True)
class Curve:
    """Both axes are shares. `guide` is a dashed line to compare with."""

    name: str
    y_name: str
    points: list[Point]
    guide: list[Point]

    def draw(self, plot: "_Plot") -> None:
        plot.axes.set(xlabel=self.name, ylabel=self.y_name)
        _show_shares(plot.axes.xaxis)
        _show_shares(plot.axes.yaxis)
        plot.axes.plot(*zip(*self.guide, strict=True), "--", color=_SOFT, linewidth=1)
        plot.axes.plot(*zip(*self.points, strict=True), color=_BLUE, clip_on=False)
        for x, y in self.points:
            plot.dot(x, y, f"{x:.1%}, {y:.1%}")


@dataclass(frozen=True)
class Bars:
    name: str
    edges: list[float]
    counts: list[int]

    def draw(self, plot: "_Plot") -> None:
        plot.axes.set(xlabel=self.name, ylabel="count")
        _show_range(plot.axes.xaxis, self.edges[0], self.edges[-1])
        _show_range(plot.axes.yaxis, 0, max(self.counts), integer=True)
        for low, high, count in zip(self.edges, self.edges[1:], self.counts, strict=False):
            hint = plot.group("bar", f"{count:,} from {low:.4g} to {high:.4g}")
            plot.axes.fill_between([low, high], count, color=_BLUE, linewidth=0.5, gid=hint)


@dataclass(frozen=True)
class Intervals:
    name: str
    spans: list[tuple[str, float, float, float]]
    """A name, its value, and the two ends."""
    is_share: bool = False
    mark: float | None = None

    def draw(self, plot: "_Plot") -> None:
        axes, spans = plot.axes, self.spans[:_MOST_INTERVALS]
        cut = f" (the first {len(spans)} of {len(self.spans):,})" * (len(spans) < len(self.spans))
        plot.resize(_TOP + _BOTTOM + _ROW_HEIGHT * len(spans), left=_RIGHT)
        axes.set(xlabel=self.name + cut, yticks=[], ylim=(len(spans) - 0.7, -0.7))
        ends = [end for span in spans for end in span[2:] if math.isfinite(end)]
        if self.mark is not None:
            ends.append(self.mark)
            axes.axvline(self.mark, linestyle="--", color=_SOFT, linewidth=1, clip_on=False)
        if self.is_share:
            _show_shares(axes.xaxis)
        else:
            _show_range(axes.xaxis, min(ends), max(ends))
        beside_rows = axes.get_yaxis_transform()
        for row, (name, value, start, stop) in enumerate(spans):
            is_long = cell_len(name) > _LONGEST_NAME
            shown = set_cell_size(name, _LONGEST_NAME - 1) + "…" if is_long else name
            label = plot.group("name", shown)
            axes.text(0.01, row - 0.25, "name", color=_INK, transform=beside_rows, gid=label)
            axes.plot([start, stop], [row, row], color=_BLUE)
            plot.dot(value, row, f"{name}: {value:{'.1%' if self.is_share else '.4g'}}")


Chart = Curve | Bars | Intervals


def as_svg(chart: Chart) -> Element:
    from matplotlib import figure, style

    # With a salt, the same job gives the same page.
    with style.context(["default", _STYLE | {"svg.hashsalt": chart.name}]):
        chart.draw(plot := _Plot(figure.Figure().subplots()))
        return plot.element()


class _Plot:
    """A user's text goes into the finished SVG, so matplotlib never parses it or seeks its font."""

    def __init__(self, axes: Any) -> None:
        self.axes, self._texts = axes, dict[str, str]()
        axes.set_autoscale_on(False)
        self.resize(_HEIGHT, _LEFT)

    def resize(self, height: int, left: int) -> None:
        self.axes.figure.set_size_inches(_WIDTH / 72, height / 72)  # an SVG's unit is the point
        edges = left / _WIDTH, _BOTTOM / height, 1 - _RIGHT / _WIDTH, 1 - _TOP / height
        self.axes.figure.subplots_adjust(*edges)

    def group(self, kind: str, text: str) -> str:
        """The `gid` for a label that is to show `text`, or a mark that has it as a tooltip."""
        self._texts[gid := f"{kind}_{len(self._texts)}"] = text
        return gid

    def dot(self, x: float, y: float, hint: str) -> None:
        self.axes.plot(x, y, "o", color=_BLUE, ms=5, clip_on=False, gid=self.group("dot", hint))

    def element(self) -> Element:
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        file = io.StringIO()
        self.axes.figure.savefig(file, format="svg", transparent=True, metadata=no_metadata)
        svg = re.sub(r' xmlns\S*="[^"]*"|xlink:', "", file.getvalue())  # HTML has no namespaces
        for colour, variable in _PAGE_COLOURS.items():
            svg = svg.replace(colour, f"var({variable})")
        root, name = fromstring(svg), self.axes.get_xlabel()
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": name}
        for group in root.findall(".//g[@id]"):
            gid = group.attrib.pop("id")  # every chart of a page has the same ids
            group.set("class", gid.rpartition("_")[0])
            if gid in self._texts:
                label = group.find("text")
                (SubElement(group, "title") if label is None else label).text = self._texts[gid]
        return root


def _show_shares(axis: Any) -> None:
    axis.set_ticks([0, 0.25, 0.5, 0.75, 1])
    axis.set_major_formatter("{x:.0%}")


def _show_range(axis: Any, low: float, high: float, *, integer: bool = False) -> None:
    """From one round number to another. It never crosses 0 unless the values do."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    span = max(high - low, abs(high) / 1000) or 1
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=integer).tick_values(low, low + span)
    axis.set_view_interval(ticks[0], ticks[-1], ignore=True)
    axis.set_ticks(ticks)
    if max(map(abs, ticks)) >= 10_000:
        axis.set_major_formatter(EngFormatter(sep=""))
