"""What a `Scorer` does with a table: pass one of these as `Scorer(model, task=...)`."""

from prefixscore._table.task import Task
from prefixscore.tasks._audio.loss import AudioLossTask
from prefixscore.tasks._audio.task import AudioSamplesTask
from prefixscore.tasks._decide.task import DecideTask
from prefixscore.tasks._instruction.loss import LossTask
from prefixscore.tasks._instruction.task import InstructionSamplesTask
from prefixscore.tasks._pairs.task import PairsTask
from prefixscore.tasks._perplexity.task import PerplexityTask
from prefixscore.tasks._rerank.task import RerankTask
from prefixscore.tasks._score.task import ScoreTask

__all__ = [
    "AudioLossTask",
    "AudioSamplesTask",
    "DecideTask",
    "InstructionSamplesTask",
    "LossTask",
    "PairsTask",
    "PerplexityTask",
    "RerankTask",
    "ScoreTask",
    "Task",
]
