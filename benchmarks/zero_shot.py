"""Zero-shot `decide` on Banking77: an 8-way choice and a boolean about each message.

    python -m benchmarks.zero_shot TEST FOLDER --model M

TEST is a split of Banking77, as `banking77.py` reads it. The boolean asks about the message's own
intent in every other row, and about a wrong one in the rest. The job in FOLDER can be resumed.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import typer

import prefixscore
from benchmarks.banking77 import draw_rows
from prefixscore.tasks import DecideTask


def with_boolean(row: dict, is_true: bool) -> dict:
    [choice] = row["questions"]
    intent = choice["options"][int(choice["gold"]) - (not is_true)]
    boolean = {"type": "boolean", "question": f"Is this message about {intent}?", "gold": is_true}
    return row | {"questions": [choice, boolean]}


def main(
    test: Path,
    folder: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    rows: int = 500,
    baseline: str = "blank",
) -> None:
    asked = [with_boolean(row, n % 2 == 0) for n, row in enumerate(draw_rows(test, rows, seed=0))]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in asked))
    flags = {"baseline": baseline, "no_ray": True, "strict": True, "rows_per_part": 20}
    prefixscore.run(folder / "rows.jsonl", folder / "out", model=model, task=DecideTask(), **flags)

    answers = pq.read_table(folder / "out")["answers"].to_pylist()
    choices = [int(row["questions"][0]["gold"]) for row in asked]
    booleans = [0 if row["questions"][1]["gold"] else 1 for row in asked]
    for place, (name, gold) in enumerate({"8-way choice": choices, "boolean": booleans}.items()):
        shares = np.array([[e["probability"] for e in a[place]["distribution"]] for a in answers])
        accuracy, loss = (
            np.mean(shares.argmax(1) == gold),
            -np.log(shares[range(rows), gold]).mean(),
        )
        print(f"{model}, {name}: accuracy {accuracy:.1%}, log loss {loss:.3f}")


if __name__ == "__main__":
    typer.run(main)
