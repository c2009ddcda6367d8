"""One `prefixscore serve`, with its own Ray, as clients see it. The last test stops it."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import psutil
import pyarrow.parquet as pq
import pytest
import typesafe_sdk as typesafe

from tests.processes import commands, eventually, free_port, titled
from tests.support import near, read_cases

pytestmark = pytest.mark.own_ray

KEY = "sesame"
HEADERS = {"Authorization": f"Bearer {KEY}"}
QUEUE = 8
REAL_MODEL = "distilbert/distilgpt2"
ROW = {"prompt": "The parcel is", "candidates": [" late", " a refund"]}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    errors, metrics_port = tmp_path_factory.mktemp("server") / "stderr", free_port()
    command = [sys.executable, "-m", "prefixscore", "serve", "--port=0", "--trace"]
    command += [f"--model={name}" for name in (tiny_model, REAL_MODEL)]
    command += [f"--max-queue={QUEUE}", f"--metrics-port={metrics_port}"]
    command += ["--device=cpu", "--gpus-per-actor=0.5"]  # its Ray declares a logical GPU
    environment = os.environ | {"PREFIXSCORE_API_KEY": KEY}
    with errors.open("w") as stderr:
        process = psutil.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
        )
    try:
        printed = dict(process.stdout.readline().strip().partition(" ")[::2] for _ in range(3))
        assert "Ready" in printed, errors.read_text()
        url = printed["Ready"].strip()
        with httpx.Client(base_url=url, headers=HEADERS, timeout=300) as client:
            yield SimpleNamespace(
                url=url, client=client, process=process, printed=printed, errors=errors
            )
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(60)


def replica_of(server):
    [replica] = titled(server.process, "ServeReplica")
    return replica


def metrics_of(server):
    token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    return httpx.get(server.printed["Metrics"].strip(), headers=token).text


def log_probs(reply):
    return [candidate["log_prob"] for candidate in reply.json()["candidates"]]


def test_the_printed_curl_line_works_and_needs_the_key(server):
    def curl(key):
        environment = os.environ | {"PREFIXSCORE_API_KEY": key}
        line = server.printed["Try"]
        return json.loads(
            subprocess.run(line, shell=True, env=environment, capture_output=True).stdout
        )

    assert server.url.startswith("http://127.0.0.1:")
    assert len(curl(KEY)["candidates"]) == 2
    assert "API key" in curl("wrong")["error"]


def test_the_command_itself_never_imports_torch(server):
    """That would hold back the "Ready" line, and a stop during the import would not be clean."""
    assert not any("libtorch" in mapped.path for mapped in server.process.memory_maps())


def test_a_100_mb_body_is_refused_and_the_replica_does_not_hold_it(server):
    replica = replica_of(server)
    before = replica.memory_info().rss
    for body in (b" " * 10**8, (b" " * 10**6 for _ in range(100))):  # declared, and chunked
        assert server.client.post("/api/score", content=body).status_code == 413
    assert replica.memory_info().rss - before < 40e6  # a few copies of the 8 MiB that it may read
    assert server.client.post("/api/score", json=ROW).status_code == 200


def test_ten_times_the_queue_gets_right_answers_or_429(server, scorer):
    rows = [ROW | {"prompt": f"{number} days late. " * 30} for number in range(10 * QUEUE)]

    async def flood():
        async with httpx.AsyncClient(base_url=server.url, headers=HEADERS, timeout=60) as client:
            return await asyncio.gather(*(client.post("/api/score", json=row) for row in rows))

    replies = asyncio.run(flood())
    assert sum(reply.status_code == 200 for reply in replies) >= QUEUE
    for row, reply in zip(rows, replies, strict=True):
        if reply.status_code == 429:
            assert (reply.headers["Retry-After"], "queue" in reply.json()["error"]) == ("1", True)
        else:
            assert log_probs(reply) == near([score.log_prob for score in scorer.score(**row)])


def test_a_call_is_abandoned_when_its_client_hangs_up(server):
    address = httpx.URL(server.url)
    body = json.dumps(ROW | {"prompt": "Hung up", "model": REAL_MODEL})
    head = f"POST /api/score HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        # The call now waits for its model, whose first load takes a while.
        eventually(
            lambda: server.client.get("/api/info").json()["models"][1]["status"] == "loading"
        )

    def traced():
        return [
            t for t in server.client.get("/api/backend-traces").json() if t["prompt"] == "Hung up"
        ]

    assert [trace["status"] for trace in eventually(traced)] == [499]


def test_the_boundary_cases_get_the_batch_jobs_numbers(server, cli, tmp_path):
    cases = read_cases("boundary.jsonl")
    rows = [{"prompt": case["prompt"], "candidates": case["candidates"]} for case in cases]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    job = cli("score", tmp_path / "rows.json", tmp_path / "out", "--model", REAL_MODEL, "--no-ray")
    assert job.status == 0

    for row, batch in zip(rows, pq.read_table(tmp_path / "out").to_pylist(), strict=True):
        body = row | {"model": REAL_MODEL, "length_normalize": True}
        reply = server.client.post("/api/score", json=body).json()
        assert (reply["best"], reply["warnings"]) == (batch["best"], batch["warnings"])
        for found, expected in zip(reply["candidates"], batch["scores"], strict=True):
            if not expected["num_tokens"]:
                expected |= {"log_prob": 0, "length_normalized_log_prob": 0}
            assert found.pop("is_greedy") == expected.pop("is_greedy")
            assert found == near(expected)


def test_the_typesafe_sdk_gets_the_scorers_decisions(server, scorer, tiny_model):
    state, levels = {"message": "The parcel is late."}, ["not", {"when": "today"}]
    with typesafe.TypeSafeClient(api_key=KEY, base_url=server.url) as sdk:
        names = [model.name for model in sdk.models.list().models]
        reply = sdk.system_one(
            state=state,
            questions={
                "late": typesafe.Noul(instructions="Late?"),
                "team": typesafe.Choice(instructions="Who?", criteria={"b": "billing", "it": None}),
                "urgency": typesafe.Score(instructions="Urgent?", criteria=levels),
                "unasked": typesafe.Choice(criteria={"yes": None, "no": None}),
            },
        )
        with pytest.raises(typesafe.TypeSafeNotFoundError, match="is not served"):
            sdk.system_one(state=state, questions={"a": typesafe.Noul(instructions="?")}, model="x")
    late, team, urgency = scorer.decide(
        state,
        [
            {"type": "boolean", "question": "Late?"},
            {"type": "choice", "question": "Who?", "options": {"b": "billing", "it": "it"}},
            {"type": "score", "question": "Urgent?", "levels": levels},
        ],
    )

    assert (names, reply.model) == ([tiny_model, REAL_MODEL, "jev-latest"], tiny_model)
    assert reply.nouls["late"].noul == near(late["probability"])
    assert reply.choices["team"].choice == team["value"]
    assert reply.choices["team"].probabilities == near(team["distribution"])
    assert reply.choices["unasked"].choice in ("yes", "no")
    assert reply.scores["urgency"].score == near(urgency["score"])
    assert reply.scores["urgency"].legend == dict(enumerate(levels))


def test_prometheus_can_scrape_the_metrics(server):
    wanted = ["requests_total", "latency_seconds_count", "batch_size_count"]
    wanted += [f"{kind}_tokens_total" for kind in ("path", "computed", "cached")]
    for _ in range(2):  # the second finds its prompt in the cache
        server.client.post("/api/score", json=ROW | {"prompt": "Which team should answer? " * 20})

    def all_exported():
        text = metrics_of(server)
        return all(f"\nray_prefixscore_{name}{{" in text for name in wanted)

    assert eventually(all_exported, seconds=40)


def test_the_replica_takes_its_share_of_a_gpu(server):
    used = r'^ray_resources{.*Name="GPU".*State="USED".*} 0\.5$'
    assert eventually(lambda: re.search(used, metrics_of(server), re.M), seconds=40)


def test_a_killed_replica_comes_back(server):
    before, killed = server.client.post("/api/score", json=ROW), replica_of(server)
    killed.kill()
    eventually(lambda: server.client.get("/health").status_code == 200)
    assert replica_of(server).pid != killed.pid
    assert log_probs(server.client.post("/api/score", json=ROW)) == near(log_probs(before))


def test_sigterm_stops_everything_quietly(server):
    children = server.process.children(recursive=True)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    psutil.wait_procs(children, 0.5)
    assert not commands(children)
    assert not re.search("Traceback|WARNING|ERROR", server.errors.read_text())
