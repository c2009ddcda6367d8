"""The report's three kinds of chart, as SVG elements."""

from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 250, 56, 18, 10, 42
_MOST_INTERVALS, _ROW_HEIGHT, _LONGEST_NAME = 40, 20, 22

Point = tuple[float, float]


@dataclass(frozen=True)
class Curve:
    """Both axes are shares. `guide` is a dashed line to compare with."""

    x_name: str
    y_name: str
    points: list[Point]
    guide: list[Point]

    def svg(self) -> Element:
        plot = _Plot((0, 1), (0, 1), self.x_name, "{:.0%}")
        plot.y_axis(self.y_name, "{:.0%}")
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
        top = -(-max(self.counts) // 4) * 4  # so that the ticks are whole
        plot = _Plot((self.edges[0], self.edges[-1]), (0, top), self.name, "{:.3g}")
        plot.y_axis("count", "{:,.0f}")
        for low, high, count in zip(self.edges, self.edges[1:], self.counts, strict=False):
            (left, top_edge), (right, base) = plot.at(low, count), plot.at(high, 0)
            size = {"width": right - left - 1, "height": base - top_edge}
            bar = plot.add("rect", "mark", x=left, y=top_edge, **size)
            SubElement(bar, "title").text = f"{count:,} from {low:.4g} to {high:.4g}"
        return plot.root


@dataclass(frozen=True)
class Intervals:
    name: str
    spans: list[tuple[str, float, float, float]]
    """A name, its value, and the two ends."""
    is_share: bool
    mark: float | None = None

    def svg(self) -> Element:
        spans, form = self.spans[:_MOST_INTERVALS], "{:.0%}" if self.is_share else "{:.3g}"
        ends = [end for span in spans for end in span[2:]]
        ends += [] if self.mark is None else [self.mark]
        low, high = min(ends), max(ends)
        margin = (high - low) / 10 or 0.5
        height = _TOP + _BOTTOM + _ROW_HEIGHT * (len(spans) + 1)
        plot = _Plot((low - margin, high + margin), (len(spans), -1), self.name, form, height, 150)
        if self.mark is not None:
            plot.line([(self.mark, -1), (self.mark, len(spans))], "guide")
        for row, (name, value, start, stop) in enumerate(spans):
            short = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
            plot.add("text", "end", x=144, y=plot.at(0, row)[1] + 4).text = short
            plot.line([(start, row), (stop, row)], "data")
            plot.dot(value, row, f"{name}: {form.format(value)}")
        return plot.root


Chart = Curve | Bars | Intervals


class _Plot:
    def __init__(
        self, xs: Point, ys: Point, name: str, form: str, height: int = _HEIGHT, left: int = _LEFT
    ) -> None:
        self._xs, self._ys, self._left, self._base = xs, ys, left, height - _BOTTOM
        self.root = Element(
            "svg", {"viewBox": f"0 0 {_WIDTH} {height}", "role": "img", "aria-label": name}
        )
        for tick in np.linspace(*xs, 5):
            self.line([(tick, ys[0]), (tick, ys[1])], "grid")
            self.add("text", "middle", x=self.at(tick, 0)[0], y=self._base + 16).text = form.format(
                tick
            )
        self.add("text", "middle", x=(left + _WIDTH) / 2, y=height - 6).text = name

    def y_axis(self, name: str, form: str) -> None:
        for tick in np.linspace(*self._ys, 5):
            self.line([(self._xs[0], tick), (self._xs[1], tick)], "grid")
            self.add("text", "end", x=self._left - 6, y=self.at(0, tick)[1] + 4).text = form.format(
                tick
            )
        label = self.add("text", "middle", x=-self._base / 2, y=11)
        label.text, label.attrib["transform"] = name, "rotate(-90)"

    def at(self, x: float, y: float) -> Point:
        across, up = ((v - low) / (high - low) for v, (low, high) in ((x, self._xs), (y, self._ys)))
        return self._left + across * (_WIDTH - _RIGHT - self._left), self._base - up * (
            self._base - _TOP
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
