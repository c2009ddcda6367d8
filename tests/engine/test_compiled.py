"""Compiled layers. Generating code is slow, so most of these tests run the traced graphs."""

import gc
import threading
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

from benchmarks.architectures import COMPILED, TRACING_ONLY, outcome_of
from prefixscore import Scorer
from prefixscore._engine.cpu.prepack import prepack
from prefixscore._engine.device.memory import Budget
from prefixscore._engine.hf import compiled
from prefixscore._engine.kernels import products
from tests.batch.jobs import assert_complete, save_rows
from tests.engine.strategies import (
    assert_as_eager,
    assert_search_finds_the_best,
    branching_paths,
    forests,
    make_engine,
    path,
)
from tests.engine.test_architectures import FAMILIES
from tests.engine.test_layer_states import assert_layer_states
from tests.support import eager_log_probs, near, save_model, tiny_module, tiny_tokenizer


def traced_engine(module, **options):
    with TRACING_ONLY:
        engine = make_engine(module, compile="on", **options)
    assert engine.method.compiled, engine.method
    return engine


@inductor_config.patch({"cpp.vec_isa_ok": False})  # vector headers take the C++ compiler far longer
def test_generated_code_gives_a_jobs_scores_and_a_restart_reuses_it(score, tmp_path):
    torch.set_num_threads(1)
    # The last layer's graph has all that the others have, and also picks the rows that are read.
    model = save_model(tmp_path / "model", tiny_module(num_hidden_layers=1))
    rows, eager = save_rows(tmp_path / "rows.parquet", 40), Scorer(model)
    for run in ("first", "restart"):
        torch.compiler.reset()
        counters.clear()
        done = score(rows, "--compile", "on", output=tmp_path / run, model=model)
        assert "Compiled  yes" in done.out and "Warning" not in done.out
        assert_complete(tmp_path / run, eager, 40)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert not counters["inductor"]["fxgraph_cache_miss"]


class TestOneModel:
    module = tiny_module("qwen3", head_dim=16, num_hidden_layers=3)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        counters.clear()
        engine = traced_engine(cls.module, budget=1024, cache_bytes=1 << 20, lanes=2)
        # The last layer has its own, since it skips its MLP. So has a lane's thread count.
        assert counters["stats"]["unique_graphs"] == 4
        assert engine.shared.skips_unread and engine.shared.lanes
        return engine

    @settings(max_examples=8)
    @given(forests(), st.sampled_from([1, 2, 3, 7, 1000]), st.sampled_from([1, 2]))
    def test_its_graphs_hold_for_any_forest_pass_and_lane(self, engine, paths, tokens, threads):
        engine.shared.budget = Budget(tokens)
        torch.set_num_threads(threads)
        for _ in ("cold", "from the cache"):
            assert_as_eager(engine, self.module, paths)
        assert not engine.shared.compiled.misses

    def test_its_graphs_give_the_states_of_inner_layers(self, engine):
        assert_layer_states(engine, self.module)
        assert not engine.shared.compiled.misses

    def test_lanes_never_hide_a_graph_from_each_other(self, engine):
        engine.shared.budget = Budget(7)
        torch.set_num_threads(2)
        for seed in range(4):
            assert_as_eager(engine, self.module, branching_paths(30, seed))
        assert not engine.shared.compiled.misses

    def test_a_search_finds_the_best(self, engine):
        engine.shared.budget = Budget(1000)
        torch.set_num_threads(2)
        assert_search_finds_the_best(engine, self.module)
        assert not engine.shared.compiled.misses

    def test_it_goes_on_scoring_while_another_model_compiles(self, engine):
        stop, rounds, failures = threading.Event(), [], []

        def keep_scoring():
            try:
                while not stop.wait(0.05):
                    rounds.append(assert_as_eager(engine, self.module, [path([3, 4, 5, 6])]))
            except Exception as error:
                failures.append(error)

        (thread := threading.Thread(target=keep_scoring)).start()
        try:
            with TRACING_ONLY:  # it may stay eager: the `kernels` package's globals can upset it
                other = make_engine(tiny_module(num_hidden_layers=1), compile="on")
        finally:
            stop.set()
            thread.join()
        assert rounds and not failures
        assert_as_eager(other, tiny_module(num_hidden_layers=1), [path([3, 4, 5, 6])])


@pytest.mark.parametrize("family", ["Gemma 2", "Qwen3-MoE", "GPT-2"])
def test_other_families_need_no_code_of_their_own(family):
    _, kind, options = FAMILIES[family]
    engine = traced_engine(tiny_module(kind, **options), budget=50)
    assert_as_eager(engine, tiny_module(kind, **options), branching_paths())
    assert not engine.shared.compiled.misses


def test_layers_that_hand_their_keys_to_each_other_compile():
    assert outcome_of("gemma4_text", traced=True) == (COMPILED, "")


@pytest.mark.skipif(not products.is_fast(torch.float32), reason="needs an x86 CPU")
def test_weights_in_onednns_own_layout_are_traced_too_and_freed_with_the_engine(monkeypatch):
    monkeypatch.setattr(products, "_HAS_AVX512", True)
    prepack(module := tiny_module(num_hidden_layers=1))
    engine, weight = traced_engine(module), weakref.ref(module.model.layers[0].mlp.up_proj.weight)
    assert weight().is_mkldnn
    assert_as_eager(engine, tiny_module(num_hidden_layers=1), branching_paths())
    del engine, module
    gc.collect()
    assert weight() is None


def test_a_model_in_memory_is_compiled_and_follows_its_weights():
    module, tokenizer = tiny_module(num_hidden_layers=1), tiny_tokenizer()
    with TRACING_ONLY:
        borrowed = Scorer(module, tokenizer=tokenizer, compile="on")
    module.model.layers[0].mlp.up_proj.weight.data.mul_(3)
    found = borrowed.score([5, 6, 7], [[8, 9]])[0].log_prob
    assert borrowed.info.compiled and found == near(sum(eager_log_probs(module, range(5, 10), 3)))
    assert not any("forward" in vars(layer) for layer in module.model.layers)


def failing(graph, inputs):
    raise RuntimeError("No working C++ compiler found")


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (failing, "No working C++ compiler"),
        (lambda graph, inputs: lambda *given: [1.1 * x for x in graph(*given)], "differs from"),
    ],
    ids=["fails", "is wrong"],
)
def test_a_bad_compiler_leaves_the_layers_eager_and_the_summary_says_why(
    backend, cause, monkeypatch, score, scorer, tmp_path
):
    monkeypatch.setattr(compiled, "_compiling", torch.compile(fullgraph=True, backend=backend))
    summary = " ".join(
        score(save_rows(tmp_path / "rows.parquet", 5), "--compile", "on").out.split()
    )
    assert "Compiled no, since compiling failed Warning the layers cannot be compiled" in summary
    assert cause in summary
    assert_complete(tmp_path / "out", scorer, 5)


def test_a_cpu_and_the_other_rungs_say_why_they_are_eager(scorer):
    assert not scorer.info.compiled and "a CPU gains little" in scorer.info.eager_reason
    method = make_engine(tiny_module(), share=False, compile="on").method
    assert not method.compiled and "only the layers of a forest" in method.eager_reason
