"""Draw the README's chart: python -m benchmarks.chart FIGURES.json docs/speed.png

FIGURES.json is what `benchmarks.speed --json` wrote.
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"lm-eval": "#9aa3b2", "KV fork": "#5b6577", "prefixscore": "#2257d6"}


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    ranked = sorted(results.items(), key=lambda item: -_relative(item[1])[-1])
    figure = Figure(figsize=(9, 1.9), layout="constrained")
    panels = figure.subplots(1, len(ranked), sharey=True, squeeze=False)[0]
    for panel, (name, result) in zip(panels, ranked, strict=True):
        speeds = _relative(result)
        bars = panel.barh(list(COLOURS), speeds, color=list(COLOURS.values()))
        panel.bar_label(bars, [f"{speed:.3g}x" for speed in speeds], padding=3)
        panel.set(title=name, xticks=[], xlim=(0, 1.35 * max(speeds)))
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Rows a second, relative to lm-eval. Each panel has its own scale.", size=10)
    figure.savefig(sys.argv[2], dpi=130)


def _relative(result: dict) -> list[float]:
    rates = result["rows_per_second"]
    return [rates[name] / rates["lm-eval"] for name in COLOURS]


if __name__ == "__main__":
    main()
