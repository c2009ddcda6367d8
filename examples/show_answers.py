"""Print each row of a `prefixscore score` output, with its candidates' probabilities."""

import sys

import pyarrow.parquet as pq

for row in pq.read_table(sys.argv[1]).to_pylist():
    print("\n" + row["prompt"])
    if row["error"]:
        print("  failed:", row["error"])
        continue
    for index, (candidate, score) in enumerate(zip(row["candidates"], row["scores"], strict=True)):
        print(f"  {'*' if index == row['best'] else ' '} {score['probability']:6.1%} {candidate}")
