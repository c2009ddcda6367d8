"""The plain mode, which shares nothing: each path goes through the model whole."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.memory import Budget
from prefixscore._engine.device.transfers import download, upload
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.kernels.head import read_targets
from prefixscore._engine.trie.fans import Fan, Stats, Taps
from prefixscore._engine.trie.ragged import NO_INDICES, Indices, Tokens, spans
from prefixscore._engine.unpacked.plan import Costs, batch_rows, padded

_Item = TypeVar("_Item")


class _Path(NamedTuple):
    fed: Tokens
    first_read: int
    targets: Indices


@dataclass(frozen=True)
class OneByOne:
    """The model's own forward, once for each path. The last resort, and the reference."""

    backbone: Backbone
    stats: Stats

    def read(self, fans: Sequence[Fan], top: int | None, taps: Taps = ()) -> Callable[[], Tensor]:
        """Queue the work for the rows of `Reads`. The function waits for the device."""
        with self.backbone.tapped(taps):
            values = self._values(list(self._paths(fans, top, taps)), top)
        return download(torch.cat(values).float())

    def _paths(self, fans: Sequence[Fan], top: int | None, taps: Taps) -> Iterator[_Path]:
        for fan in fans:
            for path in fan.paths():
                if top is None:
                    yield _Path(path, len(fan.stem) if taps else len(path) - 1, NO_INDICES)
                else:
                    fed = path[: len(path) - (not fan.last_is_fed)][: self.backbone.context]
                    yield _Path(fed, len(fan.stem) - 1, path[len(fan.stem) :].astype(np.int64))

    def _values(self, paths: list[_Path], top: int | None) -> list[Tensor]:
        if top is None:
            outputs = ((self._forward(self.backbone.body, [p]), p.first_read) for p in paths)
            return [output.last_hidden_state[0, first:].clone() for output, first in outputs]
        return [self._score(path, top) for path in paths]

    def _score(self, path: _Path, top: int) -> Tensor:
        model, tail, targets = self.backbone.model, len(path.fed) - path.first_read, path.targets
        trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        with self.backbone.float32_logits():
            output = self._forward(model, [path], **({"logits_to_keep": tail} if trims else {}))
        logits = output.logits[0, -tail:][: len(targets)]
        return read_targets(logits, np.arange(len(targets)), targets, lambda rows: [rows], 256, top)

    def _forward(self, module: Any, paths: list[_Path], **options: int) -> Any:
        ids = upload(padded([path.fed for path in paths]).astype(np.int64), self.backbone.device)
        try:
            output = module(input_ids=ids, use_cache=False, **options)
        finally:
            if any(rope.get("rope_type") == "dynamic" for rope in self.backbone.ropes):
                # Dynamic RoPE keeps its longest sequence's frequencies until it sees a short one.
                self.backbone.body(input_ids=ids[:1, :1], use_cache=False)
        self.stats.computed_tokens += sum(len(path.fed) for path in paths)
        return output


@dataclass(frozen=True)
class PaddedBatches(OneByOne):
    """Paths of like length run together, padded on the right, where no earlier token sees it."""

    costs: Costs
    budget: Budget
    longest: int
    """A longer path runs alone, because the model's results depend on the batch's length."""

    def _values(self, paths: list[_Path], top: int | None) -> list[Tensor]:
        lengths, run = [len(path.fed) for path in paths], partial(self._batch, top=top)
        return in_padded_batches(paths, lengths, run, self.budget, self.costs, self.longest)

    def _batch(self, paths: list[_Path], top: int | None) -> Sequence[Tensor]:
        hidden = self._forward(self.backbone.body, paths).last_hidden_state
        firsts = np.arange(len(paths)) * hidden.shape[1] + [path.first_read for path in paths]
        counts = [len(p.fed) - p.first_read if top is None else len(p.targets) for p in paths]
        values = hidden.flatten(0, 1)[upload(spans(firsts, np.array(counts)), hidden.device)]
        if top is not None:
            targets = np.concatenate([path.targets for path in paths])
            values = self.backbone.read(values, np.arange(len(values)), targets, top)
        return values.split(counts)


def in_padded_batches(
    items: Sequence[_Item],
    sizes: Sequence[int],
    run: Callable[[list[_Item]], Sequence[Tensor]],
    budget: Budget,
    costs: Costs,
    longest: float = np.inf,
) -> list[Tensor]:
    """Each item's result, from batches of like length. One over `longest` runs alone."""
    lengths = np.array(sizes)
    waiting, values = np.argsort(-lengths, kind="stable"), dict[int, Tensor]()
    while len(waiting):
        length = int(lengths[waiting[0]])
        most = budget.tokens // (length + costs.row) if length <= longest else 1
        batch = waiting[: batch_rows(lengths[waiting[: most + 1]], most, costs)]
        work = partial(run, [items[index] for index in batch])
        if found := budget.attempt(work, len(batch) * length, fewest=length):
            budget.passed()
            values.update(zip(batch, found, strict=True))
            waiting = waiting[len(batch) :]
    return [values[index] for index in range(len(items))]
