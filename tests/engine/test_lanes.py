import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prefixscore._engine.cpu.lanes import Lanes, open_lanes
from prefixscore._engine.device.memory import Budget
from prefixscore._engine.hf.backbone import Backbone
from tests.engine.strategies import assert_as_eager, branching_paths, make_engine, path, score_paths
from tests.support import tiny_module

UNHOOKED, LONG = tiny_module(), [path(range(3, 203), 100)]


@pytest.fixture(autouse=True)
def two_threads(restore_thread_count):
    torch.set_num_threads(2)


def assert_right(engine, paths):
    assert_as_eager(engine, UNHOOKED, paths)


def hooked_engine(hook):
    """An engine in two lanes, whose second layer calls `hook` with each pass's positions."""
    module, hooks = tiny_module(), []

    def call(_module, _inputs, keywords):
        for hook in hooks:
            hook(keywords["position_ids"][0].tolist())

    module.model.layers[1].register_forward_pre_hook(call, with_kwargs=True)
    engine = make_engine(module, budget=40, cache_bytes=1 << 20, lanes=2)
    hooks.append(hook)
    return engine, hooks


def test_even_one_long_path_runs_side_by_side_on_a_core_each():
    both, threads = threading.Barrier(2, timeout=60), []

    def meet(_):
        both.wait()
        threads.append(torch.get_num_threads())

    assert_right(hooked_engine(meet)[0], LONG)
    assert threads == [1] * 10


def test_lanes_share_the_weights_and_leave_other_threads_as_they_were():
    module = tiny_module()
    lanes = Lanes(Backbone(module), 2)
    twin = lanes._pool.submit(lambda: lanes._own.backbone.model).result()
    assert twin is not module
    assert all(a is b for a, b in zip(twin.parameters(), module.parameters(), strict=True))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


@pytest.mark.parametrize(("threads", "lanes", "cores"), [(8, 8, 1), (12, 6, 2), (64, 8, 8)])
def test_many_threads_make_wider_lanes(threads, lanes, cores):
    torch.set_num_threads(threads)
    opened = open_lanes(Backbone(tiny_module()))
    assert (opened.count, opened._pool.submit(torch.get_num_threads).result()) == (lanes, cores)


def test_wide_lanes_give_eager_results():
    engine = make_engine(tiny_module(), lanes=10)
    torch.set_num_threads(10)
    assert engine.shared.lanes_for(200, 0).count == 5
    assert_right(engine, LONG)


def test_a_thread_count_set_after_loading_is_obeyed():
    seen = set()
    engine, _ = hooked_engine(lambda _: seen.add(threading.current_thread()))
    torch.set_num_threads(1)
    assert_right(engine, LONG)
    assert seen == {threading.current_thread()}


def test_a_path_too_long_to_hold_in_every_lane_runs_in_turn():
    seen = set()
    engine, _ = hooked_engine(lambda _: seen.add(threading.current_thread()))
    engine.shared.budget = Budget(1024)
    assert_right(engine, [path([5, 6, 7] * 700, 2090)])
    assert seen == {threading.current_thread()}


@pytest.mark.parametrize("position", [0, 20, 100, 198])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_or_ctrl_c_leaves_no_pass_running_and_nothing_cached(error, position):
    ended, late = threading.Event(), []

    def fail(positions):
        if position in positions:
            if error is ZeroDivisionError:
                raise error
            ended.wait(0.05)  # until the caller waits: Python drops a Ctrl-C inside a finaliser
            os.kill(os.getpid(), signal.SIGINT)
            ended.wait(0.3)
        late.append(ended.is_set())

    engine, hooks = hooked_engine(fail)
    with pytest.raises(error):
        score_paths(engine, LONG)
    ended.set()
    engine.shared.lanes._pool.shutdown()
    assert not any(late)
    assert not len(engine.shared.cache.slots)
    hooks.clear()
    engine.shared.lanes = Lanes(engine.backbone, 2)
    assert_right(engine, LONG)


def test_out_of_memory_in_one_lane_keeps_the_passes_before_it(caplog):
    def fit_less_later(positions):
        if positions[0] >= 60 and len(positions) > 10:
            raise MemoryError

    engine, _ = hooked_engine(fit_less_later)
    assert_right(engine, LONG)
    assert engine.stats.computed_tokens == 199
    assert "going on with 20 tokens a pass" in caplog.text


def test_a_model_that_cannot_be_copied_still_shares():
    module = tiny_module()
    module.lock = threading.Lock()
    engine = make_engine(module, lanes=2)
    assert (engine.method.mode, engine.shared.lanes) == ("shared", None)
    assert_right(engine, branching_paths())


def test_a_model_whose_copies_go_wrong_still_shares():
    module = tiny_module()
    forward = module.model.forward
    module.model.forward = lambda **keywords: forward(**keywords)  # a copy calls the original
    engine = make_engine(module, lanes=2)
    assert (engine.method.mode, engine.shared.lanes) == ("shared", None)
    assert_right(engine, branching_paths())
