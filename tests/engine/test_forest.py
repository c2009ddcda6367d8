import numpy as np
from hypothesis import given, settings

from prefixscore._engine.trie.fans import joint_cost
from prefixscore._engine.trie.forest import scoring_forest
from tests.engine.strategies import fans_of, forests


def spell(forest):
    nodes = np.arange(len(forest))
    return [tuple(forest.token[(nodes <= i) & (i < forest.end)]) for i in nodes]


@settings(max_examples=300)
@given(forests())
def test_nodes_are_the_distinct_prefixes_and_see_only_their_ancestors(paths):
    forest = scoring_forest(fans_of(paths))
    spelled = spell(forest)

    prefixes = {tuple(p.tokens[:n]) for p in paths for n in range(1, len(p.tokens))}
    assert sorted(spelled) == sorted(prefixes)
    assert forest.depth.tolist() == [len(prefix) - 1 for prefix in spelled]
    assert [[*spelled, ()][node] for node in forest.parent] == [s[:-1] for s in spelled]
    wanted = [tuple(p.tokens[:n]) for p in paths for n in range(p.start, len(p.tokens))]
    assert [spelled[node] for node in forest.reads] == wanted
    assert forest.targets.tolist() == [token for p in paths for token in p.tokens[p.start :]]
    unread = [i for i, own in enumerate(spelled) if not any(own[: len(w)] == w for w in wanted)]
    assert forest.prompt_nodes.tolist() == unread
    assert joint_cost(fans_of(paths)) >= len(forest)


@given(forests())
def test_hidden_states_are_read_at_each_paths_end(paths):
    spelled = spell(forest := scoring_forest(fans_of(paths), top=None))
    assert [spelled[node] for node in forest.reads] == [tuple(p.tokens) for p in paths]
