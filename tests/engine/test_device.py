"""What would make a GPU wait, shown without one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from prefixscore._engine import run
from prefixscore._engine.kernels.head import LinearHead
from tests.engine.strategies import (
    assert_search_finds_the_best,
    branching_paths,
    make_engine,
    path,
    score_paths,
)
from tests.support import tiny_module


@pytest.mark.parametrize("share", [True, False])
def test_cudnn_attention_is_off_in_every_forward_and_back_on_afterwards(share):
    module, seen = tiny_module(), set()
    is_on = torch.backends.cuda.cudnn_sdp_enabled
    module.model.layers[0].register_forward_pre_hook(lambda *_: seen.add(is_on()))
    score_paths(make_engine(module, share=share), branching_paths())
    assert seen == {False} and is_on()


def test_off_the_cpu_the_head_multiplies_in_half_precision_and_adds_in_float32():
    products = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if "mm" in operator._opname:
                products.append((args[0].dtype, args[1].dtype, result.dtype))
            return result

    states, weight = (torch.empty(n, 8, dtype=torch.float16, device="meta") for n in (3, 20_000))
    with Watching():
        logits = LinearHead(weight, weight[:, 0]).logits(states)
    assert products == [(torch.float16, torch.float16, torch.float32)] * 2
    assert (logits.shape, logits.dtype) == ((3, 20_000), torch.float32)


def test_other_calls_run_while_a_search_waits_and_spare_its_cached_prompt(monkeypatch):
    module, header = tiny_module(), list(range(10, 40))
    engine = make_engine(module, cache_bytes=40 * 512)  # room for little more than the header
    score_paths(engine, [path([*header, 5], 30)])
    download, searcher, others = run.download, threading.get_ident(), []

    def slow_download(tensor):
        def wait():
            if threading.get_ident() == searcher:
                other = path(range(50 + len(others), 90 + len(others)), 38)
                others.append(pool.submit(score_paths, engine, [other]).result(timeout=60))
            return download(tensor)()

        return wait

    monkeypatch.setattr(run, "download", slow_download)
    with ThreadPoolExecutor(1) as pool:
        assert_search_finds_the_best(engine, module, header)
    assert len(others) > 1 and engine.stats.cached_tokens
