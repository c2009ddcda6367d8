"""A causal model with a one-label classification head: a reward model, or a reranker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from prefixscore._engine.drift import Drift
from prefixscore._engine.trie.fans import Fan
from prefixscore._model.kinds import VALUE_HEAD

if TYPE_CHECKING:
    from prefixscore._engine.engine import Engine


@dataclass(frozen=True)
class Classifier:
    engine: "Engine"
    """Over the model's body."""
    head: Any
    drift: float = 0.0
    """How far its value may well be from float32's."""

    @staticmethod
    def over(engine: "Engine", head: Any, drift: Drift) -> "Classifier":
        exact = Classifier(engine, head)
        return replace(exact, drift=drift.through(exact._values))

    @staticmethod
    def of(module: Any, engine: "Engine", drift: Drift) -> "Classifier":
        """Raises unless the model's own forward is this head on the last token's state."""
        import torch

        head = getattr(module, "score", None)
        if isinstance(head, torch.nn.Linear):
            ours = Classifier.over(engine, head.to(engine.backbone.device), drift)
            tokens = np.setdiff1d(range(3, 12), [getattr(module.config, "pad_token_id", None) or 0])
            with torch.inference_mode():
                own = module(
                    input_ids=torch.tensor(tokens, device=module.device)[None]
                ).logits.item()
            allowed = 1e-3 if drift.dtype == "float32" else 0.25
            before = vars(engine.stats).copy()
            [found] = ours([Fan.to_last(tokens.astype(np.int32))])
            vars(engine.stats).update(before)
            if abs(found - own) <= allowed * (1 + abs(own)):
                return ours
        raise ValueError("its head is not one linear layer on the last token")

    def __call__(self, fans: Sequence[Fan]) -> np.ndarray:
        """The head's value for each path."""
        return self._values(self.engine.last_hidden(fans).numpy())

    def _values(self, states: np.ndarray) -> np.ndarray:
        weight, bias = self.head.weight.detach()[0].double().cpu().numpy(), self.head.bias
        return states @ weight + (0 if bias is None else bias.item())


def load_value_head(file: Path) -> Any:
    import torch
    from transformers.modeling_utils import load_state_dict

    saved = load_state_dict(str(file))
    if (weight := saved.get(f"{VALUE_HEAD}weight")) is None or len(weight) != 1:
        raise ValueError(f"{file.name} has no {VALUE_HEAD}weight of one row")
    head = torch.nn.Linear(weight.shape[1], 1)
    head.load_state_dict({"weight": weight, "bias": saved[f"{VALUE_HEAD}bias"]})
    return head
