"""The one class that Python programs, the batch pool and the HTTP endpoint all run."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import pyarrow as pa

from prefixscore._engine.paths import Method, Stats
from prefixscore._errors import RowError, or_raise
from prefixscore._model import Model, ModelOptions
from prefixscore._model.options import DType, Sharing
from prefixscore._table.run import run_table
from prefixscore._table.schedules import Overlapped, Schedule, in_turn
from prefixscore._table.task import Prepared, Row, Task
from prefixscore.tasks._decide.answers import decide_requests
from prefixscore.tasks._decide.task import DecideTask
from prefixscore.tasks._rerank.task import RerankTask
from prefixscore.tasks._score.ranking import Normalize
from prefixscore.tasks._score.results import Scores, score_requests
from prefixscore.tasks._score.task import ScoreTask


@dataclass(frozen=True, kw_only=True)
class ModelInfo(Method):
    name: str
    """The Hub name, or the folder's absolute path."""
    revision: str | None
    """The commit on the Hub."""
    device: str
    dtype: str
    context: int | None
    batch_tokens: int
    """The tokens in one pass, or 0 if nothing is shared."""
    gives_log_probs: bool
    """False where no output layer is loaded, as with an AgentJev checkpoint."""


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
        ranks = task is None and self._model.is_classifier
        self._task: Task[Any] = task or (RerankTask() if ranks else ScoreTask())
        tasks = [self._task, *([self._decider] if has_head and task is not self._decider else [])]
        if self._decider.questions is not None:  # `decide` is given its own
            self._decider = replace(self._decider, questions=None)
        for needed in tasks:
            needed.check(self._model)
        for needed in tasks:
            needed.load(self._model)
        on_gpu = self._model.running and self._model.device.type == "cuda"
        self._schedule: Schedule = Overlapped() if on_gpu else in_turn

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
    def info(self) -> ModelInfo:
        """What is loaded, and how it runs."""
        model = self._model
        return ModelInfo(
            **asdict(model.method),
            name=model.source.name,
            revision=model.source.commit,
            device=str(model.device),
            dtype=str(model.dtype).removeprefix("torch."),
            context=model.limits.context,
            batch_tokens=model.running.pass_tokens if model.running else 0,
            gives_log_probs=bool(model.running and model.running.gives_log_probs),
        )

    def score(
        self,
        prompt: str | Sequence[int] | Sequence[Mapping[str, Any]],
        candidates: Sequence[str] | Sequence[Sequence[int]],
        *,
        token_logprobs: bool = False,
        top_logprobs: int | None = None,
        baseline: str | None = None,
        top_k: int | None = None,
        normalize: Normalize | None = None,
        truncate: Literal["left"] | None = None,
        chat: bool = False,
        end_turn: bool = False,
        system: str | None = None,
        chat_options: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> Scores:
        """Score each candidate after `prompt`. A row that cannot be scored raises `RowError`."""
        task = ScoreTask(
            token_logprobs=token_logprobs,
            top_logprobs=top_logprobs,
            baseline=None if baseline is None else "{baseline}",
            top_k=top_k,
            normalize=normalize,
            truncate=truncate,
            chat=chat,
            end_turn=end_turn,
            system=system,
            chat_options=chat_options,
            chat_template=chat_template,
            candidates=candidates,  # type: ignore[arg-type]
        )
        [request] = self.prepare(task, [{"prompt": prompt, "tools": tools, "baseline": baseline}])
        return or_raise(*score_requests(self._model, [or_raise(request)]))

    def decide(
        self, state: str | Mapping[str, Any] | Sequence[Any], questions: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Answer typed questions about `state`, in order. A bad one raises `RowError`."""
        task = self._decider
        [request] = self.prepare(
            task, [{task.state_column: state, task.questions_column: questions}]
        )
        return or_raise(*decide_requests(self._model, [or_raise(request)]))

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> list[float]:
        """Each document's relevance to `query`. The options are those of `RerankTask`."""
        own = self._task if isinstance(self._task, RerankTask) else RerankTask()
        task = replace(own, **options)
        [request] = self.prepare(
            task, [{task.query_column: query, task.documents_column: documents}]
        )
        return or_raise(*task.run(self._model, [or_raise(request)]))["relevance"]

    def __call__(self, table: pa.Table) -> pa.Table:
        """`table` with the task's columns added. A bad row gets an `error` and null results."""
        return run_table(self._task, self._model, table, self._schedule)

    def prepare(self, task: Task[Prepared], rows: Iterable[Row]) -> list[Prepared | RowError]:
        """`task.prepare` on this model, for callers that gather their own batches."""
        task.check(self._model)
        task.load(self._model)
        return list(task.prepare(self._model, rows))

    def run(self, task: Task[Prepared], rows: Sequence[Prepared]) -> Any:
        """`task.run` on this model: one batch of prepared rows, which share their prefixes."""
        return task.run(self._model, rows)
