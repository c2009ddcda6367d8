"""A model that the caller holds in memory, and may train between our calls.

Its weights can change in ways that leave no trace, so nothing that it computed outlives a call.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers

from prefixscore._engine.trie.fans import Stats
from prefixscore._errors import UsageError
from prefixscore._images.loading import given_processor
from prefixscore._model.checkpoint import Checkpoint
from prefixscore._model.loader import Loader
from prefixscore._model.model import Model
from prefixscore._model.options import ModelOptions
from prefixscore._model.source import Source
from prefixscore._model.tokenizer_files import given_tokenizer
from prefixscore._model.twin import Twin
from prefixscore._options import flag


class BorrowedModel(Model):
    loader: "_TwinLoader"

    def __init__(self, given: Any, tokenizer: Any, options: ModelOptions) -> None:
        self._module = _unwrapped(given)
        if tokenizer is None:
            raise UsageError("a model in memory needs its tokenizer: pass tokenizer=")
        self._check_options(options)
        self.stats, self.options = Stats(), options
        self._processor = given_processor(tokenizer)
        self._given_tokenizer = given_tokenizer(tokenizer, options)
        self._lock, self._lent, self._shape = threading.RLock(), False, self._shape_now()
        self._unloaded = set(vars(self)) | {"_unloaded"}
        self._open(_TwinLoader(self._module, self._given_tokenizer, options))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            if self._lent:
                yield
                return
            self._lent = True
            try:
                self._refresh()
                with torch.autocast(self.device.type, enabled=False):
                    yield
            finally:
                self._lent = False

    def _check_options(self, asked: ModelOptions) -> None:
        for name in ("revision", "gguf_file", "adapter", "prefix_cache_mb"):
            if getattr(asked, name):
                raise UsageError(f"{flag(name)} cannot be used with a model in memory")
        if asked.dtype == "int16":
            raise UsageError("--dtype int16 replaces a model's weights, so give a name or a folder")
        device, dtype = self._module.device, str(self._module.dtype).removeprefix("torch.")
        names = ["auto", dtype, *["half"] * (dtype in ("float16", "bfloat16"))]
        if asked.device not in ("auto", device.type, str(device)) or asked.dtype not in names:
            raise UsageError(f"the model is on {device} in {dtype}; move it yourself, with its .to")

    def _refresh(self) -> None:
        if (shape := self._shape_now()) != self._shape:  # moved, resized, or given an adapter
            for name in vars(self).keys() - self._unloaded:
                delattr(self, name)
            self._shape = shape
            self._open(_TwinLoader(self._module, self._given_tokenizer, self.options))
        self.loader.twin.follow()
        self._computed.clear()

    def _shape_now(self) -> list[object]:
        weights = [(id(p), p.shape, p.dtype, p.device) for p in self._module.parameters()]
        tokenizer = self._given_tokenizer
        return [*self._module.modules(), *weights, len(tokenizer), tokenizer.chat_template]


class _TwinLoader(Loader):
    owns_weights = False

    def __init__(self, module: Any, tokenizer: Any, asked: ModelOptions) -> None:
        name = module.config.name_or_path or type(module).__name__
        dtype: Any = str(module.dtype).removeprefix("torch.")
        device = str(module.device)
        options = replace(asked, model=name, device=device, dtype=dtype, prefix_cache_mb=0)
        checkpoint = Checkpoint(options, tokenizer, _NoFiles(name, None))
        checkpoint.config = copy.deepcopy(module.config)
        checkpoint.config.architectures = [type(module).__name__]
        super().__init__(checkpoint, options)
        self.twin = Twin(module)

    def _load_with(self, load: Callable[..., Any], may_lack: str | None = None) -> Any:
        return self.twin.model


class _NoFiles(Source):
    def file(self, filename: str) -> None:
        return None

    def fingerprint(self) -> str:
        return "in memory"


def _unwrapped(model: Any) -> Any:
    """The transformers model inside PEFT's, `torch.compile`'s or a data-parallel wrapper."""
    while not isinstance(model, transformers.PreTrainedModel):
        inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
        if inner is None and hasattr(model, "get_base_model"):
            if model.active_peft_config.is_prompt_learning:
                raise UsageError("an adapter that adds virtual tokens cannot be scored with")
            inner = model.get_base_model()
        if inner is None:
            kind = type(model).__name__
            raise UsageError(
                f"the model must be a name, a folder or a transformers model, not {kind}"
            )
        model = inner
    return model
