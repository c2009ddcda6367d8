from functools import cache
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prefixscore import UsageError
from prefixscore._engine.device import memory
from prefixscore._engine.device.memory import Budget, free_bytes, plan_memory
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.kernels import fused
from prefixscore._engine.kernels.tiled import TiledKernel
from prefixscore._engine.packed.cache import PrefixCache, bytes_per_token
from prefixscore._engine.packed.mode import PackedMode, PackedRun
from prefixscore._engine.trie.fans import Stats
from prefixscore._engine.trie.forest import scoring_forest
from tests.engine.strategies import (
    assert_as_eager,
    branching_paths,
    fans_of,
    make_engine,
    path,
    score_paths,
    search_rows,
)
from tests.support import near, tiny_module

GIB, CUDA = 1 << 30, torch.device("cuda:0")
LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
LAYOUT_8B = [(torch.empty(0, 8, 128, dtype=torch.bfloat16),) * 2] * 32


@pytest.fixture
def gpu(monkeypatch):
    """What torch reports of a GPU that holds 16 GiB of weights and 1 GiB of freed blocks."""
    state = SimpleNamespace(total=80 * GIB, others=0, share=1.0)
    reports = {
        "mem_get_info": lambda _: (state.total - state.others - 17 * GIB, state.total),
        "memory_allocated": lambda _: 16 * GIB,
        "memory_reserved": lambda _: 17 * GIB,
        "get_per_process_memory_fraction": lambda _: state.share,
    }
    for name, report in reports.items():
        monkeypatch.setattr(torch.cuda, name, report)
    return state


@cache
def activations_of_8b():
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **LLAMA_8B))
    return Backbone(module.bfloat16()).activation_bytes


def plan_for_8b(**asked):
    activations = activations_of_8b()
    asked = {"pass_tokens": None, "cache_bytes": None} | asked
    stored = bytes_per_token(LAYOUT_8B)
    return plan_memory(CUDA, stored, activations, usual_tokens=16384, **asked), activations


@pytest.mark.parametrize(
    ("total", "others", "share", "free"), [(80, 0, 1, 64), (22, 0, 1, 6), (80, 20, 0.5, 24)]
)
def test_an_8b_model_is_planned_within_the_free_memory(gpu, total, others, share, free):
    gpu.total, gpu.others, gpu.share = total * GIB, others * GIB, share
    assert free_bytes(CUDA) == free * GIB
    (plan, activations), stored = plan_for_8b(), bytes_per_token(LAYOUT_8B)
    taken = plan.pass_tokens * (activations + 2 * stored) + 2 * plan.held_tokens * stored
    assert 0.4 * free * GIB < taken + plan.cache_bytes < 0.8 * free * GIB
    assert (plan.pass_tokens == 16384) == (free > 6) and plan.pass_tokens > 4000


def test_the_users_sizes_win_unless_they_cannot_fit(gpu):
    plan, _ = plan_for_8b(pass_tokens=99_000, cache_bytes=0)
    assert (plan.pass_tokens, plan.cache_bytes) == (99_000, 0)
    with pytest.raises(UsageError, match="--prefix-cache-mb is 71680, but cuda:0 has 65536 MiB"):
        plan_for_8b(cache_bytes=70 * GIB)


@pytest.mark.parametrize(("limit", "free"), [(None, 8), ("max", 8), (3 * GIB, 3), (9 * GIB, 8)])
def test_a_hosts_free_memory_is_within_its_containers_limit(limit, free, monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8 * GIB))
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", file := tmp_path / "memory.max")
    if limit:
        file.write_text(f"{limit}\n")
    assert free_bytes(torch.device("cpu")) == free * GIB


def test_a_search_on_a_small_device_holds_few_bytes_and_is_still_exact(monkeypatch):
    endings = np.random.default_rng(0).integers(3, 300, (12, 40, 5))
    rows = [[path([n] * 30 + [*end], 30) for end in row] for n, row in enumerate(endings)]
    roomy = make_engine(tiny_module(), cache_bytes=None)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 400_000)
    tight, held, accept = make_engine(tiny_module(), cache_bytes=None), [], PackedRun._accept
    assert tight.pass_tokens < 100 < roomy.pass_tokens
    assert sum(t.nbytes for layer in tight.shared.cache.pool for t in layer) <= 80_000

    def watched(run, step):
        accept(run, step)
        held.append(sum(t.nbytes for layer in run.held.layers for t in layer))

    monkeypatch.setattr(PackedRun, "_accept", watched)
    for row, found in zip(rows, search_rows(tight, rows, 1), strict=True):
        assert max(held) <= 40_000
        totals = [scores.log_probs.sum() for scores in score_paths(roomy, row)]
        assert found[np.argmax(totals)].log_probs.sum() == near(max(totals))
        held[:] = [0]
    search_rows(roomy, rows, 1)
    assert max(held) > 80_000


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("Allocator: can't allocate memory")]
)
def test_out_of_memory_halves_the_budget_which_later_recovers(error):
    module, sizes = tiny_module(), []
    engine = make_engine(module, budget=64, cache_bytes=1 << 20)

    def fit_ten_tokens(_, inputs):
        if inputs[0].shape[1] > 10:
            raise error

    with module.model.layers[1].mlp.register_forward_pre_hook(fit_ten_tokens):
        assert_as_eager(engine, tiny_module(), branching_paths(16))
    assert 5 <= engine.shared.budget.tokens <= 12

    module.model.norm.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0][0])))
    assert_as_eager(engine, tiny_module(), branching_paths(400))
    assert engine.shared.budget.tokens == 64 and sizes[0] <= 12 and sizes[-1] > 50


@pytest.mark.parametrize("share", [True, False])
def test_work_that_cannot_shrink_raises_its_lack_of_memory(share):
    def never_fit(*_):
        raise MemoryError

    engine = make_engine(module := tiny_module(), share=share)
    module.model.norm.register_forward_pre_hook(never_fit)
    with pytest.raises(MemoryError):
        score_paths(engine, branching_paths(16))


def test_a_budget_that_keeps_failing_is_tried_ever_more_rarely(caplog):
    def fit_300_tokens():
        if budget.tokens > 300:
            raise MemoryError
        budget.passed()

    budget = Budget(1000)
    for _ in range(5000):
        budget.attempt(fit_300_tokens, budget.tokens)
    assert budget.tokens == 250 and 5 < len(caplog.records) < 15


@pytest.mark.parametrize("kernel", [fused.FusedKernel, TiledKernel])
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_a_pass_never_waits_for_the_device(kernel, kind, monkeypatch):
    """The meta device has no values, so whatever would wait for one raises."""
    monkeypatch.setattr(fused, "_launch", lambda *_, **__: None)
    backbone = Backbone(tiny_module(kind, head_dim=8))
    head = backbone._linear_head  # settled when the model loads
    backbone.model.to("meta")
    backbone.device, backbone._linear_head = (
        torch.device("meta"),
        type(head)(backbone.head.weight, None),
    )
    cache = PrefixCache(1 << 20, [(torch.empty(0, 2, 8, device="meta"),) * 2] * 2)
    mode = PackedMode(backbone, Budget(100), Stats(), cache, kernel=kernel)
    with torch.inference_mode():
        for _ in ("cold", "from the cache"):
            run = mode.start(scoring_forest(fans_of(branching_paths(40))))
            run.compute(np.arange(len(run.forest)))
            run._lease.commit()
            assert run.done.all()
        assert len(run._hits)
        with pytest.raises(NotImplementedError):
            run.values()
