"""The plain mode: the model's own forward, once for each path. The fallback, and the reference."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.backbone import Backbone
from prefixscore._engine.head import read_targets
from prefixscore._engine.paths import BranchScores, Fan, Stats
from prefixscore._engine.ragged import Ragged, Tokens


@dataclass(frozen=True)
class PlainMode:
    backbone: Backbone
    stats: Stats

    def score(self, fans: Sequence[Fan]) -> BranchScores:
        results = [self._score(path, len(fan.stem)) for fan in fans for path in fan.paths()]
        log_probs, greedy = torch.cat(results).cpu().numpy().T
        lengths = Ragged.joined([fan.branches for fan in fans]).lengths
        return BranchScores(lengths, log_probs.astype(np.float64), greedy > 0, lengths > 0)

    def last_hidden(self, fans: Sequence[Fan]) -> Tensor:
        outputs = (self._forward(self.backbone.body, path) for fan in fans for path in fan.paths())
        return torch.stack([out.last_hidden_state[0, -1].float().cpu().clone() for out in outputs])

    def _score(self, path: Tokens, start: int) -> Tensor:
        model, targets = self.backbone.model, path[start:].astype(np.int64)
        # The last token is fed too, if it fits: some rotary embeddings depend on the whole length.
        fed = path[: self.backbone.context]
        tail = len(fed) - start + 1
        trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        with self.backbone.float32_logits():
            output = self._forward(model, fed, **({"logits_to_keep": tail} if trims else {}))
        logits = output.logits[0, -tail:][: len(targets)]
        return read_targets(logits, np.arange(len(targets)), targets, lambda rows: [rows], 256)

    def _forward(self, module: Any, tokens: Tokens, **options: int) -> Any:
        ids = torch.tensor(tokens, dtype=torch.long, device=self.backbone.device)[None]
        try:
            output = module(input_ids=ids, use_cache=False, **options)
        finally:
            if any(rope.get("rope_type") == "dynamic" for rope in self.backbone.ropes):
                # Dynamic RoPE keeps its longest sequence's frequencies until it sees a short one.
                self.backbone.body(input_ids=ids[:, :1], use_cache=False)
        self.stats.computed_tokens += len(tokens)
        return output
