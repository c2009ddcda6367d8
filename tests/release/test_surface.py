import json

from tests.release.surface import surface
from tests.support import CASES


def test_nothing_that_was_released_has_gone_and_no_call_needs_more(tiny_model):
    released, today = (
        set(json.loads((CASES / "surface.json").read_text())),
        set(surface(tiny_model)),
    )
    assert {"prefixscore.Scorer.score(top_k)", "prefixscore fit --vectors"} < released
    assert [entry for entry in released - today if not entry.startswith("needs ")] == []

    demands = [entry.removeprefix("needs ") for entry in today - released if "needs " in entry]
    owners = {demand: demand.split("(")[0].split(" -")[0].split(" <")[0] for demand in demands}
    assert [demand for demand, owner in owners.items() if owner in released] == []
