"""The value head that TRL and LlamaFactory save with a causal model, to make it a reward model."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefixscore._model.source import Source, UnreachableError

VALUE_HEAD = "v_head.summary."
_OWN_FILES = ("value_head.safetensors", "value_head.bin")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def find_value_head(source: Source) -> Path | None:
    """The file that holds it: one of its own, or one of the model's."""
    from transformers.modeling_utils import load_state_dict

    with suppress(UnreachableError):  # then only the cache can serve, as in offline mode
        if own := next(filter(None, map(source.file, _OWN_FILES)), None):
            return own
        for name in _WEIGHTS:
            if index := source.file(f"{name}.index.json"):
                shard = json.loads(index.read_bytes())["weight_map"].get(f"{VALUE_HEAD}weight")
                return shard and source.file(shard)
            if file := source.file(name):
                names = load_state_dict(str(file), map_location="meta")
                return file if f"{VALUE_HEAD}weight" in names else None
    return None


def load_value_head(file: Path) -> Any:
    import torch
    from transformers.modeling_utils import load_state_dict

    saved = load_state_dict(str(file))
    if (weight := saved.get(f"{VALUE_HEAD}weight")) is None or len(weight) != 1:
        raise ValueError(f"{file.name} has no {VALUE_HEAD}weight of one row")
    head = torch.nn.Linear(weight.shape[1], 1)
    head.load_state_dict({"weight": weight, "bias": saved[f"{VALUE_HEAD}bias"]})
    return head
