"""A short causal convolution over a forest: a node reads its parent, its grandparent and so on."""

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.trie.lineage import Handover


class TreeConvolution:
    """Planned once for all layers. Its state after a node is the last `reach` inputs."""

    def __init__(self, handover: Handover, reach: int, device: torch.device) -> None:
        # The lines of one table: the states, oldest input first, and then the rows.
        lineage, first_row = handover.lineage, handover.given * reach
        lines = first_row + handover.rows
        before = np.arange(-1, lines.max())
        newest = (lineage.source + 1) * reach - 1
        before[lines] = np.where(lineage.parent < 0, newest, lines[lineage.parent])
        steps = [lines[np.concatenate([handover.own, handover.formed])]]
        for _ in range(reach):
            steps.append(before[steps[-1]])
        windows, own = np.stack(steps[::-1]), len(handover.own)
        self._ancestors = upload(windows[:-1, :own].copy(), device)
        self._formed = upload(windows[1:, own:].T.copy(), device)

    def __call__(
        self, states: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The float32 outputs of the pass's own nodes, and the states with those that it forms.

        `states` is [states, reach, channels], `inputs` [rows, channels], and `weight`
        [channels, reach + 1].
        """
        table = torch.cat([states.flatten(0, 1), inputs])
        *earlier, latest = weight.T.float().contiguous()
        output = inputs[-self._ancestors.shape[1] :] * latest
        for lines, factors in zip(self._ancestors, earlier, strict=True):
            output.addcmul_(table.index_select(0, lines), factors)
        if bias is not None:
            output += bias
        return output, torch.cat([states, table[self._formed]])
