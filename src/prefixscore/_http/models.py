"""The served models: each is a `Scorer` with a thread of its own, loaded on first use."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from functools import partial
from typing import Any

from fastapi import HTTPException

from prefixscore._engine.paths import Stats
from prefixscore._errors import RowError, UsageError, first_line
from prefixscore._http.batcher import Batcher, Job
from prefixscore._http.metrics import Metrics
from prefixscore._http.options import Endpoint
from prefixscore._http.tasks import ServedDecisions, ServedScorer
from prefixscore._model import Model, ModelOptions
from prefixscore._scorer import Scorer
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks import DecideTask, RerankTask

DEFAULT_ALIAS = "jev-latest"
_LOADING = threading.Lock()  # transformers changes global state while it loads


class ServedModel:
    def __init__(self, options: ModelOptions, decider: ServedDecisions, metrics: Metrics) -> None:
        self.name = options.model
        self.decider = decider
        self.scorer: ServedScorer | None = None
        self._options, self._metrics = options, metrics
        self._thread = ThreadPoolExecutor(1, "prefixscore-model")
        self._loading: Future[Batcher] | None = None
        self._failure: str | None = None
        self._ranks_only = False

    def load(self) -> Future[Batcher]:
        """Callers share one attempt. After a failure, the next call tries again."""
        if self._loading is None or (self._loading.done() and self._loading.exception()):
            self._loading = self._thread.submit(self._load)
        return self._loading

    async def answer(self, prepare: Callable[[Scorer], list[Job]]) -> tuple[list[Any], Stats]:
        """Tokenise beside the model, then wait for it. Gives each job's answer, and the usage."""
        batcher = await self._loaded()
        outcomes = await batcher.submit(await asyncio.to_thread(prepare, batcher.scorer))
        for outcome in outcomes:
            if isinstance(outcome.value, Exception):
                raise outcome.value
        usage = map(sum, zip(*(astuple(outcome.tokens) for outcome in outcomes), strict=True))
        return [outcome.value for outcome in outcomes], Stats(*usage)

    async def tokenizer(self) -> Tokenizer:
        return (await self._loaded()).scorer.tokenizer

    async def _loaded(self) -> Batcher:
        try:
            return await asyncio.shield(asyncio.wrap_future(self.load()))
        except Exception as error:
            message = f"the model {self.name!r} failed to load: {first_line(error)}"
            raise HTTPException(503, message) from None

    def describe(self) -> dict[str, Any]:
        if self.scorer is None:
            status = "failed" if self._failure else "loading" if self._loading else "not loaded"
            return {"name": self.name, "status": status, "error": self._failure}
        info = self.scorer.info
        return {
            "name": self.name,
            "status": "ready",
            "scores": info.gives_log_probs,
            "decides": not self._ranks_only,
            "head": self.decider.head is not None or not (info.gives_log_probs or self._ranks_only),
            "context": info.context,
            "mode": info.mode,
            "kernel": info.kernel,
            "compiled": info.compiled,
            "warnings": [*filter(None, [info.fallback]), *self.scorer.notes],
            "device": info.device,
            "dtype": info.dtype,
            "totals": asdict(self.scorer.stats),
        }

    def _load(self) -> Batcher:
        self._failure = None
        try:
            with _LOADING:
                model, options = Model(self._options), self._options
                if options.compile == "auto" and model.device.type == "cuda":
                    options = replace(options, compile="on")  # now, while no request waits
                self._ranks_only = model.is_classifier
                task = RerankTask() if self._ranks_only else self.decider
                scorer = ServedScorer(task=task, **asdict(options))
        except Exception as error:
            self._failure = first_line(error)
            raise
        _warm_up(scorer)
        self.scorer = scorer
        return Batcher(scorer, self._thread, partial(self._metrics.batch_ended, self.name))


class Catalog:
    """Loads the first model at once, or raises `UsageError`."""

    def __init__(self, endpoint: Endpoint, metrics: Metrics) -> None:
        first, *others = endpoint.models
        zero_shot = ServedDecisions(list_options=endpoint.options.list_options)
        self.models = [ServedModel(first, replace(zero_shot, head=endpoint.options.head), metrics)]
        self.models += [ServedModel(options, zero_shot, metrics) for options in others]
        self.models[0].load().result()

    def find(self, name: str | None) -> ServedModel:
        for served in self.models:
            if served.name == name:
                return served
        if not name or name == DEFAULT_ALIAS:
            return self.models[0]
        known = ", ".join(repr(served.name) for served in self.models)
        raise HTTPException(404, f"model: {name!r:.200} is not served; these are: {known}")


def _warm_up(scorer: Scorer) -> None:
    with suppress(RowError, UsageError):  # a model that fails on this may still answer others
        row = {"state": "Warm.", "questions": [{"type": "boolean", "question": "Ready?"}]}
        scorer([row], task=DecideTask())
