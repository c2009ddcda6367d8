"""Recurrent layers in the forest."""

import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.integrations import use_kernel_func_from_hub_with_fallback

from benchmarks.architectures import TRACING_ONLY
from benchmarks.hybrid import count, on_meta
from prefixscore._engine.device.memory import Budget
from prefixscore._engine.hf import hybrids
from prefixscore._engine.hf.recurrence import Recurrence, input_bytes, state_bytes
from prefixscore._engine.kernels import convolution, scan
from prefixscore._engine.kernels.interface import CannotShareError
from prefixscore._engine.kernels.tiled import TiledKernel
from prefixscore._engine.packed.cache import PrefixCache
from prefixscore._engine.packed.mode import PackedRun
from prefixscore._engine.packed.states import StateLease, StatePool
from tests.engine.strategies import (
    DELTA,
    HYBRIDS,
    assert_as_eager,
    assert_search_finds_the_best,
    branching_paths,
    fans_of,
    forests,
    hybrid,
    make_engine,
    path,
    score_paths,
    search_rows,
)
from tests.support import eager_log_probs, near, tiny_module

QWEN4 = DELTA | {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8}
QWEN4 |= {"indexer_budget": 24, "indexer_n_heads": 2, "indexer_head_dim": 16}


@cache
def loaded(name):
    engine = make_engine(module := hybrid(name), lanes=2)
    assert engine.method.reason.startswith("forest") and engine.shared.lanes, engine.method
    with torch.inference_mode():
        return module, engine, *engine.shared.layouts()


def planned(name, tokens=1000, chunk=64, run=32, states=0, cache_bytes=1 << 20, threads=1):
    """The model and its engine, with passes, chunks and a cache of these sizes."""
    module, engine, layout, recurrent = loaded(name)
    mode = engine.shared
    mode.budget, mode.chunk, mode.inputs_in_a_state = Budget(tokens), chunk, run
    pool = StatePool(states * state_bytes(recurrent), recurrent, spacing=1)
    mode.cache = PrefixCache(cache_bytes, layout, pool) if states else None
    torch.set_num_threads(threads)
    return module, engine


PLANS = st.fixed_dictionaries(
    {
        "name": st.sampled_from(list(HYBRIDS)),
        "tokens": st.sampled_from([2, 3, 7, 13, 1000]),
        "chunk": st.sampled_from([1, 2, 5, 64]),
        "run": st.sampled_from([1, 3, 32]),
        "states": st.sampled_from([0, 1, 5, 100]),
        "cache_bytes": st.sampled_from([3000, 1 << 20]),
        "threads": st.sampled_from([1, 1, 2]),
    }
)


@given(st.lists(forests(6), min_size=1, max_size=2), PLANS)
def test_any_forest_in_any_passes_and_cache_matches_separate_forwards(calls, plan):
    module, engine = planned(**plan)
    calls = [[path([7, 8, *p.tokens], p.start + 2) for p in paths] for paths in calls]
    expected = [[eager_log_probs(module, p.tokens, p.start) for p in paths] for paths in calls]
    fed = {tuple(p.tokens[:n]) for p in calls[0] for n in range(1, len(p.tokens))}
    counts = [engine.stats.computed_tokens]
    for paths, values in [*zip(calls, expected, strict=True)] * 2:
        assert [scores.log_probs for scores in score_paths(engine, paths)] == [*map(near, values)]
        counts.append(engine.stats.computed_tokens)
    assert counts[1] - counts[0] == len(fed)


@settings(max_examples=15)
@given(st.lists(forests(), min_size=1, max_size=2), st.integers(1, 3), PLANS)
def test_a_search_leaves_out_nothing_that_could_win(rows, keep, plan):
    module, engine = planned(**plan)
    rows = [[path([7, 8, index, *p.tokens], 3) for p in row] for index, row in enumerate(rows)]
    for row, found in zip(rows, search_rows(engine, rows, keep), strict=True):
        full = [eager_log_probs(module, p.tokens, 3) for p in row]
        bar = sorted(map(sum, full), reverse=True)[:keep][-1]
        for ours, values in zip(found, full, strict=True):
            assert sum(values) < bar if ours is None else ours.log_probs == near(values)


@pytest.mark.parametrize("name", HYBRIDS)
def test_long_paths_last_states_and_a_search_at_the_usual_sizes(name):
    module, engine = planned(name, tokens=170, states=8)
    paths = branching_paths(200)
    for _ in ("cold", "from the cache"):
        assert_as_eager(engine, module, paths)
    with torch.inference_mode():
        outputs = (module.base_model(torch.tensor(p.tokens)[None].long()) for p in paths)
        states = torch.stack([output.last_hidden_state[0, -1] for output in outputs])
    assert engine.last_hidden(fans_of(paths)).numpy() == near(states.numpy())
    assert_search_finds_the_best(engine, module, range(10, 60))


def from_the_node_before(monkeypatch):
    """A chunk hangs from the first state of its pass that is formed, whoever its parent is."""
    sound = scan.TreeScan.__init__

    def faulty(self, handover, *others):
        sound(self, handover, *others)
        for batch in self._batches:
            batch.sources.clamp_(max=handover.given)

    monkeypatch.setattr(scan.TreeScan, "__init__", faulty)


def across_siblings(monkeypatch):
    """A convolution reads the rows before a node, and not its ancestors."""
    sound = convolution.TreeConvolution.__init__

    def faulty(self, *given):
        sound(self, *given)
        self._ancestors = self._ancestors.cummax(1).values

    monkeypatch.setattr(convolution.TreeConvolution, "__init__", faulty)


def after_an_earlier_pass(spoil):
    def fault(monkeypatch):
        sound = Recurrence._hand_on

        def faulty(self, states, rows):
            sound(self, *(spoil(states, rows) if states.dim() == 4 else (states, rows)))

        monkeypatch.setattr(Recurrence, "_hand_on", faulty)

    return fault


def from_another_prompt(monkeypatch):
    sound = StateLease.load
    monkeypatch.setattr(
        StateLease,
        "load",
        lambda self, nodes, device: sound(self, nodes * 0 + self._found[0], device),
    )


FAULTS = {
    "the wrong parent": from_the_node_before,
    "a sibling's input": across_siblings,
    "a state that fades": after_an_earlier_pass(lambda states, rows: (0.9 * states, rows)),
    "inputs out of order": after_an_earlier_pass(lambda s, rows: (s, [r.flip(0) for r in rows])),
    "the wrong cached state": from_another_prompt,
}


@pytest.mark.parametrize("name", ["delta rule", "Mamba 2"])
def test_a_state_from_the_wrong_parent_fails_the_property(name, monkeypatch):
    loaded(name)
    from_the_node_before(monkeypatch)
    check = test_any_forest_in_any_passes_and_cache_matches_separate_forwards.hypothesis.inner_test
    with pytest.raises(AssertionError):
        check([branching_paths(12)], {"name": name, "chunk": 5})


@pytest.mark.parametrize("fault", FAULTS)
def test_the_probe_catches_a_wrong_state_that_hardly_moves_the_scores(fault, monkeypatch):
    module = hybrid()
    module.model.layers[0].linear_attn.out_proj.weight.data.mul_(1e-4)
    FAULTS[fault](monkeypatch)
    reason = make_engine(module.bfloat16()).method.reason
    assert reason.startswith("forked, since a test forest differs from its"), reason


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", HYBRIDS)
def test_half_precision_passes_the_probe_and_keeps_scanned_states_in_float32(name, dtype):
    engine = make_engine(hybrid(name).to(dtype), budget=30, cache_bytes=1 << 20)
    assert engine.method.reason.startswith("forest"), engine.method
    assert all(s.dtype == torch.float32 for s in engine.shared.cache.states.pool if s.dim() == 4)
    paths = branching_paths(40)
    for p, scores in zip(paths[:2], score_paths(engine, paths), strict=False):
        exact = eager_log_probs(loaded(name)[0], p.tokens, p.start)
        assert np.median(abs(scores.log_probs - exact)) < 0.05


def test_gates_of_any_size_pass_the_probe_with_no_output_head():
    module = hybrid()
    mixer = module.model.layers[0].linear_attn
    mixer.A_log.data.copy_(torch.tensor([-12, -3, 1, 4]))
    mixer.in_proj_a.weight.data.mul_(8)
    assert_as_eager(make_engine(module), module, branching_paths(100)[:3])
    assert make_engine(module.model.bfloat16()).method.reason.startswith("forest")


def test_a_row_that_overflows_float16_is_computed_again_in_float32():
    exact, paths = hybrid(), branching_paths(12)
    exact.model.layers[0].linear_attn.in_proj_z.weight.data.mul_(1e3)
    engine = make_engine(module := hybrid().half(), budget=10)
    for model in (exact, module):
        mixer = model.model.layers[0].linear_attn
        mixer.in_proj_z.weight.data.copy_(exact.model.layers[0].linear_attn.in_proj_z.weight.half())
        mixer.norm.weight.data.fill_(1e3)
    for p, scores in zip(paths, score_paths(engine, paths), strict=True):
        assert scores.log_probs == pytest.approx(
            eager_log_probs(exact, p.tokens, p.start), abs=0.05
        )
    nodes = {tuple(p.tokens[:n]) for p in paths for n in range(1, len(p.tokens))}
    assert engine.stats.computed_tokens == 2 * len(nodes)


def test_lone_requests_find_their_header_in_the_cache():
    engine, computed = make_engine(module := hybrid(), cache_bytes=1 << 20), []
    for question in (280, 281, 282, 282):
        before = engine.stats.computed_tokens
        assert_as_eager(engine, module, [path([*range(10, 160), *[question] * 20, 1, 2], 170)])
        computed.append(engine.stats.computed_tokens - before)
    # From nothing, from a milestone, from where the first two parted, and from the prompt's end.
    assert computed == [171, 171 - 128, 171 - 150, 2]


def test_a_cached_state_is_used_below_tokens_that_are_computed_again():
    module, engine = planned("delta rule", tokens=4, states=1)
    long, other = path(range(10, 42), 30), path([*range(10, 20), 5, 6, 7], 12)
    score_paths(engine, [long])
    before = engine.stats.computed_tokens
    assert_as_eager(engine, module, [long, other])
    assert engine.stats.computed_tokens - before == 2 + 12


def most_held(engine, work, monkeypatch):
    """The most bytes that recurrent layers hand from one pass to the next."""
    held, accept = [], PackedRun._accept

    def watched(run, step):
        accept(run, step)
        layers = run.recurrence.kept.layers
        held.append(sum(t.nbytes for states, inputs in layers for t in (states, *inputs)))

    with monkeypatch.context() as patch:
        patch.setattr(PackedRun, "_accept", watched)
        work()
    return max(held)


def test_what_passes_hand_on_does_not_grow_with_the_candidates(monkeypatch):
    _, engine = planned("delta rule", tokens=100)
    labels = np.random.default_rng(0).integers(3, 30, (770, 3))
    rows = [[path([*range(40, 90), *label], 50) for label in labels[:n]] for n in (77, 770)]
    recurrent = loaded("delta rule")[3]
    for row in rows:
        held = most_held(engine, lambda row=row: score_paths(engine, row), monkeypatch)
        assert held <= state_bytes(recurrent) + input_bytes(recurrent)


def test_a_branch_at_every_token_holds_inputs_and_not_states(monkeypatch):
    module, engine = planned("delta rule", tokens=50)
    paths = [path([*range(10, end), 300, 5], end - 10) for end in range(12, 112)]
    held = most_held(engine, lambda: score_paths(engine, paths), monkeypatch)
    recurrent = loaded("delta rule")[3]
    assert 50 * input_bytes(recurrent) < held <= 101 * input_bytes(recurrent)
    assert_as_eager(engine, module, paths[::7])


def test_out_of_memory_halves_the_passes_and_loses_no_state():
    module, engine = planned("Mamba 2", tokens=64, run=3, states=4)
    calls = []

    def fail_the_second_pass(*_):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    with module.model.norm.register_forward_pre_hook(fail_the_second_pass):
        assert_as_eager(engine, hybrid("Mamba 2"), branching_paths(40))
    assert engine.shared.budget.tokens < 64


@pytest.mark.parametrize("name", ["delta rule", "Mamba 2"])
def test_compiled_layers_hold_for_any_pass(name):
    torch.set_num_threads(1)  # a graph holds only for the thread count that it was made with
    with TRACING_ONLY:
        engine = make_engine(hybrid(name), budget=23, cache_bytes=1 << 20, compile="on")
    assert engine.method.compiled, engine.method
    assert_as_eager(engine, hybrid(name), branching_paths(40))
    assert not engine.shared.compiled.misses


def test_other_users_of_transformers_see_no_change():
    module, other, seen = hybrid(), hybrid(), []
    mixer = module.model.layers[0].linear_attn
    source, tokens = sys.modules[type(mixer).__module__], list(range(3, 20))
    names, forward = dict(vars(source)), type(mixer).forward
    expected = eager_log_probs(other, tokens, 1)

    def in_the_middle_of_a_pass(*_):
        assert vars(source) == names and type(mixer).forward is forward
        seen.append(eager_log_probs(other, tokens, 1))

    engine = make_engine(module)
    with mixer.norm.register_forward_pre_hook(in_the_middle_of_a_pass):
        score_paths(engine, branching_paths(12))
    assert seen == [expected] and "forward" not in vars(mixer)


def test_flash_linear_attention_serves_the_models_own_forward_and_not_the_forest(monkeypatch):
    module, calls = hybrid(), []
    source = sys.modules[type(module).__module__]
    plain = hybrids._in_plain_torch(source.torch_chunk_gated_delta_rule)

    def kernel(query, key, value, g, beta, use_qk_l2norm_in_kernel):
        calls.append(query.shape)
        return plain(query, key, value, g, beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)

    package = SimpleNamespace(chunk_gated_delta_rule=kernel)
    monkeypatch.setitem(sys.modules, "stand_in", package)
    monkeypatch.setitem(sys.modules, "stand_in.ops.gated_delta_rule", package)
    wrap = use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "stand_in")
    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", wrap(plain))
    hybrids._rebound.cache_clear()
    engine = make_engine(module)
    calls.clear()
    [scores] = score_paths(engine, [path(range(3, 20))])
    assert engine.method.reason.startswith("forest") and not calls
    assert scores.log_probs == near(eager_log_probs(module, range(3, 20), 1)) and calls


def test_layers_that_read_n_grams_of_tokens_are_forked():
    settings = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
    settings |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    module = tiny_module("qwen4_moe_text", **QWEN4 | settings, shared_expert_intermediate_size=8)
    engine = make_engine(module)
    assert engine.method.reason.startswith("forked") and "cannot run a" in engine.method.reason
    assert_as_eager(engine, module, [*branching_paths(30)[3:], path(range(10, 20), 5)])


def test_sparse_attention_is_not_made_dense_unless_its_budget_is_known():
    body = tiny_module("qwen4_text", **QWEN4).model
    body.config = SimpleNamespace()
    with pytest.raises(CannotShareError, match="sparse attention"):
        hybrids.tree_forwards(body)


def test_a_mixer_whose_forward_was_replaced_is_forked():
    mixer = (module := hybrid()).model.layers[0].linear_attn
    mixer.forward = mixer.forward
    assert make_engine(module).method.reason.endswith("has had its forward replaced")


def test_paths_past_a_sparse_attentions_budget_are_forked():
    module = tiny_module("qwen4_text", **QWEN4)
    engine = make_engine(module, cache_bytes=1 << 20)
    assert engine.method.reason.endswith("paths over 24 tokens are forked (sparse attention)")
    assert_as_eager(engine, module, branching_paths(24))
    before = engine.stats.computed_tokens
    assert_as_eager(engine, module, [path([*range(10, 110), n, 5], 100) for n in range(3, 7)])
    assert engine.stats.computed_tokens - before < 120


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_pass_never_waits_for_the_device(name):
    """The meta device has no values, so whatever would wait for one raises."""
    mode = on_meta(hybrid(name), tokens=100)
    tiled = replace(mode, kernel=TiledKernel)
    with torch.inference_mode():
        layout, recurrent = tiled.layouts()
    mode.cache = PrefixCache(1 << 20, layout, StatePool(1 << 20, recurrent, spacing=1))
    for _ in ("cold", "from the cache"):
        assert count(mode, fans_of(branching_paths(40))).launches
    assert mode.stats.cached_tokens
