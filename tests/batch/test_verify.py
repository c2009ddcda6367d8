import re

import pytest

from prefixscore._engine.run import Run
from tests.batch.jobs import save_rows


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_model_passes(cli, tiny_model, dtype):
    run = cli("verify", "--model", tiny_model, "--dtype", dtype)
    assert run.status == 0 and "shared: " in run.out and "20 candidates in 5 rows" in run.out
    assert re.search("^Kernel +tiled$", run.out, re.M)
    assert ("Plain drift" in run.out) == (dtype == "bfloat16")


def test_a_fault_that_the_probe_misses_exits_with_1(cli, tiny_model, tmp_path, monkeypatch):
    sound = Run.values
    monkeypatch.setattr(Run, "values", lambda run: lambda: sound(run)() - int(len(run.forest) > 80))
    run = cli("verify", save_rows(tmp_path / "in.parquet", 30), "--model", tiny_model)
    assert run.status == 1 and "24 candidates are beyond the tolerance" in run.err
