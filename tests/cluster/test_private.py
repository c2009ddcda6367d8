"""The cluster that a command starts for itself."""

import contextlib
import ipaddress
import os
import signal
from unittest import mock

import psutil
import pytest

from prefixscore._batch.store.output import OutputFolder
from tests.batch.jobs import assert_complete, save_rows, written
from tests.processes import PREFIXSCORE, commands, eventually, family, started

ROWS = 1000


def addresses(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("inet"):
                for end in filter(None, (connection.laddr, connection.raddr)):
                    yield ipaddress.ip_address(end.ip.removeprefix("::ffff:"))


@pytest.mark.own_ray
def test_a_stopped_job_resumes_on_a_quiet_cluster_until_ctrl_c(tiny_model, tmp_path, scorer, cli):
    rows, out, home = (
        save_rows(tmp_path / "rows.parquet", ROWS),
        tmp_path / "out",
        tmp_path / "home",
    )
    home.mkdir()
    arguments = ["score", rows, out, "--model", tiny_model, "--rows-per-part", 10]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
        "HOME": str(home)
    }

    def only_two(output, manifest, part, *rest, store=OutputFolder.write_part):
        if part == 2:
            raise KeyboardInterrupt
        store(output, manifest, part, *rest)

    with mock.patch.object(OutputFolder, "write_part", only_two):
        assert cli(*arguments, "--no-ray").status == 130
    begun = written(out)
    assert len(begun) == 2

    rehearsal = ["--device", "cpu", "--gpus-per-actor", 1]  # the cluster declares a logical GPU
    with started([*PREFIXSCORE, *arguments, *rehearsal], env=environment) as job:
        eventually(lambda: len(written(out)) > len(begun), job)
        processes = family(job)
        lines, seen = commands(processes).values(), set(addresses(processes))
        os.killpg(job.pid, signal.SIGINT)
        said, _ = job.communicate(timeout=120)
    assert seen and all(address.is_loopback for address in seen)
    assert not any("dashboard.py" in line for line in lines)  # it would ask for metadata
    assert not (home / ".ray" / "auth_token").exists()
    assert job.returncode == 130 and "to resume" in said and "Traceback" not in said
    psutil.wait_procs(processes, timeout=2)
    assert not commands(processes)

    kept = 10 * len(written(out))
    assert f"{kept} of these in an earlier run" in cli(*arguments, "--no-ray").out
    assert begun.items() < written(out).items()
    assert_complete(out, scorer, ROWS)
