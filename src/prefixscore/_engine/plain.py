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
from prefixscore._engine.paths import Path, PathScores, Stats, Tokens


@dataclass(frozen=True)
class PlainMode:
    backbone: Backbone
    stats: Stats

    def log_probs(self, paths: Sequence[Path]) -> list[PathScores]:
        return [self._score(path) for path in paths]

    def last_hidden(self, sequences: Sequence[Tokens]) -> Tensor:
        outputs = (self._forward(self.backbone.body, tokens) for tokens in sequences)
        return torch.stack([out.last_hidden_state[0, -1].float().cpu().clone() for out in outputs])

    def _score(self, path: Path) -> PathScores:
        model, targets = self.backbone.model, path.tokens[path.start :].astype(np.int64)
        # The last token is fed too, if it fits: some rotary embeddings depend on the whole length.
        fed = path.tokens[: self.backbone.context]
        tail = len(fed) - path.start + 1
        trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        output = self._forward(model, fed, **({"logits_to_keep": tail} if trims else {}))
        logits = output.logits[0, -tail:][: len(targets)]
        results = read_targets(logits, np.arange(len(targets)), targets, lambda rows: [rows], 256)
        log_probs, greedy = results.cpu().numpy().T
        return PathScores(log_probs.astype(np.float64), greedy > 0)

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
