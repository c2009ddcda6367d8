"""AgentJev checkpoints, against answers from one forward for each path."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file, save_file

from prefixscore import Scorer, UsageError
from tests.support import CASES, read_cases

CHECKPOINT, ROWS = CASES / "decision_tiny", read_cases("decisions.jsonl")


def expected(row):
    return {name: pytest.approx(shares, abs=1e-4) for name, shares in row["expected"].items()}


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(CHECKPOINT, tmp_path / "checkpoint")


@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 7}, {"sharing": "off"}], ids=str)
def test_the_cases_match_in_python(options):
    scorer = Scorer(CHECKPOINT, **options)
    assert scorer.mode == ("plain" if "sharing" in options else "shared")
    for row in ROWS:
        answers = scorer.decide(row["state"], row["questions"])
        assert {answer["id"]: answer["distribution"] for answer in answers} == expected(row)


def test_the_cases_match_in_a_batch_job(cli, tmp_path):
    done = cli("decide", CASES / "decisions.jsonl", tmp_path, "--model", CHECKPOINT, "--no-ray")
    assert done.status == 0
    for row, answers in zip(ROWS, pq.read_table(tmp_path)["answers"].to_pylist(), strict=True):
        found = {a["id"]: {e["key"]: e["probability"] for e in a["distribution"]} for a in answers}
        assert found == expected(row)


def test_asking_for_log_probabilities_is_a_clear_error(agentjev, cli, tmp_path):
    with pytest.raises(UsageError, match=r"AgentJev checkpoint.*cannot give log-probabilities"):
        agentjev.score("a", ["b"])
    done = cli("score", CASES / "boundary.jsonl", tmp_path, "--model", CHECKPOINT, "--no-ray")
    assert done.status == 2
    assert "AgentJev checkpoint" in done.err


def test_temperatures_are_optional(copy):
    (copy / "temperatures.json").unlink()
    [answer] = Scorer(copy).decide(ROWS[0]["state"], [ROWS[0]["questions"][1]])
    true, false = ROWS[0]["expected"]["angry"].values()
    odds = answer["distribution"]["true"] / answer["distribution"]["false"]
    assert odds == pytest.approx((true / false) ** 1.5, abs=1e-4)


def test_a_bad_temperature_is_named(copy):
    (copy / "temperatures.json").write_text(json.dumps({"score": {"temperature": 0}}))
    with pytest.raises(UsageError, match="temperature of score is 0"):
        Scorer(copy)


@pytest.mark.parametrize("name", ["path_encoder.backbone.norm.weight", "scorer.fc2.bias"])
def test_a_missing_weight_is_named(copy, name):
    weights = load_file(CHECKPOINT / "model.safetensors")
    del weights[name]
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(UsageError, match=name):
        Scorer(copy)
