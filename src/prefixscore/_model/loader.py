"""Loading a checkpoint's weights on a device and in a dtype, and starting an engine over them."""

import gc
import logging
import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from prefixscore._engine.drift import Drift, usual_distance
from prefixscore._engine.trie.fans import Stats
from prefixscore._engine.trie.ragged import Tokens
from prefixscore._errors import UsageError, reworded
from prefixscore._model.checkpoint import Checkpoint
from prefixscore._model.kinds import AGENTJEV_BACKBONE, VALUE_HEAD, Kind
from prefixscore._model.options import DType, ModelOptions, default_dtype

if TYPE_CHECKING:
    import torch

    from prefixscore._engine.engine import Engine
    from prefixscore._engine.unpacked.encoder import Encoder

_log = logging.getLogger(__name__)

# The drift, and float16's headroom, are measured on this.
_ORDINARY_TEXT = (
    "The parcel left the warehouse on Monday and was due two days later. By Friday it had still "
    "not come, so the customer wrote to ask where it was. A clerk looked up the order, found that "
    "the address had no house number, and offered either a refund or a second delivery.\n\n"
    "Question: Why was the parcel late?\nAnswer: The address was incomplete."
)
_Loaded = TypeVar("_Loaded")


class Loader:
    owns_weights = True

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        self.checkpoint, self.kind, self.options = checkpoint, Kind(checkpoint), options
        self.notes: list[str] = []
        """What was amiss when it loaded."""
        self._half: DType | None = None
        """What `half` has turned out to mean."""

    @cached_property
    def device(self) -> "torch.device":
        import torch

        name = self.options.device
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        with reworded(
            f"cannot use the device {name!r}: ", RuntimeError, AssertionError, ImportError
        ):
            return torch.empty(0, device=name).device

    @property
    def dtype_name(self) -> DType:
        name = self._asked_dtype
        return (self._half or "float16") if name == "half" else name

    @property
    def dtype(self) -> "torch.dtype":
        """What the weights are loaded in."""
        import torch

        return torch.float32 if self.dtype_name == "int16" else getattr(torch, self.dtype_name)

    @property
    def quantization(self) -> str | None:
        if quantization := self.checkpoint.quantization:
            return quantization.scheme
        return "gguf" if self.checkpoint.source.gguf else None

    def language_model(self) -> Any:
        """The causal model or, of an AgentJev checkpoint, the backbone."""
        return self.with_headroom(self._agentjev if self.kind.agentjev_weights else self._causal)

    def sequence_classifier(self) -> Any:
        from transformers import AutoModelForSequenceClassification as Auto

        # An adapter brings the head that its base model lacks.
        head = "classifier." if self.kind.is_encoder else "score."
        load = partial(self._load_with, partial(Auto.from_pretrained, num_labels=1), head)
        return self.with_headroom(load, lambda whole: whole.base_model)

    def vision_model(self, language: Any) -> Any:
        """The vision tower that `language_model` leaves out, around what that gave."""
        from transformers import AutoModelForImageTextToText as Auto

        from prefixscore._model.adapter import with_adapter
        from prefixscore._model.weights import graft, load_weights, with_one_layer

        checkpoint, settings = self.checkpoint, self._settings
        if quantization := checkpoint.quantization:
            settings |= quantization.options(
                checkpoint.config, self.device, self.dtype, has_room=True
            )
        load = partial(load_weights, Auto.from_pretrained, checkpoint, None, **settings)
        if checkpoint.adapter:  # which may change the tower too, and needs every layer
            return graft(with_adapter(load()[0], checkpoint.adapter), language)
        return graft(with_one_layer(load, settings.get("config", checkpoint.config))[0], language)

    def with_headroom(
        self, load: Callable[[], _Loaded], part: Callable[[_Loaded], Any] = lambda whole: whole
    ) -> _Loaded:
        """What `load` gives in `self.dtype`, which for `half` is settled by trying float16.

        `part` finds the transformers model in it.
        """
        import torch

        from prefixscore._engine.cpu.int16.convert import check_device
        from prefixscore._engine.hf.backbone import Backbone
        from prefixscore._engine.hf.precision import headroom_fault

        if self._asked_dtype == "int16":
            check_device(self.device)
        loaded = load()
        if self._asked_dtype != "half" or self._half:
            return loaded
        with self._running():
            fault = headroom_fault(Backbone(part(loaded).to(self.device)), self._sample())
        self._half = "bfloat16" if fault else "float16"
        if not fault:
            return loaded
        _log.info("%s runs in bfloat16, since in float16 %s.", self.checkpoint.name, fault)
        del loaded  # the two may not fit side by side
        gc.collect()
        torch.cuda.empty_cache()
        return load()

    def start_engine(self, module: Any, stats: Stats) -> tuple["Engine", Drift]:
        from prefixscore._engine.cpu.int16.convert import to_int16
        from prefixscore._engine.cpu.prepack import prepack
        from prefixscore._engine.engine import Engine
        from prefixscore._engine.hf.backbone import Backbone
        from prefixscore._engine.hf.precision import measure_drift

        cache_mb, rounded = self.options.prefix_cache_mb, self._rounds_weights
        with self._running():
            if self.dtype_name == "int16":
                backbone, drift = to_int16(module, self._sample(), self._note)
            else:
                if self.owns_weights and not getattr(module, "is_quantized", False):
                    prepack(module.to(self.device))
                backbone = Backbone(module)
                drift = measure_drift(backbone, self._sample(), weights_rounded=rounded)
            engine = Engine(
                backbone,
                stats,
                share=self.options.sharing != "off",
                compile=self.options.compile,
                may_copy=self.owns_weights,
                budget=self.options.max_batch_tokens,
                cache_bytes=None if cache_mb is None else int(cache_mb * 2**20),
            )
        return engine, drift

    def start_encoder(self, stats: Stats) -> tuple["Encoder", Drift]:
        from prefixscore._engine.cpu.int16.convert import to_int16
        from prefixscore._engine.cpu.prepack import prepack
        from prefixscore._engine.unpacked.encoder import Encoder, head_drift, head_values

        module, sample, owns = self.sequence_classifier(), self._sample(), self.owns_weights
        with self._running():
            if self.dtype_name == "int16":
                exact = head_values(module, sample)
                to_int16(module.base_model, sample, self._note)
                drift = Drift("int16", usual_distance(head_values(module, sample), exact))
            else:
                if owns and not getattr(module, "is_quantized", False):
                    prepack(module.to(self.device).base_model)
                drift = head_drift(module, sample, weights_rounded=self._rounds_weights)
            return Encoder(module, stats, self.options.max_batch_tokens, may_copy=owns), drift

    @property
    def _rounds_weights(self) -> bool:
        import torch

        return self.checkpoint.config.dtype not in (self.dtype, torch.bfloat16)

    @property
    def _asked_dtype(self) -> DType:
        name = self.options.dtype
        return default_dtype(on_gpu=self.device.type == "cuda") if name == "auto" else name

    @property
    def _settings(self) -> dict[str, Any]:
        """The default attention may drop a soft cap, which the plain mode must apply."""
        capped = getattr(self.checkpoint.config.get_text_config(), "attn_logit_softcapping", None)
        return {"dtype": self.dtype, "attn_implementation": "eager" if capped else None}

    def _running(self) -> AbstractContextManager[None]:
        return self.checkpoint.explaining(f"cannot run {self.checkpoint.name} on {self.device}")

    def _sample(self) -> Tokens:
        tokenizer = self.checkpoint.tokenizer
        return tokenizer.with_bos(*tokenizer.encode([_ORDINARY_TEXT]))

    def _causal(self) -> Any:
        from prefixscore._model.weights import WrongWeightsError, empty_other_media

        self.kind.check_causal()
        # A vision-language model has two classes, and an adapter's names fit only one of them.
        failures = []
        for load in self.kind.causal_loaders():
            try:
                module = self._load_with(load)
            except UsageError as error:
                if not isinstance(error.__cause__, WrongWeightsError):
                    raise
                failures.append(str(error))
            else:
                if self.owns_weights:
                    with self.checkpoint.loading("weights"):
                        empty_other_media(module)
                return module
        raise UsageError(failures[0])

    def _agentjev(self) -> Any:
        from safetensors.torch import load_file

        from prefixscore._model.weights import load_body

        with self.checkpoint.loading("weights"):
            config, weights = self.checkpoint.config, load_file(str(self.kind.agentjev_weights))
            module, unused = load_body(config, weights, AGENTJEV_BACKBONE, **self._settings)
        self._note_unused(unused)
        return module

    def _load_with(self, load: Callable[..., Any], may_lack: str | None = None) -> Any:
        from prefixscore._model.adapter import with_adapter
        from prefixscore._model.room import check_room
        from prefixscore._model.weights import load_weights

        checkpoint, adapter, settings = self.checkpoint, self.checkpoint.adapter, self._settings
        lacking = may_lack if adapter else None
        with checkpoint.loading("weights"):
            has_room = check_room(checkpoint, self.device, self.dtype)
            if quantization := checkpoint.quantization:
                quantization.check()
                config = checkpoint.config
                settings |= quantization.options(config, self.device, self.dtype, has_room=has_room)
            module, unused = load_weights(load, checkpoint, lacking, **settings)
        if adapter:
            with checkpoint.loading(f"adapter {adapter.name}"):
                module = with_adapter(module, adapter)
        elsewhere = ("lm_head", VALUE_HEAD) if may_lack else (VALUE_HEAD,)
        self._note_unused([name for name in unused if not any(part in name for part in elsewhere)])
        return module

    def _note_unused(self, names: Collection[str]) -> None:
        from prefixscore._model.weights import some

        name = self.checkpoint.name
        if names:
            self._note(f"{name} has weights that the model does not use: {some(names)}.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            _log.warning("%s", note)


def quiet_libraries() -> None:
    """For processes that are ours: no advice or loading bars from transformers and the Hub."""
    gc.set_threshold(50_000)  # or a quarter of their import goes into searches for garbage
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
