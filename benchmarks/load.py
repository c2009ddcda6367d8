"""What the HTTP endpoint costs over calling the scorer in process, all on 127.0.0.1.

python -m benchmarks.load [PARQUET]     PARQUET has prompt and candidates; default: generated rows
"""

import argparse
import asyncio
import math
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import pyarrow as pa

from benchmarks import workloads
from prefixscore import Scorer

CLIENTS, QUEUE, LONE_CALLS = 16, 32, 100


@contextmanager
def server(model: str) -> Iterator[str]:
    command = [sys.executable, "-m", "prefixscore", "serve", "--model", model, "--port=0"]
    environment = os.environ | {"PREFIXSCORE_API_KEY": ""}
    with subprocess.Popen(
        [*command, f"--max-queue={QUEUE}"], env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            ready = process.stdout.readline().split()
            if not ready:
                raise SystemExit("the server did not start")
            yield f"{ready[1]}/api/score"
        finally:
            process.terminate()


def unseen(rows: list[dict], mark: int) -> list[dict]:
    """The rows under a new first line, so that no earlier run has left them in a cache."""
    return [row | {"prompt": f"{mark}\n{row['prompt']}"} for row in rows]


async def post(session: aiohttp.ClientSession, url: str, row: dict) -> tuple[int, dict]:
    async with session.post(url, json=row) as reply:
        return reply.status, await reply.json()


async def lone_latencies(url: str, scorer: Scorer) -> tuple[float, float]:
    """Median seconds for a short row, in process and over HTTP, called in turn."""
    direct, served = [], []
    async with aiohttp.ClientSession() as session:
        for number in range(LONE_CALLS):
            row = {
                "prompt": f"{number}. The capital of Italy is",
                "candidates": [" Rome", " Paris"],
            }
            await asyncio.sleep(0.03)  # the other side's threads spin for a while after a call
            began = time.perf_counter()
            scorer.score(**row)
            direct.append(time.perf_counter() - began)
            await asyncio.sleep(0.03)
            began = time.perf_counter()
            status, reply = await post(session, url, row)
            served.append(time.perf_counter() - began)
            if status != 200:
                raise SystemExit(reply)
    return statistics.median(direct), statistics.median(served)


def batch_seconds(scorer: Scorer, rows: list[dict]) -> float:
    began = time.perf_counter()
    scorer(pa.Table.from_pylist(rows))
    return time.perf_counter() - began


async def served_seconds(url: str, rows: list[dict]) -> float:
    """Each client sends its next row as soon as it has an answer."""
    unsent = iter(rows)

    async def client(session: aiohttp.ClientSession) -> None:
        for row in unsent:
            status, reply = await post(session, url, row)
            if status != 200:
                raise SystemExit(reply)

    async with aiohttp.ClientSession() as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        return time.perf_counter() - began


async def flood(url: str, scorer: Scorer, rows: list[dict]) -> Counter[str]:
    """Send ten queues' worth at once, and check each answer against the scorer's."""
    sent = [rows[index % len(rows)] for index in range(10 * QUEUE)]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        replies = await asyncio.gather(*(post(session, url, row) for row in sent))
    outcomes = Counter(f"status {status}" for status, _ in replies if status != 200)
    answered = [(row, r) for row, (status, r) in zip(sent, replies, strict=True) if status == 200]
    expected = scorer(pa.Table.from_pylist([row for row, _ in answered]))["scores"].to_pylist()
    for (_, reply), scores in zip(answered, expected, strict=True):
        right = all(
            math.isclose(found["log_prob"], score["log_prob"] or 0, rel_tol=1e-4, abs_tol=1e-3)
            for found, score in zip(reply["candidates"], scores, strict=True)
        )
        outcomes["right" if right else "wrong"] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=128)
    arguments = parser.parse_args()
    source, count = arguments.file, arguments.rows
    table = workloads.read(source, count) if source else workloads.generate("fewshot", count)
    rows, scorer = table.to_pylist(), Scorer(arguments.model)

    # The batch rate is taken with no Ray running, before and after, so that drift cancels.
    batch = [batch_seconds(scorer, unseen(rows, 1))]
    with server(arguments.model) as url:
        direct, lone = asyncio.run(lone_latencies(url, scorer))
        served = [asyncio.run(served_seconds(url, unseen(rows, mark))) for mark in (2, 3)]
        outcomes = asyncio.run(flood(url, scorer, unseen(rows, 4)))
    batch.append(batch_seconds(scorer, unseen(rows, 5)))

    def rates(runs: list[float]) -> str:
        return " and ".join(f"{len(rows) / seconds:.2f}" for seconds in runs)

    print(
        f"Lone request  {direct * 1e3:.1f} ms in process, {lone * 1e3:.1f} ms over HTTP: "
        f"{(lone - direct) * 1e3:.1f} ms more (medians of {LONE_CALLS})\n"
        f"{CLIENTS} clients    {rates(batch)} rows/s in process, {rates(served)} over HTTP: "
        f"{sum(batch) / sum(served):.0%}\n"
        f"Overload      {10 * QUEUE} at once on a queue of {QUEUE}: {dict(outcomes)}"
    )


if __name__ == "__main__":
    main()
