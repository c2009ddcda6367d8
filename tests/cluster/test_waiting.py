"""A job says what it is waiting for, and its tasks are sent no list of all the files."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import ray

import prefixscore
from prefixscore._batch import progress
from prefixscore._batch.options import JobOptions
from prefixscore._cluster.pipeline import RayExecutor
from prefixscore._cluster.waiting import Wait
from tests.batch.jobs import save_rows
from tests.cluster.tasks import CopyIds
from tests.processes import eventually, free_port


@pytest.fixture
def heard(monkeypatch, capsys):
    """Gives all that has been said on stderr, by jobs that bear only a moment's silence."""
    monkeypatch.setattr(progress, "_SECONDS_OF_SILENCE", 0.2)
    said = []
    return lambda: said.append(capsys.readouterr().err) or "".join(said)


def test_from_its_first_task_a_job_names_what_it_lacks_and_what_the_cluster_has(
    shared_ray, heard, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("prefixscore._batch.executor._LITTLE", 0)
    count = int(ray.cluster_resources()["CPU"])
    cpus, gpu = (ray.util.placement_group([held]) for held in ({"CPU": count}, {"GPU": 1}))
    ray.get([cpus.ready(), gpu.ready()])
    rows = save_rows(tmp_path / "rows.parquet", 2)
    flags = {"model": tiny_model, "task": CopyIds(), "device": "cpu", "gpus_per_actor": 1}
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(prefixscore.run, rows, tmp_path / "out", **flags)
        try:
            eventually(lambda: "waiting for 1 CPU for a task that reads the files" in heard())
            assert f"has 1 node, with {count} CPU" in heard() and "(0 free); no node" in heard()
            ray.util.remove_placement_group(cpus)
            eventually(lambda: "for an actor. The cluster has 1 node, with 1 GPU (0" in heard())
        finally:
            ray.util.remove_placement_group(cpus)
            ray.util.remove_placement_group(gpu)
        assert job.result().rows == 2
    assert "Taking the checksums of the input and the model (for " in heard()


def test_a_slow_step_is_named_but_not_again_and_again(heard, tiny_model, tmp_path):
    class Slow(CopyIds):
        def check(self, model):
            eventually(lambda: f"Checking the model {tiny_model} (for " in heard())
            time.sleep(0.5)

        def visit(self, number):
            if number == 1:
                eventually(lambda: "s), reading, scoring or storing the next part" in heard())

    rows, before = save_rows(tmp_path / "rows.parquet", 2), set(threading.enumerate())
    flags = {"model": tiny_model, "task": Slow(), "no_ray": True, "rows_per_part": 1}
    prefixscore.run(rows, tmp_path / "out", **flags)
    assert heard().count("Checking the model") == 1
    eventually(lambda: set(threading.enumerate()) <= before)


def test_tasks_that_advance_are_counted_and_a_silent_head_is_named(shared_ray, monkeypatch):
    def no_answer(*_):
        raise ray.exceptions.RpcError("Deadline Exceeded")

    monkeypatch.setattr("prefixscore._cluster.waiting.get_cluster_status", no_answer)
    with (wait := Wait()).needing({"CPU": 1}, "a task"):
        wait.note("1 of 2 pieces done")
        assert wait.reason() == "1 of 2 pieces done"
        assert wait.reason().endswith("head node, which does not answer")
    assert wait.reason() is None


def test_an_address_where_nothing_listens_is_refused_at_once(
    cli, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{free_port()}")
    rows = save_rows(tmp_path / "rows.parquet", 1)
    run = cli("score", rows, tmp_path / "out", "--model", tiny_model)
    assert run.status == 2 and f"cannot join the Ray cluster at RAY_ADDRESS={address}" in run.err
    assert "Connection refused" in run.err


def test_a_worker_unpickles_what_the_tasks_share_only_once(shared_ray):
    class AllTheFiles:
        def __getstate__(self):
            return True

        def __setstate__(self, _):
            self.unpickled = time.time_ns()

    def look(files, _):
        return ray.get_runtime_context().get_worker_id(), files.unpickled

    executor = RayExecutor(None, JobOptions(), private=True)
    seen = set(executor.map(partial(look, AllTheFiles()), range(200)))
    assert len(seen) == len({worker for worker, _ in seen}) < 200
