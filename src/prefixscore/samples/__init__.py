"""Training tensors in Python: the same ones that `prefixscore samples` writes."""

from prefixscore.samples._audio import AudioProcessor
from prefixscore.samples._instruction import InstructionDataset

__all__ = ["AudioProcessor", "InstructionDataset"]
