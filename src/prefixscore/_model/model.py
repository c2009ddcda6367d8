"""What a task is given. Its parts load on first use, so that each task pays only for its own."""

import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from prefixscore._engine.drift import Drift
from prefixscore._engine.hf.context import context_of
from prefixscore._engine.trie.fans import Fan, Limits, Method, Stats, branch_counts
from prefixscore._engine.trie.pictures import Picture
from prefixscore._engine.trie.ragged import Tokens
from prefixscore._errors import RowError, UsageError, check_finite, each
from prefixscore._images.album import Album
from prefixscore._images.loading import given_processor, open_album
from prefixscore._model.checkpoint import Checkpoint
from prefixscore._model.classifier import Classifier, load_value_head
from prefixscore._model.loader import Loader
from prefixscore._model.options import ModelOptions
from prefixscore._model.tokenizer_files import given_tokenizer
from prefixscore._text import rule
from prefixscore._text.chat import Chat
from prefixscore._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from prefixscore._engine.choose.sight import Trial
    from prefixscore._engine.engine import Engine
    from prefixscore._engine.unpacked.encoder import Encoder

_Kept = TypeVar("_Kept")


class Model:
    """`encode` and `log_probs` are public, and the rest may change."""

    job_began: datetime | None = None
    """The time that chat templates print, so that all the parts of a job agree."""
    _last_chat: Chat | None = None
    _processor: Any = None
    """One that was given in place of the checkpoint's own."""

    def __init__(self, options: ModelOptions, tokenizer: Any = None) -> None:
        """`tokenizer` is a name, a folder or an object, which replaces the checkpoint's own."""
        self.stats, self._processor = Stats(), given_processor(tokenizer)
        self._open(Loader(Checkpoint(options, given_tokenizer(tokenizer, options)), options))

    def _open(self, loader: Loader) -> None:
        self.loader, self.options, self.notes = loader, loader.options, loader.notes
        self.checkpoint, self.kind = loader.checkpoint, loader.kind
        self.running: Engine | Encoder | None = None
        """The engine that was started last, if any."""
        self.drift = Drift()
        self._kept: dict[Hashable, Any] = {}
        self._computed: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # `datasets` keys its cache by the pickle, which would not tell one state of the weights
        # from another.
        if self.running or not self.loader.owns_weights:
            raise TypeError(
                "a Scorer with loaded weights cannot be pickled; make one in each process"
            )
        return vars(self)

    def in_use(self) -> AbstractContextManager[None]:
        """Every call that a `Scorer` makes is within this."""
        return nullcontext()

    def pinned(self, dtype: Any) -> ModelOptions:
        """Options that load this very model on any worker, even if its Hub branch moves."""
        source, adapter = self.checkpoint.source, self.checkpoint.adapter
        return replace(
            self.options,
            model=source.name,
            revision=source.commit,
            gguf_file=source.gguf,
            adapter=adapter.name if adapter else None,
            adapter_revision=adapter.commit if adapter else None,
            dtype=dtype,
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.tokenizer

    @property
    def album(self) -> Album:
        """It raises `UsageError` if the model takes no images."""
        if self.kind.is_classifier and not self.kind.value_head:
            raise UsageError(f"{self.checkpoint.name} is a classifier, and takes no images here")
        options = self.options.processor_options
        return self.keep(Album, lambda: open_album(self.checkpoint, options, self._processor))

    @property
    def has_met_images(self) -> bool:
        return Album in self._kept

    def encode(
        self, rows: Iterable[tuple[str, Sequence[str]] | RowError]
    ) -> Iterator[rule.EncodedRow | RowError]:
        """Tokenise prompts with their candidates, by the scoring rule, or give an error."""
        return rule.encode_for_model(self.tokenizer, each(rule.text_row, rows), self.limits)

    def log_probs(self, rows: Sequence[rule.EncodedRow]) -> list[NDArray[np.float64] | RowError]:
        """Each row's candidates' totals, from its earliest start. One with no tokens has -inf."""
        return list(each(_by_candidate, rows, self.totals([row.fan for row in rows])))

    def totals(self, fans: Sequence[Fan]) -> list[np.ndarray]:
        """For each fan, the log-probabilities of its branches."""
        totals = self.engine.score(fans).totals() if fans else np.empty(0)
        return np.split(totals, np.cumsum(branch_counts(fans)))[:-1]

    def chat(self, template: str | None, system: str | None, options: Mapping[str, Any]) -> Chat:
        chat = Chat(self.tokenizer.hf, template, system, dict(options), self.job_began)
        last = self._last_chat  # it has learnt what its template takes
        self._last_chat = chat = last if last and last == chat else chat
        return chat

    def keep(self, key: Hashable, load: Callable[[], _Kept]) -> _Kept:
        """What a task loads for this model, loaded once. Tasks hold no state of their own."""
        if key not in self._kept:
            self._kept.setdefault(key, load())  # another thread may have been faster
        return self._kept[key]

    def memo(self, key: Hashable, empty: Callable[[], _Kept]) -> _Kept:
        """The same for a store of results, which lasts only as long as the weights do."""
        return self._computed.setdefault(key, empty())

    @cached_property
    def limits(self) -> Limits:
        """What the config says, until the weights are loaded."""
        with suppress(UsageError):  # a task may need no more than a tokenizer
            return Limits(context_of(self.checkpoint.config.get_text_config()))
        return Limits()

    @property
    def device(self) -> "torch.device":
        return self.loader.device

    @property
    def method(self) -> Method:
        return self.running.method if self.running else Method()

    @cached_property
    def engine(self) -> "Engine":
        return self._start_engine(self.loader.language_model())

    @cached_property
    def classifier(self) -> Classifier:
        if file := self.kind.value_head:
            with self.checkpoint.loading("value head"):
                return Classifier.over(self.engine, load_value_head(file), self.drift)
        module = self.loader.sequence_classifier()
        engine = self._start_engine(module.base_model)
        with self.checkpoint.loading("classification head"):
            return Classifier.of(module, engine, self.drift)

    @cached_property
    def encoder(self) -> "Encoder":
        encoder, self.drift = self.loader.start_encoder(self.stats)
        self.running, self.limits = encoder, encoder.limits
        return encoder

    def classified(self, paths: Sequence[Tokens], pictures: Sequence[Picture] = ()) -> list[Fan]:
        """The paths as the classification head reads them: up to the last token that is no pad."""
        pad = getattr(self.checkpoint.config.get_text_config(), "pad_token_id", None)
        pad = None if self.kind.value_head else pad  # a value head reads the very last
        ends = (np.flatnonzero(path != pad).max(initial=0) + 1 for path in paths)
        return [Fan.to_last(path[:end], pictures) for path, end in zip(paths, ends, strict=True)]

    def _start_engine(self, module: Any) -> "Engine":
        self.running, self.drift = self.loader.start_engine(module, self.stats)
        backbone = self.running.backbone
        self.limits = Limits(backbone.context, backbone.vocabulary, backbone.placeholders)
        self.running.load_vision = partial(_load_vision, weakref.proxy(self), module)
        return self.running


def _load_vision(model: Model, language: Any) -> tuple[Any, "Trial"]:
    from prefixscore._engine.choose.sight import Trial

    trial, whole = Trial(*model.album.trial()), language
    if model.loader.owns_weights:
        with model.checkpoint.loading("vision tower"):
            whole = model.loader.vision_model(language)
    return whole, trial


def _by_candidate(row: rule.EncodedRow, totals: np.ndarray) -> NDArray[np.float64]:
    check_finite(totals)
    spread = np.full(len(row.starts), -np.inf)
    spread[row.starts != rule.NO_START] = totals
    return spread


class _LoadedTokenizer(Model):
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._kept = Tokenizer(tokenizer), {}


def tokenizer_only(tokenizer: Any) -> Model:
    """For the tasks that need no more: from a Hub name, a folder, or a transformers tokenizer."""
    if isinstance(tokenizer, str | os.PathLike):
        return Model(ModelOptions(os.fspath(tokenizer)))
    return _LoadedTokenizer(tokenizer)
