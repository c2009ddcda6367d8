"""Banking77 as an 8-way choice: the right intent and 7 random others, shuffled.

A file is one of Banking77's two splits (Casanueva et al., PolyAI, CC BY 4.0), as Parquet or
CSV whose last two columns are the message and its intent.
"""

import random
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet

QUESTION = "What is the customer's intent?"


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
