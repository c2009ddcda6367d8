"""An AgentJev checkpoint: a backbone with no output layer and a candidate-set head, in a file."""

import json
from functools import partial
from typing import TYPE_CHECKING, Any

from prefixscore._errors import UsageError
from prefixscore._model import Model
from prefixscore._model.kinds import AGENTJEV_BACKBONE
from prefixscore.tasks._decide.head_files import HeadFiles, parse_temperatures

if TYPE_CHECKING:
    from prefixscore._engine.engine import Engine


def check_backbone(model: Model) -> None:
    """Refuse a model that cannot give candidates' vectors, without loading weights."""
    if not model.agentjev_weights:
        model.check_causal()
    elif model.adapter:
        raise UsageError(f"{model.options.model} is an AgentJev checkpoint, and takes no adapter")
    _ = model.config, model.tokenizer


def hidden_state_engine(model: Model) -> "Engine":
    """The engine over an AgentJev checkpoint's backbone, or else over the causal model."""
    if not model.agentjev_weights:
        return model.engine
    load = partial(_load_backbone, model)
    return model.keep("backbone", lambda: model.start_engine(model.with_headroom(load)))


def built_in_head(model: Model) -> HeadFiles | None:
    if not (weights := model.agentjev_weights):
        return None
    return model.keep("built-in head", lambda: HeadFiles(weights, _temperatures(model)))


def _temperatures(model: Model) -> dict[str, float]:
    with model.loading("temperatures.json"):
        path = model.source.file("temperatures.json")
        return parse_temperatures(json.loads(path.read_bytes()) if path else {})


def _load_backbone(model: Model) -> Any:
    from safetensors import safe_open
    from transformers import MODEL_MAPPING

    with model.loading("weights"), safe_open(str(model.agentjev_weights), "pt") as file:
        names = [name for name in file.keys() if name.startswith(AGENTJEV_BACKBONE)]  # noqa: SIM118
        module, report = MODEL_MAPPING[type(model.config)].from_pretrained(
            None,
            config=model.config,
            state_dict={n.removeprefix(AGENTJEV_BACKBONE): file.get_tensor(n) for n in names},
            dtype=model.dtype,
            attn_implementation=model.exact_attention,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{len(missing)} are missing, such as {AGENTJEV_BACKBONE}{missing[0]}")
    model.note_unused(report["unexpected_keys"])
    return module
