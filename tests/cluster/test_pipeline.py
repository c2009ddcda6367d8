"""The Ray Data pipeline, on the suite's shared Ray instance."""

import os
import signal
from functools import partial
from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import pytest
import ray
import torch

import prefixscore
from prefixscore._batch.options import JobOptions
from prefixscore._cluster.pool import Pool, plan_pool
from prefixscore._errors import RunError, UsageError
from prefixscore._inputs.locations import find_files, parse_location
from prefixscore._model import ModelOptions
from prefixscore.tasks import ScoreTask
from tests.batch.jobs import log_probs, save_rows, some_rows
from tests.buckets import KEYS, s3_server
from tests.cluster.tasks import CopyIds
from tests.processes import eventually, titled


@pytest.fixture
def run_ids(shared_ray, tiny_model, tmp_path):
    """Runs a `CopyIds` over 20 rows in four parts, and gives the copies."""
    rows, out = save_rows(tmp_path / "rows.parquet", 20), tmp_path / "out"

    def run(task, **flags):
        prefixscore.run(rows, out, model=tiny_model, task=task, device="cpu", **flags)
        return pq.read_table(out)["copy"].to_pylist()

    return partial(run, rows_per_part=5)


def test_a_job_outlives_its_actor_and_the_helper_that_counts_attempts(run_ids, tmp_path):
    actor_died, helper_died = tmp_path / "actor died", tmp_path / "helper died"

    class Deadly(CopyIds):
        def visit(self, number):
            if number == 5 and not actor_died.exists():
                actor_died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if number == 10:
                [helper] = titled(psutil.Process().parent(), "Referee")
                helper.kill()
                helper_died.touch()

    assert run_ids(Deadly()) == list(range(20))
    assert actor_died.exists() and helper_died.exists()


def test_of_two_parts_in_one_actor_the_deadly_one_is_named(run_ids, tmp_path):
    deaths = tmp_path / "deaths"

    class Deadly(CopyIds):
        def visit(self, number):
            if number == 7:
                with deaths.open("a") as file:
                    file.write("x")
                os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RunError) as failure:
        run_ids(Deadly(), gpus_per_actor=1, actors=1)
    eventually(lambda: ray.available_resources().get("GPU") == 1, seconds=60)  # the error is held
    failure.match(r"rows 5 to 9 of .*parquet killed their actor 3 times")
    assert deaths.read_text() == "xxx" and not (tmp_path / "out" / "_SUCCESS").exists()
    assert run_ids(CopyIds(), no_ray=True) == list(range(20))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA")
def test_a_gpu_without_cuda_gets_one_plain_message(shared_ray, cli, tiny_model, tmp_path):
    out = tmp_path / "out"
    command = ["score", save_rows(tmp_path / "rows.parquet", 3), out, "--model", tiny_model]
    run = cli(*command)
    *progress, message = run.err.splitlines()
    assert run.status == 2 and len(progress) == 1, run.err
    assert "finds no CUDA device" in message and "--device cpu" in message

    # The advice works, and the failed job's bfloat16 is not inherited.
    assert cli(*command, "--device", "cpu", "--no-ray").status == 0
    assert '"dtype": "float32"' in (out / "_manifest.json").read_text()


@pytest.fixture
def bucket(monkeypatch):
    with s3_server("data") as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.environment["AWS_ENDPOINT_URL"])
        yield f"s3://{KEYS['AWS_ACCESS_KEY_ID']}:secret@data"


def test_s3_in_and_out_with_two_actors_that_share_a_gpu_and_a_dtype(
    shared_ray, bucket, cli, tiny_model, scorer
):
    store, rows = parse_location(bucket), some_rows(40)
    pq.write_table(rows.slice(0, 30), "data/in/a.parquet", filesystem=store.fs)
    with store.fs.open_output_stream("data/in/b.jsonl") as file:
        file.write(rows.slice(30).to_pandas().to_json(orient="records", lines=True).encode())
    assert len(find_files(parse_location(f"{bucket}/i*/*.parquet"), None)) == 1
    command = ["score", f"{bucket}/in", f"{bucket}/out", "--model", tiny_model, "--device=cpu"]
    command += ["--candidate= yes", "--candidate= no", "--baseline=sample"]

    earlier = ray._private.state.actors().keys()
    run = cli(*command, "--rows-per-part", 7, "--gpus-per-actor", 0.5, "--dtype", "half")
    actors = [actor for key, actor in ray._private.state.actors().items() if key not in earlier]
    pool = [actor for actor in actors if "ScorerActor" in actor["ActorClassName"]]
    assert sum(bool(actor["Address"]["NodeID"]) for actor in pool) == 3  # one reads the sample
    eventually(lambda: ray.available_resources().get("GPU") == 1, seconds=60)
    assert run.status == 0 and "secret" not in run.out + run.err and " float16\n" in run.out
    table = pq.read_table("data/out", filesystem=store.fs)
    assert (
        table["source_file"].to_pylist()
        == ["s3://data/in/a.parquet"] * 30 + ["s3://data/in/b.jsonl"] * 10
    )
    expected = log_probs(scorer(rows, task=ScoreTask(candidates=[" yes", " no"])))
    assert log_probs(table) == pytest.approx(expected, abs=0.05)
    [subtracted] = {row[0]["baseline_log_prob"] for row in table["scores"].to_pylist()}
    assert subtracted == pytest.approx(sum(expected[::2]) / 40, abs=0.05)

    store.fs.delete_file("data/out/part-00004.parquet")
    assert "33 of these in an earlier run" in cli(*command, "--no-ray").out
    resumed = pq.read_table("data/out", filesystem=store.fs)
    assert resumed.drop_columns("scores") == table.drop_columns("scores")
    assert resumed.schema == table.schema


def test_a_path_that_workers_cannot_see_is_refused(shared_ray, cli, tiny_model, tmp_path):
    with open(save_rows(tmp_path / "rows.parquet", 3)) as file:
        only_ours = os.dup2(file.fileno(), 777)
    run = cli("score", "/dev/fd/777", tmp_path / "out", "--model", tiny_model)
    os.close(only_ours)
    assert run.status == 2 and "on the node 127.0.0.1: /dev/fd/777 is gone, or a worker" in run.err


GPUS = [{"CPU": 0}, {"CPU": 8, "GPU": 1}, {"CPU": 32, "GPU": 4}]


@pytest.mark.parametrize(
    ("nodes", "device", "options", "can_grow", "pool"),
    [
        ([{"CPU": 2}], "auto", {}, False, Pool(1, 1, 2, 0)),
        ([{"CPU": 32}], "auto", {}, False, Pool(4, 4, 8, 0)),
        ([{"CPU": 2}], "auto", {"actors": 4}, False, Pool(4, 4, 0.5, 0)),
        (GPUS, "auto", {}, True, Pool(5, None, 8, 1)),
        (GPUS, "auto", {"gpus_per_actor": 0.5}, True, Pool(10, None, 4, 0.5)),
        (GPUS[:1], "cuda", {"actors": 8}, True, Pool(1, 8, 4, 1)),
        ([{"CPU": 96, "GPU": 2}], "cpu", {"gpus_per_actor": 1}, False, Pool(2, 2, 8, 1)),
        ([{"CPU": 1, "GPU": 1}], "cuda", {"gpus_per_actor": 0.3}, False, Pool(3, 3, 0.333, 0.3)),
        (GPUS[:2], "cpu", {}, True, Pool(1, None, 8, 0)),
    ],
)
def test_the_pool_fits_the_cluster(nodes, device, options, can_grow, pool):
    assert plan_pool(nodes, device, JobOptions(**options), can_grow=can_grow) == pool


@pytest.mark.parametrize(("gigabytes", "actors", "cpus"), [(1, 8, 8), (32, 2, 32), (500, 1, 64)])
def test_a_large_model_gets_fewer_and_wider_actors(gigabytes, actors, cpus):
    node = {"CPU": 64, "memory": 90e9}
    pool = plan_pool([node], "cpu", JobOptions(), gigabytes * 1e9, can_grow=False)
    assert pool == Pool(actors, actors, cpus, 0)


def test_a_gpu_that_can_never_come_is_not_waited_for():
    with pytest.raises(UsageError, match="room for 0 actors"):
        plan_pool([{"CPU": 2}], "cuda", JobOptions(), can_grow=False)


@pytest.mark.parametrize(("gpus", "share"), [(1, []), (0.25, [0.25])])
def test_an_actor_keeps_to_its_share_of_a_gpu(gpus, share, monkeypatch):
    """CUDA is only pretended here."""
    from prefixscore._cluster import worker

    given, limits = SimpleNamespace(get_assigned_resources=lambda: {"CPU": 3, "GPU": gpus}), []
    monkeypatch.setattr(worker.ray, "get_runtime_context", lambda: given)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", limits.append)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")
    assert worker.settle(ModelOptions("any")).device == "cuda"
    assert (limits, os.environ["RAYON_NUM_THREADS"]) == (share, "3")
