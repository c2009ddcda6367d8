import gc
import weakref
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefixscore._engine.choose import ladder
from prefixscore._engine.device.memory import Budget
from prefixscore._engine.unpacked import forked
from prefixscore._engine.unpacked.plan import Costs
from prefixscore._engine.unpacked.states import StateCache
from tests.engine.strategies import (
    branching_paths,
    fans_of,
    forests,
    hybrid,
    make_engine,
    path,
    score_paths,
    search_rows,
)
from tests.support import near


def forked_engine(**options):
    """As if the model had failed the forest's probe."""
    with mock.patch.object(ladder, "reason_not_to_pack", return_value="a test"):
        return make_engine(MODULE, **options)


MODULE = hybrid(linear_num_value_heads=2)
ENGINE, ALONE = forked_engine(), make_engine(MODULE, share=False, budget=1)
USUAL = ENGINE.shared
ROW_BYTES = USUAL.size.at(20)
MODES = st.builds(
    lambda costs, tokens, rows, held: replace(
        USUAL, costs=costs, budget=Budget(tokens), batch_bytes=rows * ROW_BYTES, most_held=held
    ),
    st.sampled_from([Costs(0), Costs(2, 1, 1), Costs(1, 9, 0), USUAL.costs]),
    st.sampled_from([1, 5, 1000]),
    st.sampled_from([0, 2, 100]),
    st.sampled_from([0, 1 << 30]),
)


def share_by(mode):
    ENGINE._rung = replace(ENGINE._rung, shared=mode)


@cache
def _scored_alone(tokens, start):
    return score_paths(ALONE, [path(tokens, start)])[0]


def scored_alone(paths):
    """A path takes a forward of its own, and the properties draw many of them more than once."""
    return [_scored_alone(tuple(p.tokens), p.start) for p in paths]


def assert_right(engine, paths):
    for ours, alone in zip(score_paths(engine, paths), scored_alone(paths), strict=True):
        assert ours.log_probs == near(alone.log_probs)
        assert ours.greedy.tolist() == alone.greedy.tolist()


@given(forests(), MODES)
def test_any_forest_and_plan_match_separate_forwards(paths, mode):
    share_by(mode)
    fans = fans_of(paths)
    assert_right(ENGINE, paths)
    assert ENGINE.last_hidden(fans).numpy() == near(ALONE.last_hidden(fans).numpy())


@given(forests())
def test_free_forwards_compute_each_node_once(paths):
    share_by(replace(USUAL, costs=Costs(0)))
    before = ENGINE.stats.computed_tokens
    score_paths(ENGINE, paths)
    fed = {tuple(p.tokens[:n]) for p in paths for n in range(1, len(p.tokens))}
    assert ENGINE.stats.computed_tokens - before == len(fed)


@given(st.lists(forests(4), min_size=2, max_size=3), MODES, st.integers(0, 4))
def test_results_and_the_bound_hold_in_any_state_of_the_cache(calls, mode, rows):
    share_by(replace(mode, cache=StateCache(rows * ROW_BYTES, mode.size)))
    for paths in [*calls, *calls]:
        assert_right(ENGINE, paths)
        assert ENGINE.shared.cache.used_bytes <= rows * ROW_BYTES


@given(st.lists(forests(), min_size=1, max_size=2), st.integers(1, 3), MODES)
def test_a_search_leaves_out_nothing_that_could_win(rows, keep, mode):
    share_by(replace(mode, cache=StateCache(1 << 20, mode.size)))
    rows = [[path([7, 8, index, *p.tokens], 3) for p in row] for index, row in enumerate(rows)]
    for row, found in zip(rows, search_rows(ENGINE, rows, keep), strict=True):
        full = scored_alone(row)
        totals = [scores.log_probs.sum() for scores in full]
        bar = sorted(totals, reverse=True)[:keep][-1]
        for ours, alone, total in zip(found, full, totals, strict=True):
            assert total < bar if ours is None else ours.log_probs == near(alone.log_probs)


def test_a_search_computes_each_stem_once_and_few_branches():
    stem, engine = list(range(10, 90)), forked_engine()
    likely = int(MODULE(torch.tensor([stem])).logits[0, -1].argmax())
    endings = np.random.default_rng(0).integers(3, 300, (200, 4))
    row = [path([*stem, *ending], 80) for ending in endings] + [path([*stem, likely], 80)]
    [found] = search_rows(engine, [row], 1)
    assert found[-1] and engine.stats.computed_tokens < 80 + 20


def test_lone_requests_find_their_header_in_the_cache_from_the_third_on():
    engine, header, computed = forked_engine(cache_bytes=1 << 20), range(10, 70), []
    for question in range(80, 85):
        before = engine.stats.computed_tokens
        assert_right(engine, [path([*header, *[question] * 8, 1, 2], 68)])
        computed.append(engine.stats.computed_tokens - before)
    assert computed == [69, 69, 9, 9, 9] and engine.stats.cached_tokens == 3 * 60


def test_a_long_conversation_holds_few_states(monkeypatch):
    alive, most, fork = weakref.WeakSet(), [], forked.fork

    def counted(state, rows):
        gc.collect(0)
        alive.add(state := fork(state, rows))
        most.append(len(alive))
        return state

    monkeypatch.setattr(forked, "fork", counted)
    share_by(replace(USUAL, costs=Costs(0)))
    score_paths(ENGINE, [path([*range(10, end), 5, 5, 6], end - 10) for end in range(12, 130, 2)])
    assert len(most) > 100 and max(most) <= 4


@pytest.mark.parametrize("share", [True, False])
def test_out_of_memory_makes_the_batches_smaller(share):
    engine = forked_engine(share=share, budget=256)

    def fit_forty_tokens(_, inputs):
        if inputs[0].shape[:2].numel() > 40:
            raise torch.OutOfMemoryError

    with MODULE.model.layers[1].mlp.register_forward_pre_hook(fit_forty_tokens):
        assert_right(engine, branching_paths(36))
    assert (engine.shared or engine._rung.plain).budget.tokens < 256
