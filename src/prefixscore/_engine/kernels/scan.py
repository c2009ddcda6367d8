"""The gated delta rule and Mamba 2's scan over a forest, a chunk of nodes at a time.

Both keep a matrix for each head. A token multiplies it by `exp(gate)`, adds the outer product of
its key and its value, and reads it with its query. The delta rule first takes from the value what
the matrix already gives for that key, and scales the rest by `rate`.

The usual chunked form holds on a tree, with the mask of ancestors in place of the lower triangle.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.trie.lineage import Handover
from prefixscore._engine.trie.ragged import Indices, offsets_of, spans

_FORGOTTEN = -40.0  # smaller decays count as 0, since a CPU is slow on numbers that near it
_NARROWEST = 8


@dataclass(frozen=True)
class _Wave:
    """Chunks of a batch whose states are ready together."""

    chunks: slice
    formed: slice
    """Its share of the states that the batch forms."""


@dataclass(frozen=True)
class _Batch:
    """Chunks padded to one width. All that needs no state is computed for them at once."""

    rows: Tensor
    query_rows: Tensor
    hidden: Tensor
    """[chunks, 1, 1, width, width]: where the second node is no ancestor of the first."""
    sources: Tensor
    formed: Tensor
    """[3, states]: each one's chunk in the batch, its chunk in the wave, and its node there."""
    waves: list[_Wave]


class TreeScan:
    """Planned once for all layers. A chunk has up to `size` nodes, and a batch `most` chunks."""

    def __init__(self, handover: Handover, size: int, most: int, device: torch.device) -> None:
        lineage, given = handover.lineage, handover.given
        starts, stops = np.array(list(lineage.chunks(size))).T
        lengths, parents = stops - starts, lineage.parent[starts]
        chunk_of = np.repeat(np.arange(len(starts)), lengths)
        formed = np.union1d(parents[parents >= 0], handover.formed)
        waves = np.zeros(len(starts), np.int64)
        for chunk in np.flatnonzero(parents >= 0):
            waves[chunk] = waves[chunk_of[parents[chunk]]] + 1

        # Chunks that form no state can all wait to the end, and be batched by their lengths.
        is_last = ~np.isin(np.arange(len(starts)), chunk_of[formed])
        waves[is_last] = waves.max() + 1
        kinds = is_last * np.ceil(np.log2(np.maximum(lengths, _NARROWEST)))
        order = np.lexsort((kinds, waves))
        rank = np.argsort(order)
        formed = formed[np.argsort(rank[chunk_of[formed]], kind="stable")]
        formed_in, state_of = rank[chunk_of[formed]], np.zeros(len(chunk_of), np.int64)
        state_of[formed] = given + np.arange(len(formed))
        sources = np.where(parents < 0, lineage.source[starts], state_of[parents])

        query_rows, slot_of = np.zeros((2, len(chunk_of)), np.int64)
        query_rows[handover.own] = np.arange(len(handover.own))
        self._batches, self._slots = [], 0
        for first, stop in _runs(kinds[order], most):
            chunks = order[first:stop]
            start, length = starts[chunks], lengths[chunks]
            columns = np.arange(length.max())
            # Padding repeats a chunk's last node. No real node sees it, as it comes after them.
            places = start[:, None] + np.minimum(columns, length[:, None] - 1)
            ends = lineage.end[places] - start[:, None]
            hidden = (columns[:, None] < columns) | (columns[:, None] >= ends[:, None])
            slots = self._slots + np.arange(len(chunks)) * len(columns)
            slot_of[spans(start, length)] = spans(slots, length)
            self._slots += places.size

            here = slice(*np.searchsorted(formed_in, [first, stop]))
            chunk, runs = formed_in[here] - first, _runs(waves[chunks], most)
            wave_start = np.repeat(runs[:, 0], runs[:, 1] - runs[:, 0])
            where = np.stack([chunk, chunk - wave_start[chunk], formed[here] - start[chunk]])
            in_waves = zip(runs.tolist(), np.searchsorted(chunk, runs).tolist(), strict=True)
            batch = _Batch(
                upload(handover.rows[places], device),
                upload(query_rows[places], device),
                upload(hidden, device)[:, None, None],
                upload(sources[chunks], device),
                upload(where, device),
                [_Wave(slice(*run), slice(*states)) for run, states in in_waves],
            )
            self._batches.append(batch)
        self._new_states = len(formed)
        self._own = upload(slot_of[handover.own], device)
        self._wanted = upload(np.append(np.arange(given), state_of[handover.formed]), device)

    def __call__(
        self,
        states: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        gate: Tensor,
        rate: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The float32 outputs of the pass's own nodes, and the states with those that it forms.

        The heads come in groups that share queries and keys. `query` is [own nodes, groups, key
        width], `key` [rows, groups, key width], `value` [rows, heads, width], `gate` and `rate`
        [rows, heads], and `states` [states, groups, key width, a group's heads * width].
        """
        groups, filled, done = key.shape[1], len(states), 0
        table = states.new_empty(filled + self._new_states, *states.shape[1:])
        table[:filled] = states
        output = states.new_empty(self._slots, *value.shape[1:])
        for batch in self._batches:
            part = output[done : done + batch.rows.numel()]
            formed = table[filled : filled + batch.formed.shape[1]]
            _scan(
                batch,
                _gathered(query, batch.query_rows),
                _gathered(key, batch.rows),
                _gathered(value, batch.rows, groups),
                _gathered(gate, batch.rows, groups),
                None if rate is None else _gathered(rate, batch.rows, groups),
                table=table,
                formed=formed,
                output=part.view(*batch.rows.shape, groups, -1, value.shape[2]),
            )
            done, filled = done + len(part), filled + len(formed)
        return output.index_select(0, self._own), table.index_select(0, self._wanted)


def _scan(
    batch: _Batch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    rate: Tensor | None,
    *,
    table: Tensor,
    formed: Tensor,
    output: Tensor,
) -> None:
    """Fill in `output` and `formed`, which is part of the `table` of states.

    Queries and keys are [chunks, groups, nodes, key width], values [chunks, groups, heads, nodes,
    width], and gates and rates [chunks, groups, heads, nodes].
    """
    heads, output = value.shape[2], output.permute(0, 2, 3, 1, 4)
    gates = torch.where(batch.hidden, 0, gate.clamp_(min=2 * _FORGOTTEN)[..., None, :])
    from_state = _decay(gates.sum(-1, keepdim=True))
    # The gates from one node down to another are summed: a difference of totals would lose digits.
    between = _decay((gates @ batch.hidden.float().mT).masked_fill_(batch.hidden, -torch.inf))
    weights = (query @ key.mT)[:, :, None] * between
    if rate is not None:
        overlaps = ((key @ key.mT)[:, :, None] * between).mul_(rate[..., None])
        corrector = torch.linalg.solve_triangular(
            overlaps, torch.diag_embed(rate), upper=False, unitriangular=True
        )
    if len(formed):
        chunk, in_wave, node = batch.formed
        left_of_nodes = between[chunk, :, :, node, :, None]
        left_of_state = from_state[chunk, :, None, :, node]

    def by_head(read: Tensor) -> Tensor:
        return read.unflatten(-1, (heads, -1)).transpose(2, 3)

    def advance(now: slice, new: slice) -> None:
        state, written = table.index_select(0, batch.sources[now]), value[now]
        if rate is not None:
            written.addcmul_(by_head(key[now] @ state), from_state[now], value=-1)
            written = corrector[now] @ written
        torch.mul(by_head(query[now] @ state), from_state[now], out=output[now])
        output[now].add_(weights[now] @ written)
        if new.start < new.stop:
            state = torch.index_select(state, 0, in_wave[new], out=formed[new])
            state.unflatten(-1, (heads, -1)).mul_(left_of_state[new])
            written = written.index_select(0, in_wave[new]).mul_(left_of_nodes[new])
            keys, written = key.index_select(0, chunk[new]).mT, written.transpose(2, 3).flatten(3)
            state.flatten(0, 1).baddbmm_(keys.flatten(0, 1), written.flatten(0, 1))

    for wave in batch.waves:
        advance(wave.chunks, wave.formed)  # a call, so that a wave's copies end before the next's


def _gathered(tensor: Tensor, rows: Tensor, groups: int | None = None) -> Tensor:
    """[rows, heads, ...] as [chunks, heads, nodes, ...] in float32, with the heads in `groups`."""
    found = tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)
    found = found.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return found.unflatten(1, (groups, -1)) if groups else found


def _decay(logarithms: Tensor) -> Tensor:
    return F.threshold(logarithms, _FORGOTTEN, -torch.inf).exp_()


def _runs(values: np.ndarray, most: int) -> Indices:
    """[runs, 2]: the start and stop of each run of at most that many equal values."""
    edges = offsets_of(np.unique(values, return_counts=True)[1])
    starts = np.concatenate([np.arange(first, stop, most) for first, stop in pairwise(edges)])
    return np.stack([starts, np.append(starts[1:], len(values))], 1)
