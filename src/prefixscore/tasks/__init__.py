"""What a `Scorer` does with a table: pass one of these as `Scorer(model, task=...)`."""

from prefixscore.tasks._audio import AudioSamplesTask
from prefixscore.tasks._audio_loss import AudioLossTask
from prefixscore.tasks._decide import DecideTask
from prefixscore.tasks._instruction import InstructionSamplesTask
from prefixscore.tasks._loss import LossTask
from prefixscore.tasks._score import ScoreTask

__all__ = [
    "AudioLossTask",
    "AudioSamplesTask",
    "DecideTask",
    "InstructionSamplesTask",
    "LossTask",
    "ScoreTask",
]
