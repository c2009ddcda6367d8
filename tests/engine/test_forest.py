import numpy as np
from hypothesis import given

from prefixscore._engine.forest import build_forest
from tests.engine.strategies import forests


@given(forests())
def test_nodes_are_the_distinct_prefixes_and_see_only_their_ancestors(paths):
    forest = build_forest([p.tokens for p in paths], [p.start for p in paths])
    nodes = np.arange(len(forest))
    spelled = [tuple(forest.token[(nodes <= i) & (i < forest.end)]) for i in nodes]

    prefixes = {tuple(p.tokens[:n]) for p in paths for n in range(1, len(p.tokens) + 1)}
    assert sorted(spelled) == sorted(prefixes)
    assert forest.depth.tolist() == [len(prefix) - 1 for prefix in spelled]
    wanted = [tuple(p.tokens[: n + 1]) for p in paths for n in range(p.start, len(p.tokens))]
    assert [spelled[node] for node in forest.reads] == wanted
    unread = [i for i in nodes if not any(spelled[i][: len(w)] == w for w in wanted)]
    assert forest.prompt_nodes().tolist() == unread
