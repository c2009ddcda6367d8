"""A model whose parts load on first use, so that each task pays only for what it needs."""

import copy
import gc
import logging
import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from prefixscore._engine.drift import Drift
from prefixscore._engine.hf.context import context_of
from prefixscore._engine.trie.fans import Fan, Limits, Method, Stats
from prefixscore._engine.trie.ragged import Tokens
from prefixscore._errors import NOT_FINITE, RowError, UsageError, each, first_line
from prefixscore._model.classifier import Classifier, check_classifier, has_classification_head
from prefixscore._model.failures import explained
from prefixscore._model.kinds import find_agentjev_weights, refuse_unless_causal
from prefixscore._model.options import DType, ModelOptions, default_dtype
from prefixscore._model.source import Source, base_and_adapter, locate
from prefixscore._model.tokenizer_files import load_tokenizer
from prefixscore._model.value_head import VALUE_HEAD, find_value_head, load_value_head
from prefixscore._text import rule
from prefixscore._text.chat import Chat
from prefixscore._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from prefixscore._engine.engine import Engine

_log = logging.getLogger(__name__)

# The drift, and float16's headroom, are measured on this.
_ORDINARY_TEXT = (
    "The parcel left the warehouse on Monday and was due two days later. By Friday it had still "
    "not come, so the customer wrote to ask where it was. A clerk looked up the order, found that "
    "the address had no house number, and offered either a refund or a second delivery.\n\n"
    "Question: Why was the parcel late?\nAnswer: The address was incomplete."
)
_USUAL_WEIGHTS = 1e9
_LOADING = threading.RLock()
_Kept = TypeVar("_Kept")


class Model:
    """What a task is given. `encode` and `log_probs` are public, and the rest may change."""

    owns_weights = True
    job_began: datetime | None = None
    """The time that chat templates print, so that all the parts of a job agree."""
    _last_chat: Chat | None = None

    def __init__(self, options: ModelOptions, tokenizer: Any = None) -> None:
        """`tokenizer` is a name, a folder or an object, which replaces the checkpoint's own."""
        if isinstance(tokenizer, str | os.PathLike):
            trust = options.trust_remote_code
            tokenizer = load_tokenizer(locate(os.fspath(tokenizer)), None, trust_remote_code=trust)
        self._given_tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        self.options = options
        self.stats = Stats()
        self.source, self.adapter = self._locate()
        self.running: Engine | None = None
        """The engine that was started last, if any."""
        self.drift = Drift()
        self._half: DType | None = None
        """What `half` has turned out to mean."""
        self.notes: list[str] = []
        """What was amiss when it loaded."""
        self._kept: dict[Hashable, Any] = {}
        self._computed: dict[Hashable, Any] = {}

    def _locate(self) -> tuple[Source, Source | None]:
        options = self.options
        source = locate(options.model, options.revision)
        adapter = locate(options.adapter, options.adapter_revision) if options.adapter else None
        return base_and_adapter(source, adapter)

    def in_use(self) -> AbstractContextManager[None]:
        """Every call that a `Scorer` makes is within this."""
        return nullcontext()

    def __getstate__(self) -> dict[str, Any]:
        # `datasets` keys its cache by the pickle, which would not tell one state of the weights
        # from another.
        if self.running or not self.owns_weights:
            raise TypeError(
                "a Scorer with loaded weights cannot be pickled; make one in each process"
            )
        return vars(self)

    def pinned(self, dtype: Any) -> ModelOptions:
        """Options that load this very model on any worker, even if its Hub branch moves."""
        return replace(
            self.options,
            model=self.source.name,
            revision=self.source.commit,
            adapter=self.adapter.name if self.adapter else None,
            adapter_revision=self.adapter.commit if self.adapter else None,
            dtype=dtype,
        )

    def encode(
        self, rows: Iterable[tuple[str, Sequence[str]] | RowError]
    ) -> Iterator[rule.EncodedRow | RowError]:
        """Tokenise prompts with their candidates, by the scoring rule, or give an error."""
        return rule.encode_for_model(self.tokenizer, each(rule.text_row, rows), self.limits)

    def log_probs(self, rows: Sequence[rule.EncodedRow]) -> list[NDArray[np.float64] | RowError]:
        """Each row's candidates' totals, from its earliest start. One with no tokens has -inf."""
        totals = self.engine.score([row.fan for row in rows]).totals() if rows else np.empty(0)
        results: list[NDArray[np.float64] | RowError] = []
        for row in rows:
            own, totals = np.split(totals, [len(row.fan.branches)])
            spread = np.full(len(row.starts), -np.inf)
            spread[row.starts != rule.NO_START] = own
            sound = np.isfinite(own).all()
            results.append(spread if sound else RowError(f"non-finite score: {NOT_FINITE}"))
        return results

    def chat(self, template: str | None, system: str | None, options: Mapping[str, Any]) -> Chat:
        chat = Chat(self.tokenizer.hf, template, system, dict(options), self.job_began)
        last = self._last_chat  # it has learnt what its template takes
        self._last_chat = chat = last if last and last == chat else chat
        return chat

    @cached_property
    def limits(self) -> Limits:
        """What the config says, until the weights are loaded."""
        with suppress(UsageError):  # a task may need no more than a tokenizer
            return Limits(context_of(self.config.get_text_config()))
        return Limits()

    @property
    def rough_weights(self) -> float:
        """A count from the config alone."""
        with suppress(UsageError, AttributeError, TypeError):
            config = self.config.get_text_config()
            width = config.hidden_size
            return width * (12 * config.num_hidden_layers * width + config.vocab_size)
        return _USUAL_WEIGHTS

    @property
    def method(self) -> Method:
        return self.running.method if self.running else Method()

    def identity(self) -> dict[str, Any]:
        """What decides this model's results, apart from the dtype."""
        return self.keep("identity", self._identity)

    def _identity(self) -> dict[str, Any]:
        return {
            "model": self.source.name,
            "revision": self.source.fingerprint(),
            "adapter": self.adapter.name if self.adapter else None,
            "adapter_revision": self.adapter.fingerprint() if self.adapter else None,
        }

    def keep(self, key: Hashable, load: Callable[[], _Kept]) -> _Kept:
        """What a task loads for this model, loaded once. Tasks hold no state of their own."""
        if key not in self._kept:
            self._kept[key] = load()
        return self._kept[key]

    def memo(self, key: Hashable, empty: Callable[[], _Kept]) -> _Kept:
        """The same for a store of results, which lasts only as long as the weights do."""
        return self._computed.setdefault(key, empty())

    @cached_property
    def agentjev_weights(self) -> Path | None:
        """The file of weights, if this is an AgentJev checkpoint."""
        return find_agentjev_weights(self)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._given_tokenizer is not None:
            # A copy, since the caller's padding or truncation would stay switched on.
            return Tokenizer(copy.deepcopy(self._given_tokenizer))
        trust = self.options.trust_remote_code
        with self.loading("tokenizer"):
            return Tokenizer(load_tokenizer(self.source, self.adapter, trust_remote_code=trust))

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        with self.loading("config"):
            return AutoConfig.from_pretrained(self.source.name, **self._hub_options)

    @cached_property
    def device(self) -> "torch.device":
        import torch

        name = self.options.device
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            return torch.empty(0, device=name).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise UsageError(f"cannot use the device {name!r}: {first_line(error)}") from error

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        name = self._asked_dtype
        return getattr(torch, (self._half or "float16") if name == "half" else name)

    @property
    def _asked_dtype(self) -> DType:
        name = self.options.dtype
        return default_dtype(on_gpu=self.device.type == "cuda") if name == "auto" else name

    def with_headroom(
        self, load: Callable[[], _Kept], part: Callable[[_Kept], Any] = lambda whole: whole
    ) -> _Kept:
        """What `load` gives in `self.dtype`, which for `half` is settled by trying float16.

        `part` finds the transformers model in it.
        """
        import torch

        from prefixscore._engine.hf.backbone import Backbone
        from prefixscore._engine.hf.precision import headroom_fault

        loaded = load()
        if self._asked_dtype != "half" or self._half:
            return loaded
        with self._running():
            fault = headroom_fault(Backbone(part(loaded).to(self.device)), self._sample())
        self._half = "bfloat16" if fault else "float16"
        if not fault:
            return loaded
        _log.info("%s runs in bfloat16, since in float16 %s.", self.options.model, fault)
        del loaded  # the two may not fit side by side
        gc.collect()
        torch.cuda.empty_cache()
        return load()

    @property
    def exact_attention(self) -> str | None:
        """The default attention may drop a soft cap, which the plain mode must apply."""
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        return "eager" if capped else None

    @cached_property
    def engine(self) -> "Engine":
        """The engine, over this model as a causal language model."""
        return self.start_engine(self.with_headroom(self._load_causal))

    @cached_property
    def is_classifier(self) -> bool:
        """Whether it has a classification or value head. If that cannot be run, this raises."""
        try:
            config = self.config
        except UsageError:
            return False  # `check_causal` can say more
        with self.loading("config"):
            if found := has_classification_head(config, self.adapter):
                check_classifier(config, self.options.model, adapted=bool(self.adapter))
        return found or bool(self._value_head)

    @cached_property
    def _value_head(self) -> Path | None:
        if has_classification_head(self.config, self.adapter) or self.agentjev_weights:
            return None
        with self.loading("weights"):
            return (self.adapter and find_value_head(self.adapter)) or find_value_head(self.source)

    @cached_property
    def classifier(self) -> Classifier:
        from transformers import AutoModelForSequenceClassification as Auto

        if self._value_head:
            with self.loading("value head"):
                return Classifier.over(self.engine, load_value_head(self._value_head), self.drift)
        # An adapter brings the head that its base model lacks.
        load = partial(self._load_with, partial(Auto.from_pretrained, num_labels=1), "score.")
        module = self.with_headroom(load, lambda whole: whole.base_model)
        engine = self.start_engine(module.base_model)
        with self.loading("classification head"):
            return Classifier.of(module, engine, self.drift)

    def classified(self, paths: Sequence[Tokens]) -> list[Fan]:
        """The paths as the classification head reads them: up to the last token that is no pad."""
        pad = getattr(self.config.get_text_config(), "pad_token_id", None)
        pad = None if self._value_head else pad  # a value head reads the very last
        ends = (np.flatnonzero(path != pad).max(initial=0) + 1 for path in paths)
        return [Fan.to_last(path[:end]) for path, end in zip(paths, ends, strict=True)]

    def start_engine(self, module: Any) -> "Engine":
        """An engine over a transformers model that the caller has loaded in `self.dtype`."""
        import torch

        from prefixscore._engine.cpu.prepack import prepack
        from prefixscore._engine.engine import Engine
        from prefixscore._engine.hf.backbone import Backbone
        from prefixscore._engine.hf.precision import measure_drift

        cache_mb = self.options.prefix_cache_mb
        rounded = self.config.dtype not in (self.dtype, torch.bfloat16)
        with self._running():
            if self.owns_weights:
                prepack(module.to(self.device))
            backbone = Backbone(module)
            self.drift = measure_drift(backbone, self._sample(), weights_rounded=rounded)
            self.running = Engine(
                backbone,
                self.stats,
                share=self.options.sharing != "off",
                compile=self.options.compile,
                may_copy=self.owns_weights,
                budget=self.options.max_batch_tokens,
                cache_bytes=None if cache_mb is None else int(cache_mb * 2**20),
            )
        self.limits = Limits(backbone.context, backbone.vocabulary, backbone.placeholders)
        return self.running

    def note_unused(self, names: Collection[str]) -> None:
        """Warn of weights in the checkpoint that the model has no place for."""
        from prefixscore._model.weights import some

        if names:
            note = f"{self.options.model} has weights that the model does not use: {some(names)}."
            if note not in self.notes:
                self.notes.append(note)
                _log.warning("%s", note)

    def check_causal(self) -> None:
        """Refuse any other kind of model, without loading weights."""
        self.keep("is causal", partial(refuse_unless_causal, self))

    @contextmanager
    def loading(self, part: str) -> Iterator[None]:
        """Turn whatever a loader raises into one plain message."""
        # transformers sets the whole process's default dtype while it builds a model.
        with _LOADING, self._explained(f"cannot load the {part} of {self.options.model}"):
            yield

    def _running(self) -> AbstractContextManager[None]:
        return self._explained(f"cannot run {self.options.model} on {self.device}")

    def _sample(self) -> Tokens:
        return self.tokenizer.with_bos(self.tokenizer.encode([_ORDINARY_TEXT])[0])

    def _explained(self, failure: str) -> AbstractContextManager[None]:
        return explained(failure, lambda: vars(self).get("config"))

    @property
    def _hub_options(self) -> dict[str, Any]:
        return {"revision": self.source.commit, "trust_remote_code": self.options.trust_remote_code}

    def _load_causal(self) -> Any:
        from prefixscore._model.weights import WrongWeightsError, causal_loaders, empty_other_media

        self.check_causal()
        # A vision-language model has two classes, and an adapter's names fit only one of them.
        failures = []
        for loader in causal_loaders(self.config):
            try:
                module = self._load_with(loader)
            except UsageError as error:
                if not isinstance(error.__cause__, WrongWeightsError):
                    raise
                failures.append(str(error))
            else:
                if self.owns_weights:
                    with self.loading("weights"):
                        empty_other_media(module)
                return module
        raise UsageError(failures[0])

    def _load_with(self, loader: Callable[..., Any], may_lack: str | None = None) -> Any:
        from prefixscore._model.adapter import with_adapter
        from prefixscore._model.weights import load_weights

        options = {"dtype": self.dtype, "attn_implementation": self.exact_attention}
        with self.loading("weights"):
            module, unused = load_weights(
                loader,
                self.source.name,
                self.config,
                may_lack if self.adapter else None,
                **options,
                **self._hub_options,
            )
        if self.adapter:
            with self.loading(f"adapter {self.adapter.name}"):
                module = with_adapter(module, self.adapter)
        elsewhere = ("lm_head", VALUE_HEAD) if may_lack else (VALUE_HEAD,)
        self.note_unused([name for name in unused if not any(part in name for part in elsewhere)])
        return module


def quiet_libraries() -> None:
    """For processes that are ours: no advice or loading bars from transformers and the Hub."""
    gc.set_threshold(50_000)  # or a quarter of their import goes into searches for garbage
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
