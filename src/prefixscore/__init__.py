"""Score candidates after a prompt with a language model, never computing a shared prefix twice.

The public API is what `__all__` lists here and in `tasks`, `samples`, `harness` and `serve`.
"""

from prefixscore._batch.store.summary import Summary
from prefixscore._errors import RowError, RunError, UsageError
from prefixscore._export.export import Exported, export
from prefixscore._run import run
from prefixscore._scorer import ModelInfo, Scorer
from prefixscore.tasks._score.results import CandidateScore, Scores, TokenScore

__all__ = [
    "CandidateScore",
    "Exported",
    "ModelInfo",
    "RowError",
    "RunError",
    "Scorer",
    "Scores",
    "Summary",
    "TokenScore",
    "UsageError",
    "export",
    "run",
]
