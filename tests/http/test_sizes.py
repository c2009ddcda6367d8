"""A call that asks for too much is refused before the work that grows with it."""

import asyncio
import json
import threading

import httpx
import pytest
from fastapi.testclient import TestClient

from prefixscore._http.scorer import ServedScorer
from prefixscore._text.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "a"}] * 20_000
ECHO = {"echo": True, "logprobs": 20, "max_tokens": 0}
WIDE = {"question": "Which?", "options": list(map(str, range(255)))}
WORDS = "word " * 40


@pytest.fixture
def tokenised(client, monkeypatch):
    """The lengths of the texts that were tokenised. Nothing may reach a task."""
    lengths, encode = [], Tokenizer.encode

    def counted(tokenizer, texts):
        lengths.extend(map(len, texts))
        return encode(tokenizer, texts)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    monkeypatch.setattr(ServedScorer, "prepare", None)
    return lengths


@pytest.mark.parametrize(
    ("route", "body", "status", "flag"),
    [
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 1}, 400, "messages"),
        ("/api/score", {"prompt": CHAT, "candidates": ["a"], "chat": True}, 400, "messages"),
        (
            "/api/score",
            {"prompt": "a", "baseline": json.dumps(CHAT), "candidates": ["a"], "chat": True},
            400,
            "messages",
        ),
        ("/v1/completions", {"prompt": [[5] * 500] * 100, **ECHO}, 413, "reply-logprobs"),
        (
            "/api/score",
            {"prompt": [5], "candidates": [[5] * 100] * 200, "top_logprobs": 100},
            413,
            "reply-logprobs",
        ),
        ("/api/evaluate", {"requests": [{"state": "a", "questions": [WIDE]}] * 65}, 400, "cand"),
        ("/api/evaluate", {"state": "a", "questions": [WIDE] * 65}, 400, "candidates"),
        ("/v1/decisions", {"input": "a", "questions": [{"type": "bad"}] * 9000}, 400, "cand"),
        (
            "/v1/systemone",
            {"state": "a", "questions": {"q": {"type": "score", "criteria": [0] * 20_000}}},
            400,
            "candidates",
        ),
        (
            "/api/evaluate",
            {"requests": [{"state": text, "questions": [WIDE]} for text in ("a", "a" * 10**6)]},
            413,
            "path-chars",
        ),
        (
            "/api/score",
            {"prompt": "a", "baseline": "a" * 10**5, "candidates": ["a"] * 1000},
            413,
            "path-chars",
        ),
        (
            "/rerank",
            {"query": "a", "instruction": "a" * 10**5, "documents": ["a"] * 1000},
            413,
            "path-chars",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_refused_before_anything_is_tokenised(client, tokenised, route, body, status, flag):
    reply = client.post(route, json=body)
    assert (reply.status_code, f"(--max-{flag}" in reply.text, tokenised) == (status, True, [])


def test_text_is_tokenised_only_until_the_reply_is_known_to_be_too_large(client, tokenised):
    reply = client.post("/v1/completions", json={"prompt": [WORDS] * 10_000, **ECHO})
    assert (reply.status_code, "--max-reply-logprobs" in reply.text) == (413, True)
    assert 0 < len(tokenised) < 500


@pytest.mark.parametrize(
    ("route", "field", "rest", "culprit"),
    [
        ("/api/score", "candidates", {"prompt": "a"}, "candidate 1000"),
        ("/api/score", "candidates", {"prompt": WORDS * 10}, "the prompt"),
        ("/v1/completions", "prompt", {"max_tokens": 1}, "prompt 1000"),
    ],
)
def test_a_text_that_cannot_fit_is_found_first(client, tokenised, route, field, rest, culprit):
    reply = client.post(route, json={field: [*[WORDS] * 1000, WORDS * 9], **rest})
    assert (reply.status_code, culprit in reply.text, len(tokenised)) == (400, True, 1)


def test_the_longest_state_is_tried_first(client, monkeypatch):
    tried, prepare = [], ServedScorer.prepare
    monkeypatch.setattr(ServedScorer, "prepare", lambda *given: tried.append(1) or prepare(*given))
    questions = [{"type": "boolean", "question": "Late?"}]
    requests = [{"state": state, "questions": questions} for state in [*[WORDS] * 99, WORDS * 9]]
    reply = client.post("/api/evaluate", json={"requests": requests})
    assert (reply.json()["error"].startswith("requests.99: too long"), len(tried)) == (True, 1)


def test_a_call_at_the_limits_is_answered(make_app):
    with TestClient(make_app(max_messages=3, max_reply_logprobs=42)) as client:

        def status(route, **body):
            return client.post(route, json=body).status_code

        chats = [status("/v1/chat/completions", messages=CHAT[:n], max_tokens=1) for n in (3, 4)]
        echoes = [status("/v1/completions", prompt=[5] * n, **ECHO) for n in (2, 3)]
        unechoed = status("/v1/completions", prompt=[5] * 9, logprobs=20, max_tokens=1)
    assert (chats, echoes, unechoed) == ([200, 400], [200, 413], 200)


def test_large_calls_that_were_abandoned_neither_pile_up_nor_hold_back_small_ones(
    make_app, monkeypatch
):
    app, prepare = make_app(), ServedScorer.prepare
    begun, released = [], threading.Event()

    def held_if_large(scorer, task, rows):
        if len(rows[0]["prompt"]) > 100:
            begun.append(rows)
            released.wait(30)
        return prepare(scorer, task, rows)

    monkeypatch.setattr(ServedScorer, "prepare", held_if_large)

    async def abandon_then_ask():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://test"
        ) as client:

            def post(prompt):
                body = {"prompt": prompt, "candidates": ["a"], "truncate": "left"}
                return asyncio.create_task(client.post("/api/score", json=body))

            large = [post(WORDS * 2000) for _ in range(40)]
            while len(begun) < 2:
                await asyncio.sleep(0.005)
            for call in large:
                call.cancel()
            await asyncio.wait(large)
            reply = await post("Small")
            released.set()
            return reply.status_code, len(begun)

    assert asyncio.run(asyncio.wait_for(abandon_then_ask(), 20)) == (200, 2)
