"""A readout's weights. It scores a row by how like it is to some training rows, the landmarks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.drift import usual_distance
from prefixscore.tasks._decide.readout.spec import Readout
from prefixscore.tasks._decide.readout.vectors import Vectors

_ROWS_AT_ONCE = 1024


class Block(NamedTuple):
    """For one kind of vector."""

    mean: Tensor
    spread: Tensor
    """[layers, hidden], over the training rows."""
    landmarks: Tensor
    """[landmarks, layers x hidden], as `directions` gives them."""

    def directions(self, vectors: Tensor) -> Tensor:
        """Standardised, and of about unit length, to which each layer gives as much."""
        standard = (vectors - self.mean) / self.spread
        # The constant keeps rounding from turning a vector that is close to the mean.
        squares = standard.square().sum(-1, keepdim=True) + 0.01 * standard.shape[-1]
        return (standard * (squares * len(self.mean)).rsqrt()).flatten(1)

    def cosines(self, vectors: Sequence[np.ndarray]) -> Tensor:
        """[rows, landmarks], on the CPU."""
        found = []
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            some = torch.from_numpy(np.concatenate(vectors[start : start + _ROWS_AT_ONCE]))
            found.append((self.directions(some.to(self.mean.device)) @ self.landmarks.T).cpu())
        return torch.cat(found)


def likeness(cosines: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """A Gaussian kernel over the blocks' directions, in float64."""
    weighted = [weight * cosines[name].double() for name, weight in weights.items()]
    return sum(weighted[1:], weighted[0]).sub_(1).exp_()


@dataclass(frozen=True)
class Kernel:
    readout: Readout
    blocks: Mapping[str, Block]
    weights: Tensor
    """[landmarks, labels or 1]"""

    def logits(self, vectors: Sequence[Vectors]) -> list[np.ndarray]:
        """For each question, a logit for each of a classifier's labels or of a ranker's options."""
        cosines = {
            name: own.cosines([v[name] for v in vectors]) for name, own in self.blocks.items()
        }
        counts = [len(next(iter(own.values()))) for own in vectors]
        return [own.ravel() for own in np.split(self._logits(cosines), np.cumsum(counts)[:-1])]

    def drift(self, share: float) -> float:
        """How far nine in ten logits move if the hidden states are off by that share."""
        exact, rounded, draw = {}, {}, np.random.default_rng(0)
        for name, block in self.blocks.items():
            mean, spread, landmarks = (tensor.cpu().numpy() for tensor in block)
            # Training rows, near enough: directions back at their usual length.
            rows = mean + spread * landmarks[:64].reshape(-1, *mean.shape) * mean.size**0.5
            noisy = rows * (1 + share * draw.standard_normal(rows.shape, np.float32))
            exact[name], rounded[name] = block.cosines([rows]), block.cosines([noisy])
        return usual_distance(self._logits(rounded), self._logits(exact))

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        """As a file holds them. The landmarks were rounded to float16 before the fit."""
        stored = {f"{prefix}.weights": self.weights.contiguous()}
        for name, block in self.blocks.items():
            own = block._replace(landmarks=block.landmarks.half())._asdict()
            stored |= {f"{prefix}.{name}.{part}": tensor for part, tensor in own.items()}
        return stored

    @staticmethod
    def of_tensors(
        readout: Readout, stored: Mapping[str, Tensor], prefix: str, device: torch.device | str
    ) -> "Kernel":
        def block(name: str) -> Block:
            parts = (stored[f"{prefix}.{name}.{part}"] for part in Block._fields)
            return Block(*(part.to(device, torch.float32) for part in parts))

        blocks = {name: block(name) for name in readout.blocks}
        return Kernel(readout, blocks, stored[f"{prefix}.weights"])

    def _logits(self, cosines: Mapping[str, Tensor]) -> np.ndarray:
        scores = likeness(cosines, self.readout.blocks) @ self.weights
        return self.readout.scale * self.readout.evidence(scores.numpy()) + self.readout.bias
