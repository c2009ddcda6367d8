"""Buckets and the Hub: outages, refusals, globs, and inputs of many files."""

import pickle
import sys

import httpx
import pyarrow.parquet as pq
import pytest
from pyarrow import fs as pafs

from prefixscore._inputs.locations import find_files, parse_location
from prefixscore._inputs.stores import hub as hub_store
from prefixscore._inputs.stores.buckets import Url
from tests.batch.jobs import log_probs, some_rows
from tests.buckets import DENIED, KEYS, SLOW_DOWN, s3_server
from tests.processes import eventually, free_port, started
from tests.support import near

ROWS = 6


def put(url, table):
    location = parse_location(url)
    pq.write_table(table, location.path, filesystem=location.fs)


def assert_scored(url, scorer):
    location = parse_location(url)
    table = pq.read_table(location.path, filesystem=location.fs)
    assert table["id"].to_pylist() == list(range(ROWS))
    assert log_probs(table) == near(log_probs(scorer(some_rows(ROWS))))


@pytest.fixture
def s3(monkeypatch):
    with s3_server("data") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        put("s3://data/in/a/rows.parquet", some_rows(ROWS))
        yield server


def test_outages_during_listing_reading_and_writing_cost_only_time(s3, score, scorer):
    waiting = s3.go_down(
        0.5,
        lambda request: "list-type" in request.args,
        lambda request: request.method == "GET" and request.path.endswith("rows.parquet"),
        lambda request: request.method == "PUT" and "part-00001" in request.path,
    )
    run = score("s3://data/in", "--rows-per-part", 2, output="s3://data/out")
    assert run.status == 0 and not waiting, run.err
    assert_scored("s3://data/out", scorer)


def test_a_workers_copy_retries_too_however_often_it_has_before(s3):
    """Arrow's pickle gives up after 3 attempts, and its standard strategy after 100 in all."""
    copy = pickle.loads(pickle.dumps(parse_location("s3://data/in/a/rows.parquet")))
    turns = iter([SLOW_DOWN] * 5 + [None] + [SLOW_DOWN, None] * 110)
    s3.refusal = lambda _: next(turns)
    assert all(copy.info().is_file for _ in range(111)) and s3.refused == 115


@pytest.mark.parametrize(
    ("is_denied", "failure"),
    [
        (lambda request: True, "cannot read s3://data/out"),
        (lambda request: "/in" in request.path, "cannot read s3://data/in"),
        (lambda request: request.args.get("prefix") == "out/", "cannot read s3://data/out"),
        (lambda request: request.args.get("prefix") == "in/", "cannot read s3://data/in"),
        (
            lambda request: request.method == "GET" and request.path.endswith("rows.parquet"),
            "cannot read s3://data/in/a/rows.parquet",
        ),
        (lambda request: request.method == "PUT", "cannot write s3://data/out/_manifest.json"),
        (lambda request: "part-" in request.path, "cannot write s3://data/out/part-00000.parquet"),
    ],
)
def test_denied_access_gets_one_plain_message(s3, score, is_denied, failure):
    s3.refusal = lambda request: DENIED if is_denied(request) else None
    run = score("s3://data/in", output="s3://data/out")
    assert run.status == 2 and s3.refused <= 2
    assert run.err.splitlines()[-1].startswith(f"prefixscore: {failure}: access is denied. ")
    assert "AWS_ACCESS_KEY_ID" in run.err and "AWS Error" not in run.err


def test_a_secret_in_a_url_is_used_but_never_shown_or_stored(s3, score, monkeypatch):
    for name in KEYS:
        monkeypatch.delenv(name)
    bucket = "s3://{}:{}@data".format(*KEYS.values())
    runs = [
        score(f"{bucket}/{source}", output=f"{bucket}/out?region=us-east-1")
        for source in ("in", "absent", "in?regoin=x")
    ]
    assert [run.status for run in runs] == [0, 2, 2] and " s3://data/out\n" in runs[0].out
    with parse_location(f"{bucket}/out/_manifest.json").open() as manifest:
        shown = manifest.read().decode() + "".join(run.out + run.err for run in runs)
    assert "secret" not in shown and "the-key" not in shown


@pytest.mark.parametrize(
    ("text", "path", "credentials", "settings"),
    [
        ("s3://b/data/?/x.parquet", "b/data/?/x.parquet", "", {}),
        ("s3://b/day=0?/hour=1/part-?", "b/day=0?/hour=1/part-?", "", {}),
        ("s3://b/?.csv?region=r&scheme=http", "b/?.csv", "", {"region": "r", "scheme": "http"}),
        ("s3://b?endpoint_override=http://h:1", "b", "", {"endpoint_override": "http://h:1"}),
        ("s3://k:a/b@b/me@home.csv", "b/me@home.csv", "k:a/b", {}),
        ("s3://k:p@ss@b/x", "b/x", "k:p@ss", {}),
        ("s3://b/10:30/me@home.csv", "b/10:30/me@home.csv", "", {}),
        ("gs://anonymous@b/x", "b/x", "anonymous", {}),
        ("hdfs://host:8020/me@home", "host:8020/me@home", "", {}),
    ],
)
def test_a_url_is_taken_apart(text, path, credentials, settings):
    assert Url.parse(text) == Url(text.partition(":")[0], path, credentials, settings)


def test_a_question_mark_is_a_wildcard(s3, tmp_path):
    for root in ("s3://data/in", f"file://{tmp_path}"):
        for folder in ("a", "b", "ab"):
            (tmp_path / folder).mkdir(exist_ok=True)
            put(f"{root}/{folder}/rows.parquet", some_rows(1))
        found = find_files(parse_location(f"{root}/?/row?.parquet"), None)
        assert [file.location.path.split("/")[-2] for file in found] == ["a", "b"]


@pytest.fixture
def gcs(monkeypatch):
    """In a process of its own, since Arrow holds the interpreter's lock during some requests."""
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1"]
    command += [f"--port={(port := free_port())}", "--in-memory", "--default-bucket=data", "-q"]
    with started(command) as emulator:
        eventually(lambda: httpx.get(f"http://127.0.0.1:{port}"), emulator)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        yield


def test_a_job_on_google_cloud_storage_runs_and_resumes(gcs, score, scorer):
    put("gs://data/in/a.parquet", some_rows(ROWS).slice(0, 4))
    put("gs://data/in/b.parquet", some_rows(ROWS).slice(4))
    command = "gs://data/in/?.parquet", "--rows-per-part", 2
    run = score(*command, output="gs://data/out")
    assert run.status == 0, run.err
    copy = pickle.loads(pickle.dumps(parse_location("gs://data/out/part-00001.parquet")))
    assert isinstance(copy.fs, pafs.GcsFileSystem)
    copy.fs.delete_file(copy.path)
    assert "4 of these in an earlier run" in score(*command, output="gs://data/out").out
    assert_scored("gs://data/out", scorer)


@pytest.mark.parametrize("statuses", [[401], [503, 403]])
def test_google_is_asked_again_until_it_refuses(s3, score, monkeypatch, statuses):
    """The emulator never fails, so the door of the S3 server answers in its place."""
    monkeypatch.setitem(KEYS, "AWS_ACCESS_KEY_ID", "")
    s3.refusal = lambda _: (statuses[min(s3.refused, len(statuses) - 1)], "No")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", s3.environment["AWS_ENDPOINT_URL"])
    run = score("gs://data/in")
    assert run.status == 2 and "cannot read gs://data/in: access is denied" in run.err, run.err
    assert "GOOGLE_APPLICATION_CREDENTIALS" in run.err


def test_a_file_of_the_hub_travels_without_its_neighbours_and_is_read_with_no_listing(hub):
    sizes = []
    for count in (10, 1000):
        hub.repositories[f"datasets/o/{count:04}"] = {f"d/{n:04}.csv": b"a\n" for n in range(count)}
        files = find_files(parse_location(f"hf://datasets/o/{count:04}/d"), None)
        sizes.append(len(sent := pickle.dumps(files[7].location)))
    assert sizes[0] == sizes[1] and len(files) == 1000

    hub_store._of_this_process.cache_clear()
    hub.asked.clear()
    with (copy := pickle.loads(sent)).open() as file:
        assert file.read() == b"a\n" and copy.stamp() == files[7].location.stamp()
    assert not [path for path in hub.asked if "/tree/" in path]


def test_a_private_dataset_names_the_token(hub, score, monkeypatch):
    hub.repositories["datasets/o/private"] = {"a.jsonl": b'{"prompt": "a", "candidates": ["b"]}'}
    hub.token = "hf_sesame"
    run = score("hf://datasets/o/private")
    assert run.status == 2 and "access is denied" in run.err and "HF_TOKEN" in run.err, run.err
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert score("hf://datasets/o/private").status == 0
