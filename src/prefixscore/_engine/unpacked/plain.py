"""The plain mode, which shares nothing: each path goes through the model whole."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.memory import Budget, is_out_of_memory
from prefixscore._engine.device.transfers import download, upload
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.kernels.head import read_targets
from prefixscore._engine.trie.fans import BranchScores, Fan, Stats, branch_lengths
from prefixscore._engine.trie.ragged import Indices, Tokens, spans
from prefixscore._engine.unpacked.plan import Costs, batch_rows, padded


@dataclass(frozen=True)
class OneByOne:
    """The model's own forward, once for each path. The last resort, and the reference."""

    backbone: Backbone
    stats: Stats

    def score(self, fans: Sequence[Fan], top: int = 0) -> Callable[[], BranchScores]:
        """Queue all the work. The function waits for the device, which may be given more."""
        values, lengths = download(torch.cat(self._reads(fans, top))), branch_lengths(fans)
        return lambda: BranchScores.of(lengths, values().numpy())

    def last_hidden(self, fans: Sequence[Fan]) -> Callable[[], Tensor]:
        paths = [path for fan in fans for path in fan.paths()]
        return download(torch.stack(self._last_states(paths)).float())

    def _reads(self, fans: Sequence[Fan], top: int) -> list[Tensor]:
        return [
            self._score(fed, len(fan.stem), branch.astype(np.int64), top)
            for fan in fans
            for fed, branch in zip(fan.fed_paths(self.backbone.context), fan.branches, strict=True)
        ]

    def _last_states(self, paths: list[Tokens]) -> list[Tensor]:
        outputs = (self._forward(self.backbone.body, [path]) for path in paths)
        return [output.last_hidden_state[0, -1].clone() for output in outputs]

    def _score(self, fed: Tokens, start: int, targets: Indices, top: int) -> Tensor:
        model, tail = self.backbone.model, len(fed) - start + 1
        trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        with self.backbone.float32_logits():
            output = self._forward(model, [fed], **({"logits_to_keep": tail} if trims else {}))
        logits = output.logits[0, -tail:][: len(targets)]
        return read_targets(logits, np.arange(len(targets)), targets, lambda rows: [rows], 256, top)

    def _forward(self, module: Any, paths: list[Tokens], **options: int) -> Any:
        ids = upload(padded(paths).astype(np.int64), self.backbone.device)
        try:
            output = module(input_ids=ids, use_cache=False, **options)
        finally:
            if any(rope.get("rope_type") == "dynamic" for rope in self.backbone.ropes):
                # Dynamic RoPE keeps its longest sequence's frequencies until it sees a short one.
                self.backbone.body(input_ids=ids[:1, :1], use_cache=False)
        self.stats.computed_tokens += sum(map(len, paths))
        return output


@dataclass(frozen=True)
class PaddedBatches(OneByOne):
    """Paths of like length run together, padded on the right, where no earlier token sees it."""

    costs: Costs
    budget: Budget
    longest: int
    """A longer path runs alone, because the model's results depend on the batch's length."""

    def _reads(self, fans: Sequence[Fan], top: int) -> list[Tensor]:
        paths, lengths = [path for fan in fans for path in fan.paths()], branch_lengths(fans)

        def read(batch: Indices, hidden: Tensor) -> Sequence[Tensor]:
            counts, ends = lengths[batch], np.array([len(paths[index]) for index in batch])
            places = spans(np.arange(len(batch)) * hidden.shape[1] + ends - counts - 1, counts)
            targets = np.concatenate([paths[i][-lengths[i] :] for i in batch], dtype=np.int64)
            states = hidden.flatten(0, 1)[upload(places, hidden.device)]
            return self.backbone.read(states, np.arange(len(places)), targets, top).split(
                list(counts)
            )

        return self._in_batches(
            [path for fan in fans for path in fan.fed_paths(self.backbone.context)], read
        )

    def _last_states(self, paths: list[Tokens]) -> list[Tensor]:
        def read(batch: Indices, hidden: Tensor) -> Sequence[Tensor]:
            return [hidden[row, len(paths[i]) - 1].clone() for row, i in enumerate(batch)]

        return self._in_batches(paths, read)

    def _in_batches(
        self, paths: list[Tokens], read: Callable[[Indices, Tensor], Sequence[Tensor]]
    ) -> list[Tensor]:
        lengths = np.array([len(path) for path in paths])
        waiting, values = np.argsort(-lengths, kind="stable"), dict[int, Tensor]()
        while len(waiting):
            length = int(lengths[waiting[0]])
            most = self.budget.tokens // (length + self.costs.row) if length <= self.longest else 1
            batch = waiting[: batch_rows(lengths[waiting[: most + 1]], most, self.costs)]
            try:
                output = self._forward(self.backbone.body, [paths[index] for index in batch])
                values.update(zip(batch, read(batch, output.last_hidden_state), strict=True))
            except (RuntimeError, MemoryError) as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self.budget.ran_out(len(batch) * length)
                continue
            self.budget.passed()
            waiting = waiting[len(batch) :]
        return [values[index] for index in range(len(paths))]
