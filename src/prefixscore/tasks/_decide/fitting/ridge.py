"""Kernel ridge regression, with each state's score by a fit that left that state out."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

_LEAST_EIGENVALUE = 1e-4  # below this, a direction among the landmarks is rounding
_ROWS_AT_ONCE = 4096


class Ridge:
    """Nyström's method. It is exact if every row is a landmark."""

    def __init__(self, rows: Tensor, landmarks: Tensor, states: Sequence[Hashable]) -> None:
        """Each row's kernel values with the landmarks, the landmarks' own, and each row's state."""
        values, vectors = torch.linalg.eigh(landmarks)
        whitening = (
            vectors[:, values > _LEAST_EIGENVALUE] / values[values > _LEAST_EIGENVALUE].sqrt()
        )
        features = rows @ whitening
        self._variances, axes = torch.linalg.eigh(features.T @ features)
        self._features, self._to_landmarks = features @ axes, whitening @ axes
        self._batches = list(_batches(states))

    def weights(self, targets: Tensor, penalty: float) -> Tensor:
        """[landmarks, targets], from all rows."""
        return self._to_landmarks @ self._solved(targets, penalty)

    def held_out(self, targets: Tensor, penalty: float) -> Tensor:
        """[rows, targets]. Leaving rows out divides their residuals by one less their leverage."""
        residuals = targets - self._features @ self._solved(targets, penalty)
        for rows in self._batches:
            own = self._features[rows]
            leverage = own / (self._variances + penalty) @ own.mT
            residuals[rows] = torch.linalg.solve(
                torch.eye(rows.shape[1]) - leverage, residuals[rows]
            )
        return targets - residuals

    def _solved(self, targets: Tensor, penalty: float) -> Tensor:
        return self._features.T @ targets / (self._variances[:, None] + penalty)


def _batches(states: Sequence[Hashable]) -> Iterator[Tensor]:
    """[states, rows of each], for states that have as many rows."""
    rows, by_size = defaultdict(list), defaultdict(list)
    for row, state in enumerate(states):
        rows[state].append(row)
    for own in rows.values():
        by_size[len(own)].append(own)
    for size, alike in by_size.items():
        yield from torch.tensor(alike).split(max(_ROWS_AT_ONCE // size, 1))
