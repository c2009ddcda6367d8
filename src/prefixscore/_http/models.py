"""The served models: each is a `Scorer` with a thread of its own, loaded on first use."""

import asyncio
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from functools import partial
from typing import Any

from fastapi import HTTPException

from prefixscore._engine.trie.fans import Stats
from prefixscore._errors import RowError, UsageError, first_line
from prefixscore._http.batcher import Batcher, Job
from prefixscore._http.metrics import Metrics
from prefixscore._http.options import Endpoint
from prefixscore._http.scorer import ServedScorer
from prefixscore._http.threads import in_thread
from prefixscore._model import Model, ModelOptions
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks import DecideTask, RerankTask
from prefixscore.tasks._decide.scope import ANY_QUESTION

DEFAULT_ALIAS = "jev-latest"
_ALIASES = re.compile(r"jev-(latest|preview|\d+(\.\d+)*)")  # TypeSafe's clients may pin a version
_LOADING = threading.Lock()  # so that each model sizes its memory from what the others have left


class ServedModel:
    def __init__(
        self, options: ModelOptions, decider: DecideTask, metrics: Metrics, *, is_alone: bool
    ) -> None:
        self.name = options.model
        self.decider = decider
        self.scorer: ServedScorer | None = None
        self._options, self._metrics, self._is_alone = options, metrics, is_alone
        self._thread = ThreadPoolExecutor(1, "prefixscore-model")
        self._loading: Future[Batcher] | None = None
        self._failure: str | None = None
        self._ranks_only = self.is_encoder = False

    def load(self) -> Future[Batcher]:
        """Callers share one attempt. After a failure, the next call tries again."""
        if self._loading is None or (self._loading.done() and self._loading.exception()):
            self._loading = self._thread.submit(self._load)
        return self._loading

    async def answer(self, prepare: Callable[[ServedScorer], list[Job]]) -> tuple[list[Any], Stats]:
        """Tokenise beside the model, then wait for it. Gives each job's answer, and the usage."""
        batcher = await self._loaded()
        outcomes = await batcher.submit(await in_thread(prepare, batcher.scorer))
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

    def check_can_score(self, scorer: ServedScorer) -> None:
        if not scorer.info.gives_log_probs:
            route = "/v2/rerank" if self._ranks_only else "/api/evaluate"
            cause = f"{self.name} has no output layer, so it cannot give log-probabilities"
            raise HTTPException(400, f"model: {cause}; use it with {route}")

    def check_can_chat(self, scorer: ServedScorer, field: str) -> None:
        if not scorer.tokenizer.hf.chat_template:
            raise HTTPException(400, f"{field}: {self.name} has no chat template")

    @property
    def head_name(self) -> str | None:
        """Of the head that answers its decisions, once it is loaded."""
        has_own = self.scorer and not (self.scorer.info.gives_log_probs or self._ranks_only)
        return self.decider.head or ("built-in" if has_own else None)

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
            "images": self.scorer.takes_images,
            "head": self.head_name is not None,
            "baseline": None if self.head_name else self.decider.baseline or "blank",
            "examples": self.decider.known_questions(),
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
                self._ranks_only, self.is_encoder = model.kind.only_ranks, model.kind.is_encoder
                if not self._is_alone and (self.decider.head or model.kind.agentjev_weights):
                    self.decider = DecideTask(
                        head=self.decider.head
                    )  # the prompt is for the others
                task = RerankTask() if self._ranks_only else self.decider
                scorer = ServedScorer(task=task, **asdict(options))
        except Exception as error:
            self._failure = first_line(error)
            raise
        _warm_up(scorer, self.decider.known_questions() or [ANY_QUESTION])
        self.scorer = scorer
        return Batcher(scorer, self._thread, partial(self._metrics.batch_ended, self.name))


class Catalog:
    """Loads the first model at once, or raises `UsageError`."""

    def __init__(self, endpoint: Endpoint, metrics: Metrics) -> None:
        self.options = endpoint.options
        first, *others = endpoint.models
        zero_shot = endpoint.options.zero_shot()
        served = partial(ServedModel, metrics=metrics, is_alone=not others)
        self.models = [served(first, replace(zero_shot, head=endpoint.options.head))]
        self.models += [served(options, zero_shot) for options in others]
        self.models[0].load().result()

    def find(self, name: str | None) -> ServedModel:
        for served in self.models:
            if served.name == name:
                return served
        if not name or _ALIASES.fullmatch(name):
            return self.models[0]
        known = ", ".join(repr(served.name) for served in self.models)
        raise HTTPException(404, f"model: {name!r:.200} is not served; these are: {known}")


def _warm_up(scorer: ServedScorer, questions: list[dict[str, Any]]) -> None:
    with suppress(RowError, UsageError):  # a model that fails on this may still answer others
        scorer([{"state": "Warm.", "questions": questions[:1]}], task=DecideTask())
