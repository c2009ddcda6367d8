"""Rows and files for the training-data tests."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import CASES

AUDIO_MODEL = str(CASES / "audio_tiny")
AUDIO_SHAPE = {"num_audio_codebook": 4, "audio_mask_id": 16}
PRIMER = """\
Text: "The train to Leeds left an hour late."
Question: What is the topic?
Answer: late train

Text: "Could you send me the recipe for that soup?"
Question: What is asked for?
Answer: soup recipe

"""
INSTRUCTIONS = [
    {"instruction": "Which team should answer?", "response": "The billing team."},
    {"instruction": "Is the parcel late? {yes}", "response": "yes"},
    {"instruction": "Say what you play.", "response": "I play football on 12 days, 你好"},
]


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def read_output(folder):
    return pq.read_table(folder).to_pylist()


def call(scorer, rows):
    return scorer(pa.Table.from_pylist(rows)).to_pylist()


def audio_row(rng, frames=20, **fields):
    tokens = rng.integers(0, 16, (4, frames)).tolist()
    return {"audio_tokens": tokens, "text": "the parcel is late", **fields}
