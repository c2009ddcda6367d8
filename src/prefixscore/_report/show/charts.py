"""The report's three kinds of chart, as SVG elements."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement

from rich.cells import cell_len, set_cell_size

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 240, 64, 28, 10, 42
_MOST_INTERVALS, _ROW_HEIGHT, _LONGEST_NAME = 40, 36, 28

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    name: str
    ticks: list[float]
    """The first and the last are its ends."""
    text: Callable[[float], str]

    @staticmethod
    def of_shares(name: str) -> "Axis":
        return Axis(name, [0, 0.25, 0.5, 0.75, 1], "{:.0%}".format)

    @staticmethod
    def around(name: str, low: float, high: float, least_step: float = 0) -> "Axis":
        """From one round number to another. It never crosses 0 unless the values do."""
        span = max(high - low, abs(high) / 1000) or 1
        power = 10 ** math.floor(math.log10(span / 4))
        step = max(least_step, next(n * power for n in (1, 2, 5, 10) if 4 * n * power >= span))
        first = math.floor(low / step)
        ticks = [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
        return Axis(name, ticks, _tick_text)

    def share_of(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclass(frozen=True)
class Curve:
    """Both axes are shares. `guide` is a dashed line to compare with."""

    x_name: str
    y_name: str
    points: list[Point]
    guide: list[Point]

    def svg(self) -> Element:
        plot = _Plot(Axis.of_shares(self.x_name), Axis.of_shares(self.y_name))
        plot.draw_y_axis()
        plot.line(self.guide, "guide")
        plot.line(self.points, "data")
        for x, y in self.points:
            plot.dot(x, y, f"{x:.1%}, {y:.1%}")
        return plot.root


@dataclass(frozen=True)
class Bars:
    name: str
    edges: list[float]
    counts: list[int]

    def svg(self) -> Element:
        across = Axis.around(self.name, self.edges[0], self.edges[-1])
        plot = _Plot(across, Axis.around("count", 0, max(self.counts), least_step=1))
        plot.draw_y_axis()
        for low, high, count in zip(self.edges, self.edges[1:], self.counts, strict=False):
            (left, top_edge), (right, base) = plot.at(low, count), plot.at(high, 0)
            size = {"width": max(right - left - 1, 1), "height": base - top_edge}
            bar = plot.add("rect", "mark", x=left, y=top_edge, **size)
            SubElement(bar, "title").text = f"{count:,} from {low:.4g} to {high:.4g}"
        return plot.root


@dataclass(frozen=True)
class Intervals:
    name: str
    spans: list[tuple[str, float, float, float]]
    """A name, its value, and the two ends."""
    is_share: bool = False
    mark: float | None = None

    def svg(self) -> Element:
        spans, name = self.spans[:_MOST_INTERVALS], self.name
        if len(spans) < len(self.spans):
            name += f" (the first {len(spans)} of {len(self.spans):,})"
        ends = [end for span in spans for end in span[2:] if math.isfinite(end)]
        ends += [] if self.mark is None else [self.mark]
        across = Axis.of_shares(name) if self.is_share else Axis.around(name, min(ends), max(ends))
        height = _TOP + _BOTTOM + _ROW_HEIGHT * len(spans)
        plot = _Plot(across, Axis("", [len(spans) - 0.7, -0.7], str), height, _RIGHT)
        if self.mark is not None:
            plot.line([(self.mark, -0.7), (self.mark, len(spans) - 0.7)], "guide")
        for row, (own, value, start, stop) in enumerate(spans):
            is_long = cell_len(own) > _LONGEST_NAME
            label = plot.add("text", "name", x=_RIGHT + 4, y=plot.at(0, row)[1] - 9)
            label.text = set_cell_size(own, _LONGEST_NAME - 1) + "…" if is_long else own
            plot.line([(start, row), (stop, row)], "data")
            plot.dot(value, row, f"{own}: {value:{'.1%' if self.is_share else '.4g'}}")
        return plot.root


Chart = Curve | Bars | Intervals


class _Plot:
    def __init__(self, x: Axis, y: Axis, height: int = _HEIGHT, left: int = _LEFT) -> None:
        self._x, self._y, self._left, self._base = x, y, left, height - _BOTTOM
        self.root = Element(
            "svg", {"viewBox": f"0 0 {_WIDTH} {height}", "role": "img", "aria-label": x.name}
        )
        for tick in x.ticks:
            self.line([(tick, y.ticks[0]), (tick, y.ticks[-1])], "grid")
            label = self.add("text", "middle tick", x=self.at(tick, 0)[0], y=self._base + 16)
            label.text = x.text(tick)
        self.add("text", "middle", x=(left + _WIDTH - _RIGHT) / 2, y=height - 6).text = x.name

    def draw_y_axis(self) -> None:
        for tick in self._y.ticks:
            self.line([(self._x.ticks[0], tick), (self._x.ticks[-1], tick)], "grid")
            label = self.add("text", "end", x=self._left - 6, y=self.at(0, tick)[1] + 4)
            label.text = self._y.text(tick)
        label = self.add("text", "middle", x=-self._base / 2, y=13)
        label.text, label.attrib["transform"] = self._y.name, "rotate(-90)"

    def at(self, x: float, y: float) -> Point:
        return (
            self._left + self._x.share_of(x) * (_WIDTH - _RIGHT - self._left),
            self._base - self._y.share_of(y) * (self._base - _TOP),
        )

    def add(self, tag: str, kind: str, **numbers: float) -> Element:
        return SubElement(
            self.root, tag, {"class": kind} | {k: f"{v:.1f}" for k, v in numbers.items()}
        )

    def line(self, points: list[Point], kind: str) -> None:
        placed = " ".join("{:.1f},{:.1f}".format(*self.at(*point)) for point in points)
        self.add("polyline", kind).set("points", placed)

    def dot(self, x: float, y: float, hint: str) -> None:
        across, up = self.at(x, y)
        SubElement(self.add("circle", "mark", cx=across, cy=up, r=3), "title").text = hint


def _tick_text(value: float) -> str:
    for unit, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= 10 * unit:
            return f"{value / unit:g}{letter}"
    return f"{value:,g}"
