import json

from tests.release.surface import owner_of, surface
from tests.support import CASES


def test_nothing_that_was_released_has_gone_and_no_call_needs_more(tiny_model):
    released = set(json.loads((CASES / "surface.json").read_text()))
    today = set(surface(tiny_model))
    assert {"prefixscore.Scorer.score(top_k)", "prefixscore fit --vectors"} < released
    assert [entry for entry in released - today if not entry.startswith("needs ")] == []

    demands = [entry for entry in today - released if entry.startswith("needs ")]
    assert [demand for demand in demands if owner_of(demand) in released] == []
