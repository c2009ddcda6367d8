"""What `fit` prints of a head."""

from collections.abc import Iterator, Mapping
from typing import Any

from prefixscore._labels.metrics import accuracy_text
from prefixscore._labels.summary import figure_lines
from prefixscore.tasks._decide.fitting.encode import FEWEST_STATES

_Lines = Iterator[tuple[str, str]]


def report_lines(description: Mapping[str, Any]) -> _Lines:
    """From its `head.json`."""
    report, readouts = description["report"], description["readouts"]
    metrics = report["metrics"]
    yield "Fitted on", f"{metrics['judged']:,} questions about {report['states']:,} states"
    yield "Gold", report["gold"]
    for name in report["left_out"]:
        yield "Left out", f"{name!r:.60}, which has under {FEWEST_STATES} usable states"
    yield "Figures", "from cross-validation: no state's own gold had a part in its answers"
    yield (
        "Accuracy",
        accuracy_text(round(metrics["accuracy"] * metrics["judged"]), metrics["judged"]),
    )
    no_better = "; the head does no better" * (metrics["accuracy"] <= metrics["majority_accuracy"])
    yield "Majority label", f"{metrics['majority_accuracy']:.1%}{no_better}"
    yield from figure_lines(metrics)
    for readout, own in zip(readouts, report["readouts"], strict=True):
        text = readout["question"]
        name = f"{text!r:.60}" if text else f"the {readout['type']} questions that vary"
        if len(readouts) > 1:
            shares = (own["metrics"][key] for key in ("accuracy", "majority_accuracy"))
            yield "Question", name + ": {:.1%} (the majority label has {:.1%})".format(*shares)
        if unseen := own["labels_without_examples"]:
            count = f"{len(unseen)} of the {len(readout['labels'])} labels of {name}"
            yield "Warning", f"no row has {count} as its gold, such as {unseen[0]!r:.60}"
