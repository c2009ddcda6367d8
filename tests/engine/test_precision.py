"""Half precision: the logits stay float32, and a pick that could be rounding is flagged."""

from functools import partial
from itertools import pairwise
from operator import and_
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from prefixscore import Scorer
from prefixscore._engine.device.widening import InFloat32
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.hf.precision import measure_drift
from tests.batch.jobs import save_rows
from tests.engine.strategies import make_engine, path, score_paths
from tests.engine.test_architectures import FAMILIES
from tests.support import TEXT, eager_log_probs, tiny_module

CLOSE = "two best closer than bfloat16's drift"


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("own_code", [False, True])
def test_large_logits_are_not_rounded(share, own_code):
    module = tiny_module().bfloat16()
    engine = make_engine(module, share=share)
    # Adding 200 to every logit changes no probability, but in bfloat16 it rounds them to integers.
    tokens = list(range(3, 40))
    [before] = score_paths(engine, [path(tokens)])
    module.lm_head.bias = torch.nn.Parameter(torch.full([320], 200.0, dtype=torch.bfloat16))
    engine = make_engine(module, share=share)
    if own_code:
        engine.backbone._linear_head = None
    [after] = score_paths(engine, [path(tokens)])
    assert after.log_probs == pytest.approx(before.log_probs, abs=1e-3)
    assert eager_log_probs(module, tokens, 1) != pytest.approx(before.log_probs, abs=0.1)


@pytest.mark.parametrize("family", ["Llama", "Gemma 2", "Granite", "Cohere 2"])
def test_scaled_and_capped_heads_are_recognised(family):
    _, kind, settings = FAMILIES[family]
    assert make_engine(tiny_module(kind, **settings).bfloat16()).backbone._linear_head


def test_a_head_that_its_config_does_not_describe_runs_its_own_code():
    module = tiny_module()
    module.lm_head.register_forward_hook(lambda _, inputs, logits: logits / 2)
    engine = make_engine(module)
    [scores] = score_paths(engine, [path([3, 4, 5, 6])])
    assert engine.method.mode == "shared" and engine.backbone._linear_head is None
    assert scores.log_probs == pytest.approx(eager_log_probs(module, [3, 4, 5, 6], 1), abs=1e-4)


def test_close_calls_are_flagged_with_top_k_too_and_never_in_float32(tiny_model, scorer):
    half = Scorer(tiny_model, dtype="bfloat16")
    candidates = [[token, 9, 9] for token in range(3, 300)]
    totals = [score.log_prob for score in half.score([5, 6], candidates)]
    ranked = sorted(range(len(totals)), key=totals.__getitem__)
    near_pair = min(pairwise(ranked), key=lambda pair: totals[pair[1]] - totals[pair[0]])
    close, clear = ([candidates[i] for i in pair] for pair in (near_pair, (ranked[0], ranked[-1])))
    for top_k in (None, 1):
        [warning] = half.score([5, 6], close, top_k=top_k).warnings
        assert warning.startswith(CLOSE)
        assert half.score([5, 6], clear, top_k=top_k).warnings == []
    assert scorer.score([5, 6], [close[0]] * 2).warnings == []


def test_the_summary_counts_close_calls_and_they_cover_the_changed_picks(cli, tiny_model, tmp_path):
    rows, tables = save_rows(tmp_path / "rows.parquet", 1000), {}
    for dtype in ("float32", "bfloat16"):
        command = ["score", rows, tmp_path / dtype, "--model", tiny_model, "--dtype", dtype]
        run = cli(*command, "--no-ray", "--normalize", "token")
        tables[dtype] = pq.read_table(tmp_path / dtype).to_pylist()
    flagged = [any(w.startswith(CLOSE) for w in row["warnings"]) for row in tables["bfloat16"]]
    changed = [exact["best"] != half["best"] for exact, half in zip(*tables.values(), strict=True)]
    assert 0 < sum(changed) <= sum(flagged) < 100
    assert sum(map(and_, flagged, changed)) >= 0.8 * sum(changed)
    for summary in (run.out, cli(*command, "--normalize", "token").out):  # and once it is finished
        assert f" {sum(flagged)} {CLOSE}\n" in summary


@pytest.fixture
def quick_bfloat16(monkeypatch):
    """Torch adds bfloat16 products in float32 too, but on many CPUs at an eighth of the rate."""

    def in_float32(product, *operands):
        wide = (operand if operand is None else operand.float() for operand in operands)
        return product(*wide).to(operands[1].dtype)

    for owner, name in ((torch, "addmm"), (torch.nn.functional, "linear")):
        monkeypatch.setattr(owner, name, partial(in_float32, getattr(owner, name)))


@pytest.mark.usefixtures("quick_bfloat16")
@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_the_drift_is_near_the_real_one_whether_or_not_the_weights_were_rounded(model, smollm):
    unshared = partial(Scorer, model, sharing="off", max_batch_tokens=1)  # it has least to probe
    half = unshared(dtype="bfloat16")
    exact = smollm if "SmolLM2" in model else unshared(dtype="float32")
    ours, theirs = (s.score("", [TEXT], token_logprobs=True)[0].tokens for s in (half, exact))
    errors = [abs(a.log_prob - b.log_prob) for a, b in zip(ours, theirs, strict=True)]
    assert 1 / 3 < half._model.drift.token / np.quantile(errors, 0.9) < 3


def test_the_drift_needs_no_wide_copy_of_the_vocabulary_and_never_stops_a_load(monkeypatch):
    backbone, sample = Backbone(tiny_module(vocab_size=5000).bfloat16()), np.arange(9, dtype="i4")
    widen, sizes = InFloat32._widen, []

    def watched(mode, value, **more):
        sizes.append(value.numel() if torch.is_tensor(value) else 0)
        return widen(mode, value, **more)

    monkeypatch.setattr(InFloat32, "_widen", watched)
    usual = pytest.approx(0.1, abs=0.002)
    assert 0 < measure_drift(backbone, sample, weights_rounded=True).token != usual
    assert max(sizes) < backbone.head.weight.numel() / 2

    monkeypatch.setattr(InFloat32, "_widen", Mock(side_effect=torch.OutOfMemoryError))
    assert measure_drift(backbone, sample, weights_rounded=False).token == usual
