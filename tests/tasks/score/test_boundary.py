"""The scoring rule on real models, against one eager float32 forward for each candidate."""

from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixscore import Scorer
from tests.support import near, read_cases

CASES = read_cases("boundary.jsonl")


@pytest.mark.parametrize(
    ("model", "way"),
    [
        *((model, "python") for model in sorted({case["model"] for case in CASES})),
        ("distilbert/distilgpt2", "job"),
    ],
)
def test_boundary_cases(model, way, cli, tmp_path, smollm):
    cases = [case for case in CASES if case["model"] == model]
    rows = [{"prompt": case["prompt"], "candidates": case["candidates"]} for case in cases]
    if way == "python":
        scorer = smollm if "SmolLM2" in model else Scorer(model)
        results = [scorer.score(**row, token_logprobs=True) for row in rows]
        found = [[asdict(score) for score in scores] for scores in results]
    else:
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
        flags = ["--model", model, "--token-logprobs", "--device=cpu", "--no-ray"]
        assert cli("score", tmp_path / "in.parquet", tmp_path / "out", *flags).status == 0
        found = pq.read_table(tmp_path / "out")["scores"].to_pylist()

    for case, scores in zip(cases, found, strict=True):
        for expected, score, text in zip(case["expected"], scores, case["candidates"], strict=True):
            score["tokens"] = [token["token"] for token in score["tokens"]]
            if "\ufffd" in "".join(expected.get("tokens", [])):  # these were decoded one by one
                assert "".join(score["tokens"]).strip() == text
                score["tokens"] = expected["tokens"]
            numbers = {name: near(expected[name]) for name in ("log_prob", "probability")}
            assert {name: score[name] for name in expected} == expected | numbers, case["about"]
