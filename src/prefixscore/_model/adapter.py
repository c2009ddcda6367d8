"""Putting a PEFT adapter on its base model, so that the result is what PEFT's forward gives."""

import re
import warnings
from typing import Any

import torch

from prefixscore._errors import UsageError
from prefixscore._model.source import Source
from prefixscore._model.weights import WrongWeightsError, some

_HEAD = re.compile(r"\.(score|classifier)\.")
_WHOLE_TABLES = (".weight", ".base_layer.weight")


def with_adapter(module: Any, adapter: Source) -> Any:
    """It is merged only into float32 weights. In others, rounding would erase much of it."""
    try:
        import peft
    except ImportError as error:
        raise UsageError("an adapter needs the peft extra: pip install '.[peft]'") from error

    config = peft.PeftConfig.from_pretrained(adapter.name, revision=adapter.commit)
    if config.is_prompt_learning:
        raise ValueError(
            f"{config.peft_type.value} adds virtual tokens, which cannot be scored with"
        )
    weights = peft.load_peft_weights(adapter.name, "cpu", revision=adapter.commit)
    if config.task_type == "SEQ_CLS" and not any(map(_HEAD.search, weights)):
        raise ValueError("it has no weights for the classification head")
    _grow_vocabulary(module, weights)
    # After a resize, PEFT saves each whole table a second time, under its inner name.
    twice = {key.replace(".weight", ".modules_to_save.weight") for key in weights}
    with warnings.catch_warnings(action="ignore"):  # what they warn of is checked here
        try:
            adapted = peft.PeftModel.from_pretrained(module, adapter.name, revision=adapter.commit)
        except ValueError as error:
            raise WrongWeightsError(str(error)) from error
        report = adapted.load_adapter(adapter.name, "default", revision=adapter.commit)
        if strays := set(report.unexpected_keys) - twice:
            raise WrongWeightsError(f"these weights match no module of the model: {some(strays)}")
        if missing := report.missing_keys:
            raise WrongWeightsError(f"it has no weights for {some(missing)}")
        expected = _logits(adapted)
        _untie(adapted)
        is_exact = module.dtype == torch.float32 and not getattr(module, "is_quantized", False)
        ready = adapted.merge_and_unload() if is_exact else _unwrap(adapted)
    if any(table.weight.isnan().any() for table in _tables(ready)):
        raise ValueError("it adds tokens, but not their rows of the embeddings and the head")
    if (_logits(ready) - expected).abs().max() > 1e-3 * expected.abs().max():
        raise ValueError("its results differ from those of PEFT's own forward")
    return ready


def _unwrap(adapted: Any) -> Any:
    """The model with PEFT's layers in it, and with the modules that were saved whole in place."""
    from peft.utils import ModulesToSaveWrapper

    model = adapted.get_base_model()
    for name, part in list(model.named_modules()):
        if isinstance(part, ModulesToSaveWrapper):
            model.set_submodule(name, part.modules_to_save["default"])
    return model


def _grow_vocabulary(module: Any, weights: dict[str, torch.Tensor]) -> None:
    """Make room for the tokens that were added for training. The adapter must fill their rows."""
    names = {name.rpartition(".")[2] for name, m in module.named_modules() if m in _tables(module)}
    endings = tuple(f".{name}{ending}" for name in names for ending in _WHOLE_TABLES)
    size = len(module.get_input_embeddings().weight)
    saved = next((len(weight) for key, weight in weights.items() if key.endswith(endings)), size)
    if saved != size:
        module.resize_token_embeddings(saved, mean_resizing=False)
        for table in _tables(module):
            table.weight.data[size:] = torch.nan


def _untie(adapted: Any) -> None:
    """A change that is merged into the embeddings must not reach a head that shares them."""
    seen = set()
    for part in adapted.modules():
        if isinstance(part, torch.nn.Linear | torch.nn.Embedding):
            if part.weight in seen and any(map(_is_adapted, _tables(adapted))):
                part.weight = torch.nn.Parameter(part.weight.detach().clone(), requires_grad=False)
            seen.add(part.weight)


def _is_adapted(table: Any) -> bool:
    return type(table).__module__.startswith("peft")


def _tables(module: Any) -> list[Any]:
    return [t for t in (module.get_input_embeddings(), module.get_output_embeddings()) if t]


@torch.no_grad()
def _logits(module: Any) -> torch.Tensor:
    return module.eval()(input_ids=torch.arange(1, 9)[None], use_cache=False).logits.float()
