"""What a `Scorer` does with a table: pass one of these as `Scorer(model, task=...)`."""

from prefixscore.tasks._decide import DecideTask
from prefixscore.tasks._score import ScoreTask

__all__ = ["DecideTask", "ScoreTask"]
