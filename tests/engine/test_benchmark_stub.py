"""The benchmarks of a GPU's host replace private methods, so they must keep up with them."""

from benchmarks.host import stub
from prefixscore import Scorer
from tests.support import TEXT


def test_the_stub_sees_every_computed_token(tiny_model):
    scorer, passes = Scorer(tiny_model, device="cpu"), []
    stub(scorer, passes.append)
    before = scorer.stats.computed_tokens
    assert len(scorer.score(TEXT, [" a", " no way"])) == 2
    assert sum(passes) == scorer.stats.computed_tokens - before > 0
