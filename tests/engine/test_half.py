"""`--dtype half`: float16 where it is safe, and float32 for a row that overflows all the same."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from prefixscore import Scorer
from prefixscore._batch.store.output import OutputFolder
from prefixscore._engine.device.widening import InFloat32
from prefixscore._engine.hf import precision
from prefixscore._engine.hf.backbone import Backbone
from tests.batch.jobs import save_rows
from tests.engine.strategies import (
    branching_paths,
    fans_of,
    make_engine,
    overflowing_on,
    path,
    score_paths,
    search_rows,
)
from tests.support import eager_log_probs, save_model, tiny_module

RARE = 319  # no text of the tests has this token


def scaled(name, factor):
    module = tiny_module()
    module.get_parameter(f"model.{name}.weight").data.mul_(factor)
    return module


def with_a_norm_in_its_own_dtype():
    """Its squares overflow, and dividing by them gives finite zeros."""
    module = scaled("embed_tokens", 3000)
    for layer in module.model.layers:
        layer.input_layernorm.forward = lambda x: x / (x * x).mean(-1, keepdim=True).sqrt()
        layer.self_attn.o_proj.weight.data.mul_(1000)
    return module


@pytest.mark.parametrize(
    ("module", "fault"),
    [
        (tiny_module(), None),
        (scaled("layers.0.mlp.down_proj", 1e6), "some of its weights overflow"),
        (scaled("layers.0.mlp.down_proj", 1e-5), "some of its weights underflow"),
        (scaled("layers.0.mlp.down_proj", 3e4), "it overflows"),
        (scaled("embed_tokens", 7e4), "its activations reach"),
        (with_a_norm_in_its_own_dtype(), "its hidden states are off"),
    ],
)
def test_each_lack_of_headroom_is_found(module, fault):
    found = precision.headroom_fault(Backbone(module.half()), np.arange(3, 60, dtype=np.int32))
    assert found.startswith(fault) if fault else found is None


def test_a_model_that_always_overflows_gets_bfloat16_and_right_scores(tmp_path):
    module = scaled("layers.0.mlp.down_proj", 3e4)
    scorer = Scorer(save_model(tmp_path, module), dtype="half")
    found = scorer.score([5, 6, 7], [[8, 9]])[0].log_prob
    assert (scorer.info.dtype, scorer.info.mode) == ("bfloat16", "shared")
    assert found == pytest.approx(sum(eager_log_probs(module, range(5, 10), 3)), abs=0.1)


def test_a_model_that_overflows_on_a_rare_token_keeps_float16_and_gives_right_scores(tmp_path):
    module, tokens = overflowing_on(RARE), [5, RARE, 7, 8, 9]
    assert np.isnan(eager_log_probs(overflowing_on(RARE).half(), tokens, 3)).all()
    scorer = Scorer(save_model(tmp_path, module), dtype="half")
    found = scorer.score(tokens[:3], [tokens[3:]])[0].log_prob
    assert scorer.info.dtype == "float16"
    assert found == pytest.approx(sum(eager_log_probs(module, tokens, 3)), abs=0.02)


@pytest.mark.parametrize("rung", ["forest", "forked", "padded batches"])
def test_overflowing_rows_are_computed_again_on_every_rung(rung, monkeypatch):
    if rung == "forked":
        monkeypatch.setattr(
            "prefixscore._engine.choose.ladder.reason_not_to_pack", lambda _: "a test"
        )
    exact, share = overflowing_on(RARE), rung != "padded batches"
    engine = make_engine(overflowing_on(RARE).half(), share=share, cache_bytes=1 << 20)
    assert engine.method.reason.startswith(rung)
    paths = [*branching_paths(20), path([5, RARE, 7, 8], 2), path([5, 6, RARE, 8, 9], 2)]
    for p, scores in zip(paths, score_paths(engine, paths), strict=True):
        expected = eager_log_probs(exact, p.tokens, p.start)
        assert scores.log_probs == pytest.approx(expected, abs=0.02)

    row = [path([5, RARE, first, 9], 2) for first in range(10, 30)]
    totals = [sum(eager_log_probs(exact, p.tokens, 2)) for p in row]
    best = search_rows(engine, [row], 1)[0][np.argmax(totals)]
    assert best.log_probs.sum() == pytest.approx(max(totals), abs=0.02)

    states = make_engine(exact, share=False).last_hidden(fans_of(paths))
    torch.testing.assert_close(engine.last_hidden(fans_of(paths)), states, rtol=0, atol=0.02)


def test_a_job_keeps_its_first_choice_on_a_resume(score, tmp_path, monkeypatch):
    rows, out = save_rows(tmp_path / "rows.parquet", 20), tmp_path / "out"
    assert "Dtype     float16" in score(rows, "--dtype", "half", "--rows-per-part", 10).out
    first = pq.read_table(out)
    monkeypatch.setattr(precision, "headroom_fault", lambda *_: "this GPU rounds otherwise")
    for flags in (["--dtype", "half"], []):
        (out / "_SUCCESS").unlink()
        max(out.glob("part-*")).unlink()
        assert score(rows, *flags).status == 0
        assert json.loads((out / "_manifest.json").read_text())["dtype"] == "float16"
        assert pq.read_table(out)["best"] == first["best"]
    assert "--dtype" in score(rows, "--dtype", "bfloat16").err


def test_an_actor_that_would_choose_otherwise_follows_the_first(score, tmp_path, monkeypatch):
    rows, settle = save_rows(tmp_path / "rows.parquet", 10), OutputFolder.settle_dtype

    def another_was_first(output, chosen=None):
        return settle(output, chosen and "bfloat16")

    monkeypatch.setattr(OutputFolder, "settle_dtype", another_was_first)
    assert "Dtype     bfloat16" in score(rows, "--dtype", "half").out
    score(rows, "--dtype", "bfloat16", output=tmp_path / "asked")
    assert pq.read_table(tmp_path / "out") == pq.read_table(tmp_path / "asked")


def test_a_layer_that_rejects_float32_still_loads_and_shares():
    def only_bfloat16(_, inputs):
        if inputs[0].element_size() != 2:
            raise RuntimeError("expected bfloat16")

    module = tiny_module().bfloat16()
    module.model.layers[0].mlp.register_forward_pre_hook(only_bfloat16)
    assert make_engine(module).method.reason.startswith("forest")


def test_no_outside_kernel_gets_the_address_of_a_widened_copy():
    weight, wide = torch.ones(4, dtype=torch.bfloat16), torch.ones(4)
    with InFloat32():
        assert wide.data_ptr()
        with pytest.raises(RuntimeError, match="kernel outside torch"):
            weight.data_ptr()


def test_a_drift_that_is_not_finite_does_not_decide_a_search(tmp_path):
    on_the_sample = Scorer(
        save_model(tmp_path, tiny_module()), dtype="float16"
    )._model.loader._sample()[3]
    scorer = Scorer(save_model(tmp_path, overflowing_on(on_the_sample)), dtype="float16")
    assert scorer._model.drift.token == precision.usual_drift(torch.float16)
    candidates = [[token, 9] for token in range(10, 30)]
    best = scorer.score([5, 6], candidates).best
    assert best != 0 and scorer.score([5, 6], candidates, top_k=1).best == best
