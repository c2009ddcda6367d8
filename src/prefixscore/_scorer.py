"""The one class that Python programs, the batch pool and the HTTP endpoint all run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import pyarrow as pa

from prefixscore._engine.paths import Stats
from prefixscore._errors import or_raise
from prefixscore._model import Model, ModelOptions
from prefixscore._model.options import DType, Sharing
from prefixscore._table.run import Overlapped, in_turn, run_table
from prefixscore._table.task import Task
from prefixscore.tasks._decide.answers import decide_requests
from prefixscore.tasks._decide.task import DecideTask
from prefixscore.tasks._score.ranking import Normalize
from prefixscore.tasks._score.results import Scores, score_requests
from prefixscore.tasks._score.task import ScoreTask


class Scorer:
    """A loaded model that scores candidates, computing each shared prefix once.

    `model` is a Hub name or a folder. `task` says what calling the scorer on a table does, by
    default `ScoreTask()`, or `DecideTask()` where there is a head: the folder `head`, or an
    AgentJev checkpoint's own. The other arguments are the command line's flags of the same names.
    A model that cannot be used raises `UsageError`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        task: Task[Any] | None = None,
        head: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        adapter_revision: str | None = None,
        trust_remote_code: bool = False,
        device: str = "auto",
        dtype: DType = "auto",
        sharing: Sharing = "auto",
        max_batch_tokens: int | None = None,
        prefix_cache_mb: float | None = None,
    ) -> None:
        options = ModelOptions(
            model=os.fspath(model),
            revision=revision,
            adapter=os.fspath(adapter) if adapter else None,
            adapter_revision=adapter_revision,
            trust_remote_code=trust_remote_code,
            device=str(device),
            dtype=str(dtype).removeprefix("torch."),  # type: ignore[arg-type]
            sharing=sharing,
            max_batch_tokens=max_batch_tokens,
            prefix_cache_mb=prefix_cache_mb,
        )
        self._model = Model(options)
        self._decider = task if isinstance(task, DecideTask) else DecideTask()
        if head is not None:
            self._decider = replace(self._decider, head=os.fspath(head))
        has_head = head is not None or (task is None and self._model.agentjev_weights)
        if isinstance(task, DecideTask) or (has_head and task is None):
            task = self._decider
        self._task = task or ScoreTask()
        tasks = [self._task, *([self._decider] if has_head and task is not self._decider else [])]
        for needed in tasks:
            needed._check(self._model)
        for needed in tasks:
            needed._load(self._model)
        on_gpu = self._model.running and self._model.device.type == "cuda"
        self._schedule = Overlapped() if on_gpu else in_turn

    @property
    def stats(self) -> Stats:
        """Running totals: `path_tokens`, `computed_tokens` and `cached_tokens`."""
        return self._model.stats

    @property
    def mode(self) -> str | None:
        """Either "shared" or "plain"; None if the task runs no causal model."""
        return self._model.method.mode

    @property
    def mode_reason(self) -> str | None:
        """Why that mode was chosen."""
        return self._model.method.reason

    @property
    def kernel(self) -> str | None:
        """Either "fused" or "tiled" in the shared mode, and else None."""
        return self._model.method.kernel

    def score(
        self,
        prompt: str | Sequence[int] | Sequence[dict[str, str]],
        candidates: Sequence[str] | Sequence[Sequence[int]],
        *,
        token_logprobs: bool = False,
        top_k: int | None = None,
        normalize: Normalize | None = None,
        truncate: Literal["left"] | None = None,
        chat: bool = False,
    ) -> Scores:
        """Score each candidate after `prompt`. A row that cannot be scored raises `RowError`."""
        task = ScoreTask(
            token_logprobs=token_logprobs,
            top_k=top_k,
            normalize=normalize,
            truncate=truncate,
            chat=chat,
        )
        task._load(self._model)
        [scores] = score_requests(self._model, [task._request(self._model, prompt, candidates)])
        return or_raise(scores)

    def decide(
        self, state: str | Mapping[str, Any] | Sequence[Any], questions: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Answer typed questions about `state`, in order. A bad one raises `RowError`."""
        self._decider._load(self._model)
        request = self._decider._request(self._model, state, questions)
        [answers] = decide_requests(self._model, [request])
        return or_raise(answers)

    def __call__(self, table: pa.Table) -> pa.Table:
        """`table` with the task's columns added. A bad row gets an `error` and null results."""
        return run_table(self._task, self._model, table, self._schedule)
