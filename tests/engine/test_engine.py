from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixscore._engine.device.memory import Budget
from prefixscore._engine.packed.cache import PrefixCache
from prefixscore._engine.trie import forest as forest_module
from tests.engine.strategies import (
    assert_as_eager,
    branching_paths,
    fans_of,
    forests,
    make_engine,
    path,
    score_paths,
    search_rows,
)
from tests.support import eager_log_probs, near, tiny_module

MODULE = tiny_module()
SHARED, PLAIN = make_engine(MODULE, lanes=3), make_engine(MODULE, share=False)
LAYOUT = torch.inference_mode()(SHARED.shared.layouts)().attention
# A budget and a thread count. With three threads, passes run side by side.
SCHEDULES = st.sampled_from([(1, 1), (2, 1), (3, 1), (7, 1), (1000, 1), (3, 3), (7, 3), (1000, 3)])


def follow(engine, schedule):
    tokens, threads = schedule
    engine.shared.budget, engine.shared.most_held = Budget(tokens), 12 * tokens
    torch.set_num_threads(threads)


def assert_right(engine, paths):
    for ours, plain in zip(score_paths(engine, paths), score_paths(PLAIN, paths), strict=True):
        assert ours.log_probs == near(plain.log_probs)
        assert ours.greedy.tolist() == plain.greedy.tolist()


def test_padded_batches_give_what_one_eager_forward_does():
    assert PLAIN.method.reason == "padded batches, since sharing is turned off"
    assert_as_eager(PLAIN, MODULE, branching_paths())


def test_no_fans_give_no_results():
    assert SHARED.score([]).totals().shape == (0,)
    assert SHARED.last_hidden([]).shape == (0, SHARED.hidden_size)


@pytest.mark.parametrize("options", [{}, {"share": False}, {"share": False, "budget": 1}])
def test_last_states_may_have_another_width_than_the_layers(options):
    module = tiny_module("opt", num_key_value_heads=None, ffn_dim=48, word_embed_proj_dim=16)
    paths = branching_paths(12)
    states = make_engine(module, **options).last_hidden(fans_of(paths))
    for p, state in zip(paths, states, strict=True):
        own = module.model(torch.tensor([p.tokens.tolist()])).last_hidden_state[0, -1]
        assert state.tolist() == near(own.tolist())


@given(forests(), SCHEDULES, st.randoms())
def test_any_forest_order_and_budget_match_the_plain_mode(paths, schedule, random):
    follow(SHARED, schedule)
    before = SHARED.stats.computed_tokens
    random.shuffle(paths)
    assert_right(SHARED, paths)
    fed = {tuple(p.tokens[:n]) for p in paths for n in range(1, len(p.tokens))}
    assert SHARED.stats.computed_tokens - before == len(fed)


@given(forests(), SCHEDULES)
def test_last_hidden_states_match_the_plain_mode(paths, schedule):
    follow(SHARED, schedule)
    fans = fans_of(paths)
    assert SHARED.last_hidden(fans).numpy() == near(PLAIN.last_hidden(fans).numpy())


def test_a_forest_of_many_tiles_and_passes():
    assert_right(make_engine(MODULE, budget=300), branching_paths(400))


def test_greedy_tokens_are_found_in_any_block_of_the_vocabulary():
    module, tokens = tiny_module(vocab_size=5000), [5]
    for _ in range(12):
        tokens.append(int(module(torch.tensor([tokens])).logits[0, -1].argmax()))
    tokens += [2047, 2048, 4999]
    [scores] = score_paths(make_engine(module), [path(tokens)])
    assert scores.greedy.tolist() == [True] * 12 + [False] * 3
    assert scores.log_probs == near(eager_log_probs(module, tokens, 1))


def test_of_tied_tokens_only_the_first_is_greedy():
    module = tiny_module(vocab_size=5000)
    module.lm_head.weight.data.zero_()
    [scores] = score_paths(make_engine(module), [path([5, 0, 1, 2048])])
    assert scores.greedy.tolist() == [True, False, False]


class TestPrefixCache:
    engine = make_engine(MODULE, lanes=3)

    @settings(max_examples=20)  # of four to eight calls each
    @given(
        st.lists(forests(4), min_size=2, max_size=4), st.integers(600, 12_000), SCHEDULES, st.data()
    )
    def test_results_and_the_bound_hold_in_any_state(self, calls, max_bytes, schedule, data):
        cache = self.engine.shared.cache = PrefixCache(max_bytes, LAYOUT)
        for paths in [*calls, *calls]:
            if data.draw(st.booleans(), label="a pass fails first"):
                follow(self.engine, (schedule[0], 1))  # a new hook does not reach the lanes
                broken = MODULE.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
                with broken, pytest.raises(ZeroDivisionError):
                    score_paths(self.engine, paths)
            follow(self.engine, schedule)
            assert_right(self.engine, paths)
            assert sum(t.nbytes for layer in cache.pool for t in layer) <= max_bytes
            assert len(set(cache.slots)) == len(cache.slots)
            assert set(cache.parent[cache.slots]) <= {-1, *cache.slots}

    @settings(max_examples=12)  # of four to eight calls each, all with collisions
    @given(st.lists(forests(4), min_size=2, max_size=4))
    def test_hashes_that_collide_cost_only_time(self, calls):
        self.engine.shared.cache = PrefixCache(12_000, LAYOUT)
        with mock.patch.object(forest_module, "_mixed", lambda tokens, _: tokens % 2):
            for paths in [*calls, *calls]:
                assert_right(self.engine, paths)

    def test_a_header_is_computed_once_and_outlives_the_questions(self):
        engine, header = make_engine(MODULE, cache_bytes=40 * 512), list(range(10, 40))
        for question in range(50, 70):
            before = engine.stats.computed_tokens
            assert_right(engine, [path([*header, *[question] * 8, 1, 2], 38)])
            assert engine.stats.computed_tokens - before == (39 if question == 50 else 9)
        assert engine.stats.cached_tokens == 19 * 30


class TestTopK:
    @given(st.lists(forests(), min_size=1, max_size=3), st.integers(1, 4), SCHEDULES)
    def test_nothing_that_could_win_is_left_out(self, rows, keep, schedule):
        follow(SHARED, schedule)
        rows = [[path([7, index, *p.tokens], 2) for p in row] for index, row in enumerate(rows)]
        for row, found in zip(rows, search_rows(SHARED, rows, keep), strict=True):
            full = score_paths(PLAIN, row)
            totals = [scores.log_probs.sum() for scores in full]
            bar = sorted(totals, reverse=True)[:keep][-1]
            for ours, plain, total in zip(found, full, totals, strict=True):
                assert total < bar if ours is None else ours.log_probs == near(plain.log_probs)

    def test_ten_thousand_candidates_need_few_nodes(self):
        # As with real labels, a few are far likelier than the rest.
        endings = np.random.default_rng(0).integers(3, 300, (10_000, 8))
        likely = MODULE.generate(torch.tensor([[5, 6]]), max_new_tokens=2, do_sample=False)[
            0
        ].tolist()
        row = [path([5, 6, *ending], 2) for ending in endings]
        row += [path(likely, 2), path(likely[:3], 2), path(likely, 2)]
        engine = make_engine(MODULE)
        [found] = search_rows(engine, [row], 3)
        searched = engine.stats.computed_tokens
        totals = np.array([scores.log_probs.sum() for scores in score_paths(engine, row)])
        for index in np.argsort(-totals)[:3]:
            assert found[index].log_probs.sum() == near(totals[index])
        assert searched < (engine.stats.computed_tokens - searched) / 5


def test_a_nan_touches_no_other_path_now_or_later():
    module = tiny_module()
    engine = make_engine(module, cache_bytes=1 << 20)
    module.model.embed_tokens.weight.data[4] = torch.nan
    good, bad = path([1, 2, 5, 6, 7], 4), path([1, 2, 4, 6, 7], 4)
    rival = path([1, 2, 5, 6, 4, 7], 4)
    (searched, _), (spoiled,) = search_rows(engine, [[good, rival], [bad]], 1)
    for ours, theirs in score_paths(engine, [good, bad]), (searched, spoiled):
        assert ours.log_probs == near(eager_log_probs(MODULE, good.tokens, 4))
        assert np.isnan(theirs.log_probs).all()
    assert not len(engine.shared.cache.slots)
