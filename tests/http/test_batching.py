"""The model is held inside a batch, so that what queues behind it is known exactly."""

import asyncio
import threading

import httpx
import pytest

from prefixscore._http.batcher import Batcher
from prefixscore._http.metrics import Metrics
from prefixscore.tasks._score.ranking import rank_requests
from tests.support import near

pytestmark = pytest.mark.anyio
CANDIDATES = [" yes", " no", " a refund"]
FATAL_TOP_K = 13


class HeldServer(Metrics):
    def __init__(self):
        self.batches, self.queued = [], 0
        self.entered, self.released = threading.Event(), threading.Event()

    def batch_ended(self, model, rows, tokens):
        self.batches.append(rows)

    def run(self, model, requests):
        self.entered.set()
        assert self.released.wait(30)
        if any(request.top_k == FATAL_TOP_K for request in requests):
            raise MemoryError("out of memory")
        return rank_requests(model, requests)

    def post(self, prompt, candidates=CANDIDATES, **more):
        body = {"prompt": prompt, "candidates": candidates, **more}
        return asyncio.create_task(self.client.post("/api/score", json=body))

    async def until_queued(self, count):
        """Waits for `count` requests besides the one that holds the model."""
        async with asyncio.timeout(30):
            while self.queued <= count or not self.entered.is_set():
                await asyncio.sleep(0.005)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def server(make_app, monkeypatch):
    held, submit = HeldServer(), Batcher.submit

    def counted(batcher, jobs):
        held.queued += 1
        return submit(batcher, jobs)

    monkeypatch.setattr("prefixscore.tasks._score.task.rank_requests", held.run)
    monkeypatch.setattr(Batcher, "submit", counted)
    transport = httpx.ASGITransport(make_app(metrics=held, max_queue=12))
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as held.client:
        first = held.post("The first")
        await held.until_queued(0)
        yield held
        held.released.set()
        assert (await first).status_code == 200


async def test_waiting_requests_share_one_forest_and_keep_their_numbers(server, scorer):
    prompts = ["The customer would like a refund. " * 20 + str(number) for number in range(10)]
    calls = list(map(server.post, prompts))
    await server.until_queued(10)
    server.released.set()
    replies = [reply.json() for reply in await asyncio.gather(*calls)]

    assert server.batches == [1, 10]
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = [score.log_prob for score in scorer.score(prompt, CANDIDATES)]
        assert [candidate["log_prob"] for candidate in reply["candidates"]] == near(expected)
    one_path = replies[0]["usage"]["path_tokens"] / len(CANDIDATES)
    assert sum(reply["usage"]["computed_tokens"] for reply in replies) < 2 * one_path


async def test_a_batch_is_cut_by_the_tokens_that_it_cannot_share(server):
    calls = [server.post([number] * 480, [[1], [2]]) for number in range(10)]
    await server.until_queued(10)
    server.released.set()
    await asyncio.gather(*calls)
    assert server.batches == [1, 4, 4, 2]  # two passes of 1,024 tokens


async def test_a_request_that_breaks_its_batch_fails_alone(server):
    calls = [server.post("One"), server.post("Two", top_k=FATAL_TOP_K), server.post("Three")]
    await server.until_queued(3)
    server.released.set()
    replies = await asyncio.gather(*calls)
    assert [reply.status_code for reply in replies] == [200, 500, 200]
    assert replies[1].json() == {"error": "MemoryError: out of memory"}


async def test_work_for_a_client_that_has_gone_is_dropped(server):
    gone, kept = server.post("Gone"), server.post("Kept")
    await server.until_queued(2)
    gone.cancel()
    await asyncio.wait([gone])
    server.released.set()

    assert (await kept).status_code == 200
    assert server.batches == [1, 1]
    traces = (await server.client.get("/api/backend-traces")).json()
    assert {trace["prompt"]: trace["status"] for trace in traces}["Gone"] == 499


async def test_a_full_queue_gives_429_while_health_still_answers(server):
    calls = [server.post(f"Row {number}") for number in range(11)]
    await server.until_queued(11)

    refused = await server.post("One too many")
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert "queue is full" in refused.json()["error"]
    assert (await server.client.get("/health")).status_code == 200

    server.released.set()
    assert {reply.status_code for reply in await asyncio.gather(*calls)} == {200}
    assert (await server.post("Room again")).status_code == 200
