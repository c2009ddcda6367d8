"""`--dtype int16`, from a model's layers up to a job."""

import json
import tomllib
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from benchmarks import tiny_vision
from benchmarks.architectures import TRACING_ONLY
from prefixscore import RowError, Scorer, UsageError
from prefixscore._engine.cpu.int16 import build, convert
from prefixscore._engine.cpu.int16.linear import Int16Linear
from prefixscore.tasks import AudioLossTask
from tests.batch.jobs import save_rows
from tests.engine.strategies import branching_paths, hybrid, score_paths
from tests.model import schemes
from tests.support import (
    CASES,
    ROOT,
    TEXT,
    eager_log_probs,
    save_model,
    tiny_module,
    tiny_tokenizer,
)

pytestmark = pytest.mark.skipif(not build.supported(), reason="needs an x86 CPU with AVX2")

CLOSE = "two best closer than int16's drift"


@pytest.fixture(scope="module")
def int16(tiny_model):
    return Scorer(tiny_model, dtype="int16")


def converted(module, tokens=57):
    notes = []
    _, drift = convert.to_int16(module, np.arange(3, 3 + tokens, dtype=np.int32), notes.append)
    return drift, notes


def in_int16(module):
    return [name for name, layer in module.named_modules() if isinstance(layer, Int16Linear)]


def assert_near_eager(scorer, eager):
    paths = branching_paths()
    found = np.concatenate([one.log_probs for one in score_paths(scorer._model.engine, paths)])
    exact = np.concatenate([eager_log_probs(eager, path.tokens, path.start) for path in paths])
    assert 1e-6 < np.abs(found - exact).mean() < 0.002 and np.abs(found - exact).max() < 0.02


@pytest.mark.parametrize(
    ("make", "rung"),
    [
        (lambda: tiny_module(mlp_bias=True, tie_word_embeddings=True, vocab_size=4100), "forest"),
        (lambda: tiny_module("gpt2"), "forest"),
        (lambda: tiny_module("gemma2", head_dim=8, final_logit_softcapping=2.0), "forest"),
        (hybrid, "forest"),
        (lambda: tiny_module("bloom"), "forked"),
        (lambda: tiny_module("mamba", state_size=4), "padded batches"),
    ],
    ids=["tied", "Conv1D", "capped", "hybrid", "forked", "reads its weights"],
)
def test_a_family_keeps_its_rung_and_nearly_its_scores(make, rung, tmp_path):
    scorer = Scorer(save_model(tmp_path, eager := make()), dtype="int16")
    backbone = scorer._model.engine.backbone
    assert scorer.info.dtype == "int16" and scorer.mode_reason.startswith(rung)
    assert scorer.info.parameters == eager.num_parameters()
    assert isinstance(backbone.head, Int16Linear) and backbone._linear_head
    assert len(in_int16(backbone.body)) >= 4
    assert_near_eager(scorer, eager)


def test_lanes_share_the_weights_and_compiled_layers_call_the_kernel(tmp_path):
    torch.set_num_threads(2)
    folder = save_model(tmp_path, eager := tiny_module(num_hidden_layers=1))
    with TRACING_ONLY:
        scorer = Scorer(folder, dtype="int16", compile="on")
    engine = scorer._model.engine
    engine.shared.fewest_in_a_lane, lanes = 1, engine.shared.lanes
    assert_near_eager(scorer, eager)
    assert scorer.info.compiled and not engine.shared.compiled.misses
    twin = lanes._pool.submit(lambda: lanes._own.backbone).result()
    assert twin.head is not engine.backbone.head and twin.head.packed is engine.backbone.head.packed


def test_the_probe_still_sees_a_wrong_forest(tiny_model, monkeypatch):
    unmasked = lambda *_: torch.zeros(1, 1)  # noqa: E731
    monkeypatch.setattr("prefixscore._engine.kernels.tiled._Tile._bias", unmasked)
    reason = Scorer(tiny_model, dtype="int16").mode_reason
    assert reason.startswith("forked, since a test forest differs")


def test_linear_layers_take_half_the_memory():
    module = tiny_module(hidden_size=512, intermediate_size=512, num_hidden_layers=1)

    def linear_bytes():
        layers = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)]
        tensors = [one for layer in layers for one in (*layer.parameters(), *layer.buffers())]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    before = linear_bytes()
    converted(module)
    assert len(in_int16(module)) == 8 and 0.5 <= linear_bytes() / before < 0.51


@pytest.mark.parametrize(("activation", "fuses"), [("silu", True), ("gelu", False)])
def test_only_silu_runs_inside_the_product(activation, fuses):
    converted(module := tiny_module(hidden_act=activation))
    assert ["forward" in vars(layer.mlp) for layer in module.model.layers] == [fuses] * 2


def test_a_channel_that_is_always_large_costs_no_precision(monkeypatch):
    def drift():
        module = tiny_module()
        module.model.norm.weight.data[0] *= 300
        module.lm_head.weight.data[:, 0] /= 300
        return converted(module)[0].token

    balanced = drift()
    monkeypatch.setattr(convert, "_MOST_SHRINKING", 1)
    assert balanced < drift() / 5


@pytest.mark.parametrize("tokens", [0, 1])
def test_random_tokens_stand_in_for_a_text_that_the_tokenizer_cannot_read(tokens):
    drift, _ = converted(tiny_module(), tokens)
    assert 0 < drift.token < 0.01 and drift.states.shape == (2, 64, 32)


def test_weights_that_other_code_reads_stay_in_float32_with_a_warning():
    module = tiny_module()
    module.lm_head.register_forward_hook(lambda own, _, output: output + 0 * own.weight[:, 0])
    _, [note] = converted(module)
    assert len(in_int16(module)) == 14 and type(module.lm_head) is torch.nn.Linear
    assert note == "int16 gains less on this model: only 60% of it is plain linear layers."


def test_a_model_with_nothing_to_convert_is_refused():
    module = tiny_module()
    for layer in module.modules():
        layer.forward = layer.forward  # which may do anything
    with pytest.raises(UsageError, match="int16: the model has no plain linear layers"):
        converted(module)
    module.is_quantized = True
    with pytest.raises(UsageError, match="int16: this model runs its own quantised layers"):
        converted(module)


@pytest.mark.parametrize("factor", [2.0, torch.nan])
def test_layers_that_come_out_wrong_are_refused(factor, monkeypatch):
    own = Int16Linear.forward
    monkeypatch.setattr(Int16Linear, "forward", lambda *call: own(*call) * factor)
    with pytest.raises(UsageError, match="int16: it changes this model's results too much"):
        converted(tiny_module())


def test_a_row_that_is_not_finite_fails_alone(tmp_path):
    module = tiny_module()
    module.model.embed_tokens.weight.data[2] = torch.inf
    scorer = Scorer(save_model(tmp_path, module), dtype="int16")
    with pytest.raises(RowError, match="non-finite"):
        scorer.score([5, 2, 6], [[7]])
    found = scorer.score([5, 6], [[7]])[0].log_prob
    assert [found] == pytest.approx(eager_log_probs(module, [5, 6, 7], 2), abs=0.01)


@pytest.mark.parametrize("top_k", [None, 1])
def test_close_calls_are_flagged(int16, top_k):
    candidates = [[token, 9, 9] for token in range(3, 300)]
    totals = [score.log_prob for score in int16.score([5, 6], candidates)]
    ranked = sorted(range(len(totals)), key=totals.__getitem__)
    near_pair = min(pairwise(ranked), key=lambda pair: totals[pair[1]] - totals[pair[0]])
    close, clear = ([candidates[i] for i in pair] for pair in (near_pair, (ranked[0], ranked[-1])))
    [warning] = int16.score([5, 6], close, top_k=top_k).warnings
    assert warning.startswith(CLOSE) and not int16.score([5, 6], clear, top_k=top_k).warnings


def test_a_reward_model_has_a_drift_of_its_own(tmp_path):
    config = tiny_module(num_labels=1).config
    folder = save_model(tmp_path, AutoModelForSequenceClassification.from_config(config))
    exact, ours = (Scorer(folder, dtype=dtype)._model for dtype in ("float32", "int16"))
    fans = ours.classified(ours.tokenizer.encode([TEXT, TEXT[:40]]))
    assert ours.classifier(fans) == pytest.approx(exact.classifier(fans), abs=0.01)
    assert 0 < ours.classifier.drift < 0.01 and ours.method.kernel


def test_images_share_a_forest_and_their_tower_stays_in_float32(tmp_path):
    processor = tiny_vision.tiny_processor("idefics3")
    model = tiny_vision.tiny_vision_model("idefics3", processor)
    folder = tiny_vision.save(model, processor, tmp_path)
    exact, ours = (Scorer(folder, dtype=dtype) for dtype in ("float32", "int16"))
    expected, found = (
        [score.log_prob for score in one.score("So?", ["a", "b c"], images=[tiny_vision.noise(0)])]
        for one in (exact, ours)
    )
    assert found != expected and found == pytest.approx(expected, abs=0.01)
    assert ours.mode_reason == exact.mode_reason and not ours._model.notes


def test_a_checkpoint_that_is_dequantised_as_it_loads_is_converted(tmp_path):
    folder = schemes.fp8(tmp_path)
    exact, ours = (Scorer(folder, dtype=dtype) for dtype in ("float32", "int16"))
    expected, found = (one.score([5, 6, 7], [[8, 9]])[0].log_prob for one in (exact, ours))
    assert (ours.info.quantization, ours.info.dtype) == ("fp8", "int16")
    assert found != expected and found == pytest.approx(expected, abs=0.01)


def test_a_job_records_it_and_verify_checks_it(score, cli, tiny_model, int16, tmp_path):
    rows = save_rows(tmp_path / "rows.parquet", 20)
    assert "int16" in score(rows, "--dtype", "int16").out
    assert json.loads((tmp_path / "out" / "_manifest.json").read_text())["dtype"] == "int16"
    assert pq.read_table(tmp_path / "out")["best"] == int16(pq.read_table(rows))["best"]
    assert score(rows, "--dtype", "float32").status == 2
    checked = cli("verify", "--model", tiny_model, "--dtype", "int16")
    assert "All are within the tolerance for int16." in checked.out


def test_where_it_cannot_run_it_is_refused_with_the_cause(tiny_model):
    with pytest.raises(UsageError, match="int16 on meta: it needs --device cpu"):
        Scorer(tiny_model, dtype="int16", device="meta")
    with pytest.raises(UsageError, match="int16 replaces a model's weights"):
        Scorer(tiny_module(), tokenizer=tiny_tokenizer(), dtype="int16")
    with pytest.raises(UsageError, match="not for audio-loss"):
        Scorer(CASES / "audio_tiny", task=AudioLossTask(), dtype="int16")


def test_the_kernels_source_is_packaged():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert any(map(build._SOURCE.match, settings["package-data"]["*"]))
