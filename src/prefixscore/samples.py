"""Training tensors in Python: the same ones that `prefixscore samples` writes."""

from prefixscore.tasks._audio.processor import AudioProcessor
from prefixscore.tasks._instruction.dataset import InstructionDataset

__all__ = ["AudioProcessor", "InstructionDataset"]
