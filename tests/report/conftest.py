import json
import random
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prefixscore
from prefixscore.tasks import DecideTask, ScoreTask
from tests.support import TEXT, save_model, tiny_module

HTML = "<img src=x onerror=alert(1)></td>\x1b[2J"


def judged(output):
    frame = pd.read_parquet(output).sort_values("id")
    frame = frame[~frame["id"].isin([3, 4])].set_index("id")
    confidence = [max(score["probability"] for score in scores) for scores in frame["scores"]]
    return frame.assign(confidence=confidence, right=frame["intent"] == frame["best_candidate"])


@pytest.fixture(scope="session")
def jobs(tiny_model, scorer, tmp_path_factory):
    """Two models' jobs over rows whose gold is drawn from the first one's own probabilities."""
    folder, draw = tmp_path_factory.mktemp("jobs"), random.Random(0)
    labels = ["billing", "delivery", "account", HTML]
    task = ScoreTask(
        candidates=labels, candidate_prefix=" ", normalize="token", gold_column="intent"
    )
    rows = [
        {
            "id": n,
            "prompt": " ".join(draw.choices(TEXT.split(), k=5)),
            "team": [HTML, "b", None][n % 3],
            "intent": "",
        }
        for n in range(1200)
    ]
    for row, scored in zip(rows, scorer(rows, task=task), strict=True):
        [row["intent"]] = draw.choices(
            labels, [score["probability"] ** 3 for score in scored["scores"]]
        )
    rows[3]["prompt"], rows[4]["intent"] = None, "no such label"
    pq.write_table(pa.Table.from_pylist(rows), source := folder / "rows.parquet")

    def run(name, model=tiny_model, source=source, **flags):
        prefixscore.run(
            source, folder / name, model=model, task=task, no_ray=True, rows_per_part=500, **flags
        )
        return folder / name

    other = save_model(folder / "model", tiny_module(seed=1))
    return SimpleNamespace(
        first=run("first"),
        second=run("second", other, group_prefixes=True),
        run=run,
        source=source,
        labels=labels,
        other_model=other,
    )


@pytest.fixture
def run(tiny_model, tmp_path):
    """Makes a `score` job of these rows, or a `decide` job if they have a state."""

    def job(name, rows, model=tiny_model, adapter=None, **options):
        (source := tmp_path / f"{name}.json").write_text(json.dumps(rows))
        task = (DecideTask if "state" in rows[0] else ScoreTask)(**options)
        prefixscore.run(
            source, tmp_path / name, model=model, adapter=adapter, task=task, no_ray=True
        )
        return tmp_path / name

    return job


@pytest.fixture
def report(cli):
    def figures(*arguments):
        run = cli("report", *arguments, "--json")
        assert run.status == 0, run.err
        return json.loads(run.out)

    return figures
