"""Loading a checkpoint's weights: all that text needs, and none that it does not."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers

from prefixscore._engine.hf.backbone import find_body
from prefixscore._model.checkpoint import Checkpoint

# Where a wrapper's checkpoint keeps its language model, in today's layout and the one before.
_LANGUAGE_MODEL_KEYS = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}
_TEXT_WEIGHTS = ("model.layers.", "model.language_model.", "language_model.")
_NAMED = 4


class WrongWeightsError(ValueError):
    """The weights do not fit this class of model. They may fit another."""


def load_weights(
    loader: Callable[..., Any], checkpoint: Checkpoint, may_lack: str | None, **options: Any
) -> tuple[Any, list[str]]:
    """The model, and the names of the checkpoint's weights that it has no place for."""
    name, config = checkpoint.source.name, checkpoint.config
    if gguf := checkpoint.gguf:
        unpacked = transformers.GgufConfig(dequantize=True)
        load = partial(gguf.load, loader, config=deepcopy(config), quantization_config=unpacked)
    else:
        trust, load = checkpoint.trust_remote_code, partial(loader, name)
        options.update(revision=checkpoint.source.commit, trust_remote_code=trust)
    try:
        # Weights of the wrong shape are refused below, where they can be named.
        module, report = load(output_loading_info=True, ignore_mismatched_sizes=True, **options)
        unused = sorted(report["unexpected_keys"])
    except ImportError:
        text = config.get_text_config()
        if text is config or gguf or checkpoint.quantization:
            raise
        # It is the vision tower that needs another package, such as timm.
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=text, key_mapping=_LANGUAGE_MODEL_KEYS, output_loading_info=True, **options
        )
        if report["missing_keys"]:
            raise
        unused = []
    for key, saved, expected in sorted(report["mismatched_keys"]):
        if key == "score.weight":
            raise ValueError(f"it has {saved[0]} labels, and a score needs exactly one")
        raise ValueError(f"its {key} has the shape {[*saved]}, but its config says {[*expected]}")
    if missing := [k for k in report["missing_keys"] if not (may_lack and k.startswith(may_lack))]:
        raise WrongWeightsError(
            f"{len(missing)} of a {type(module).__name__}'s weights are not in the checkpoint "
            f"({some(missing)}), so it cannot be scored with"
        )
    if quantization := checkpoint.quantization:
        quantization.settle(module, config, options["dtype"])
    if module.config.model_type != config.model_type:  # only its language model was loaded
        unused = [key for key in unused if key.startswith(_TEXT_WEIGHTS)]
    if module.get_output_embeddings() is None and not hasattr(module, "score"):
        module = getattr(module, "language_model", module)  # a wrapper that only holds one
    return module, unused


def load_body(
    config: Any, weights: Mapping[str, torch.Tensor], prefix: str, **options: Any
) -> tuple[Any, list[str]]:
    """The same for a body with no head, which a larger model's weights hold under `prefix`."""
    own = {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}
    module, report = transformers.MODEL_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=own, output_loading_info=True, **options
    )
    if missing := [prefix + key for key in report["missing_keys"]]:
        raise ValueError(f"the checkpoint has no {some(missing)}")
    return module, sorted(report["unexpected_keys"])


def empty_other_media(module: Any) -> None:
    """Free the weights that only images and sounds reach. Their modules stay, with no elements."""
    if module.config.get_text_config() is module.config:
        return
    body, used = find_body(module), set[Any]()
    hooks = [part.register_forward_pre_hook(lambda m, _: used.add(m)) for part in module.modules()]
    with suppress(Exception), torch.no_grad():  # a model that cannot read text is refused later
        module(input_ids=torch.zeros((1, 2), dtype=torch.long).to(module.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    needed = {*body.parameters(), *(p for part in used for p in part.parameters(recurse=False))}
    needed.update(module.get_output_embeddings().parameters())
    for weight in {*module.parameters()} - needed:
        weight.data = weight.new_empty(0)


def with_one_layer(load: Callable[..., Any], config: Any) -> Any:
    """What `load` gives for this config, if it can with only one of its language model's layers.

    The engine has those already, and a second copy may not fit beside them.
    """

    def is_news(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()  # of the layers that are left out

    with suppress(Exception), ExitStack() as undo:
        (log := logging.getLogger("transformers.modeling_utils")).addFilter(is_news)
        undo.callback(log.removeFilter, is_news)
        short = deepcopy(config)
        short.get_text_config().num_hidden_layers = 1
        return load(config=short)
    return load(config=deepcopy(config))


def graft(whole: Any, language: Any) -> Any:
    """Make the body and the head of `language` those of the vision-language model `whole`."""
    own, body = find_body(whole), find_body(language)
    if whole.config.get_text_config() is whole.config:
        raise ValueError("its vision tower needs a package that is not installed, such as timm")
    if type(own) is not type(body):
        raise ValueError(f"it reads images with a {type(own).__name__}, and text with another")
    parts = {own: body, whole.get_output_embeddings(): language.get_output_embeddings()}
    names = {name: parts[part] for name, part in whole.named_modules() if part in parts}
    for name in names:
        whole.set_submodule(name, torch.nn.Module())  # so that only the tower is moved
    whole.to(language.device)
    for name, part in names.items():
        whole.set_submodule(name, part)
    whole.config.text_config = body.config
    return whole.eval()


def some(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:_NAMED])
    return listed if len(names) <= _NAMED else f"{listed} and {len(names) - _NAMED} more"
