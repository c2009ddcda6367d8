"""`fit` beside TF-IDF with logistic regression, on the same rows of Banking77.

    python -m benchmarks.fitted_heads TRAIN TEST FOLDER

`all-labels` has 10 training rows for each of the 77 labels, and 1,000 test rows. `eight-way` has
the rows of benchmarks/banking77.py. The jobs stay in FOLDER, so a second run resumes.
"""

import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union

from benchmarks.banking77 import QUESTION, draw_rows, read_messages
from prefixscore._labels.metrics import judge
from prefixscore._labels.summary import question_metrics

SHOWN = "accuracy", "accuracy_low", "accuracy_high", "log_loss", "brier_score", "calibration_error"


def all_labels(train: Path, test: Path) -> list[list[dict]]:
    draws, messages = random.Random(0), read_messages(train)
    names = sorted({name for _, name in messages})
    shots = [one for n in names for one in draws.sample([m for m in messages if m[1] == n], 10)]
    options = [name.replace("_", " ") for name in names]
    asked = {"question": QUESTION, "options": options}
    return [
        [{"state": text, "questions": [asked | {"gold": str(names.index(n))}]} for text, n in own]
        for own in (shots, draws.sample(read_messages(test), 1000))
    ]


def eight_way(train: Path, test: Path) -> list[list[dict]]:
    return [draw_rows(train, 1000, seed=0), draw_rows(test, 500, seed=0)]


def rival(train: list[dict], test: list[dict], strength: float) -> dict[str, float]:
    """Word and character n-grams. It picks among the options that a row offers."""
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, characters), LogisticRegression(C=strength))
    asked = [row["questions"][0] for row in train]
    model.fit([row["state"] for row in train], [one["options"][int(one["gold"])] for one in asked])
    sums: Counter[str] = Counter()
    for row, given in zip(test, model.predict_proba([row["state"] for row in test]), strict=True):
        [question], by_label = row["questions"], dict(zip(model.classes_, given, strict=True))
        shares = [by_label.get(option, 0) for option in question["options"]]
        gold = [float(place == int(question["gold"])) for place in range(len(shares))]
        sums.update(judge(QUESTION, question["options"], [s / sum(shares) for s in shares], gold))
    return question_metrics(sums)


def fitted(train: list[dict], test: list[dict], folder: Path, model: str) -> dict[str, dict]:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in ("train", train), ("test", test):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for command in ("fit", "train.jsonl", "head"), ("decide", "test.jsonl", "out", "--head=head"):
        flags = "--model", model, "--no-ray", "--gold-format=index", "--rows-per-part=100"
        line = [sys.executable, "-m", "prefixscore", *command, *flags]
        subprocess.run(line, cwd=folder, check=True, stdout=sys.stderr)
    report = json.loads((folder / "head/head.json").read_text())["report"]
    summary = json.loads((folder / "out/_summary.json").read_text())
    return {"fit": summary["metrics"], "fit's cross-validation": report["metrics"]}


def main(
    train: Path,
    test: Path,
    folder: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    only: Annotated[str, typer.Option(help="all-labels or eight-way.")] = "",
) -> None:
    designs = {"all-labels": all_labels, "eight-way": eight_way}
    for design in [only] if only else designs:
        rows = designs[design](train, test)
        found = fitted(*rows, folder / design, model)
        found |= {f"TF-IDF, C={strength}": rival(*rows, strength) for strength in (10, 100)}
        found["majority label"] = {
            name.removeprefix("majority_"): value
            for name, value in found["fit"].items()
            if name.startswith("majority_")
        }
        print(f"{design:24}", *(f"{name:>17}" for name in SHOWN))
        for name, own in found.items():
            print(f"{name:24}", *(f"{own[k]:17.3f}" if k in own else " " * 17 for k in SHOWN))


if __name__ == "__main__":
    typer.run(main)
