"""Banking77 as an 8-way choice: the right intent and 7 random others, shuffled.

    python benchmarks/banking77.py prepare TRAIN TEST FOLDER    rows for `fit` and `decide`
    python benchmarks/banking77.py prompts TRAIN                compare zero-shot prompts

TRAIN and TEST are Banking77's two splits (Casanueva et al., PolyAI, CC BY 4.0), as Parquet or
CSV whose last two columns are the message and its intent.
"""

import json
import random
from pathlib import Path
from typing import Annotated

import pyarrow.csv
import pyarrow.parquet
import typer

from prefixscore import Scorer

QUESTION = "What is the customer's intent?"
ASKED = f"\n\nQuestion: {QUESTION}\n"
PROMPTS = {
    "unlisted": ("{state}" + ASKED + "Answer:", " {}\n"),
    "bullets": ("{state}" + ASKED + "Options:\n{bullets}\nAnswer:", " {}\n"),
    "inline": ("{state}" + ASKED + "Options: {inline}\nAnswer:", " {}\n"),
    "quoted": ("{state}" + ASKED + 'Options: {quoted}\nAnswer: "', '{}"'),
}

app = typer.Typer(add_completion=False)


def read_messages(path: Path) -> list[tuple[str, str]]:
    """Each message with its intent, sorted."""
    if path.suffix == ".csv":
        multiline = pyarrow.csv.ParseOptions(newlines_in_values=True)
        table = pyarrow.csv.read_csv(path, parse_options=multiline)
    else:
        table = pyarrow.parquet.read_table(path)
    texts, intents = (column.to_pylist() for column in table.columns[-2:])
    return sorted(zip(texts, intents, strict=True))


def draw_rows(path: Path, count: int, seed: int) -> list[dict]:
    messages = read_messages(path)
    names = sorted({intent for _, intent in messages})
    draws = random.Random(seed)
    rows = []
    for text, intent in draws.sample(messages, count):
        chosen = [intent, *draws.sample([name for name in names if name != intent], 7)]
        draws.shuffle(chosen)
        options = [name.replace("_", " ") for name in chosen]
        question = {"question": QUESTION, "options": options, "gold": str(chosen.index(intent))}
        rows.append({"state": text, "questions": [question]})
    return rows


@app.command()
def prepare(train: Path, test: Path, folder: Path) -> None:
    """Write 1,000 rows to FOLDER/train.jsonl and 500 to FOLDER/test.jsonl."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, source, count in (("train", train, 1000), ("test", test, 500)):
        lines = [json.dumps(row) + "\n" for row in draw_rows(source, count, seed=0)]
        (folder / f"{name}.jsonl").write_text("".join(lines))


@app.command()
def prompts(
    train: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    chat_end: Annotated[str, typer.Option(help="Use the chat template, and this ending.")] = "",
    rows: int = 120,
    only: Annotated[str, typer.Option(help="Prompts' names, with commas between.")] = "",
) -> None:
    """Print each prompt's accuracy on training rows."""
    scorer = Scorer(model)
    for name in only.split(",") if only else PROMPTS:
        template, reply = PROMPTS[name]
        if chat_end:
            template, reply = template.rpartition("\nAnswer:")[0], "{}" + chat_end
        right = 0
        for row in draw_rows(train, rows, seed=1):
            [question] = row["questions"]
            listed = sorted(question["options"])
            prompt = template.format(
                state=row["state"],
                bullets="\n".join(f"- {option}" for option in listed),
                inline=", ".join(listed),
                quoted=", ".join(f'"{option}"' for option in listed),
            )
            replies = [reply.format(option) for option in question["options"]]
            scores = scorer.score(prompt, replies, chat=bool(chat_end))
            right += scores.best == int(question["gold"])
        print(f"{name:10} {right / rows:6.1%}", flush=True)


if __name__ == "__main__":
    app()
