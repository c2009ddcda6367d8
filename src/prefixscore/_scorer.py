"""The one class that Python programs, the batch pool and the HTTP endpoint all run."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import pyarrow as pa

from prefixscore._engine.trie.fans import Compile, Method, Stats
from prefixscore._errors import RowError, or_raise
from prefixscore._inputs.examples import with_examples
from prefixscore._inputs.images import ANYWHERE, with_folders
from prefixscore._model import Model, ModelOptions
from prefixscore._model.options import DType, Sharing
from prefixscore._table.batches import with_results
from prefixscore._table.image_task import IMAGES
from prefixscore._table.results import as_rows
from prefixscore._table.run import run_table
from prefixscore._table.schedules import Overlapped, Schedule, in_turn
from prefixscore._table.task import Prepared, Result, Row, Task
from prefixscore.tasks._decide.task import DecideTask
from prefixscore.tasks._rerank.task import RerankTask
from prefixscore.tasks._score.ranking import Normalize
from prefixscore.tasks._score.results import Scores, scores_of
from prefixscore.tasks._score.task import ScoreTask, lone_row_options

if TYPE_CHECKING:
    import torch

_Table = TypeVar("_Table")


@dataclass(frozen=True, kw_only=True)
class ModelInfo(Method):
    name: str
    """The Hub name, or the folder's absolute path."""
    revision: str | None
    """The commit on the Hub."""
    device: str
    dtype: str
    quantization: str | None
    """The scheme in which the checkpoint's weights are stored."""
    parameters: int
    """Those that are loaded."""
    context: int | None
    batch_tokens: int
    """The tokens in one pass, or 0 if nothing is shared."""
    gives_log_probs: bool
    """False where no output layer is loaded, as with an AgentJev checkpoint."""


class Scorer:
    """A loaded model that scores candidates, computing each shared prefix once.

    `model` is a Hub name, a folder, a GGUF file, or a transformers model in memory with its
    `tokenizer`. `task` says what calling the scorer on a table does, by default `ScoreTask()`, or
    `DecideTask()` where there is a head: the folder `head`, or an AgentJev checkpoint's own. The
    other arguments are the command line's flags of the same names.
    A model that cannot be used raises `UsageError`.
    """

    _reads_paths = True
    """Whether a row may name an image's file."""

    def __init__(
        self,
        model: "str | os.PathLike[str] | torch.nn.Module",
        *,
        tokenizer: Any = None,
        task: Task[Any] | None = None,
        head: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        gguf_file: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        adapter_revision: str | None = None,
        trust_remote_code: bool = False,
        device: str = "auto",
        dtype: DType = "auto",
        compile: Compile = "auto",
        sharing: Sharing = "auto",
        max_batch_tokens: int | None = None,
        prefix_cache_mb: float | None = None,
        processor_options: Mapping[str, Any] | None = None,
    ) -> None:
        options = ModelOptions(
            model=os.fspath(model) if isinstance(model, str | os.PathLike) else "",
            revision=revision,
            gguf_file=gguf_file,
            adapter=os.fspath(adapter) if adapter else None,
            adapter_revision=adapter_revision,
            trust_remote_code=trust_remote_code,
            device=str(device),
            dtype=str(dtype).removeprefix("torch."),  # type: ignore[arg-type]
            compile=compile,
            sharing=sharing,
            max_batch_tokens=max_batch_tokens,
            prefix_cache_mb=prefix_cache_mb,
            processor_options=processor_options,
        )
        if isinstance(model, str | os.PathLike):
            self._model = Model(options, tokenizer)
        else:
            from prefixscore._model.borrowed import BorrowedModel

            self._model = BorrowedModel(model, tokenizer, options)
        task = task and with_examples(task)
        self._decider = task if isinstance(task, DecideTask) else DecideTask()
        if head is not None:
            self._decider = replace(self._decider, head=os.fspath(head))
        has_head = head is not None or (task is None and self._model.kind.agentjev_weights)
        if isinstance(task, DecideTask) or (has_head and task is None):
            task = self._decider
        ranks = task is None and self._model.kind.only_ranks
        self._task: Task[Any] = task or (RerankTask() if ranks else ScoreTask())
        tasks = [self._task, *([self._decider] if has_head and task is not self._decider else [])]
        self._decider = self._decider.for_any_questions()  # `decide` is given its own
        with self._model.in_use():
            for needed in tasks:
                needed.check(self._model)
            for needed in tasks:
                needed.load(self._model)
        on_gpu = self._model.running and self._model.device.type == "cuda"
        self._schedule: Schedule = Overlapped() if on_gpu else in_turn

    @property
    def stats(self) -> Stats:
        """Running totals: `path_tokens`, `computed_tokens`, `cached_tokens`, `encoded_images`."""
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
            name=str(model.checkpoint.source),
            revision=model.checkpoint.source.commit,
            device=str(model.device),
            dtype=model.loader.dtype_name,
            quantization=model.loader.quantization,
            parameters=model.running.parameters if model.running else 0,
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
        examples: Sequence[Row] | None = None,
        shots: int | None = None,
        letters: bool = False,
        rotations: int | str | None = None,
        top_k: int | None = None,
        normalize: Normalize | None = None,
        truncate: Literal["left"] | None = None,
        chat: bool = False,
        end_turn: bool = False,
        system: str | None = None,
        chat_options: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        images: Any = None,
        image_root: str | os.PathLike[str] | None = None,
        max_images: int = ScoreTask.max_images,
        max_megapixels: float = ScoreTask.max_megapixels,
    ) -> Scores:
        """Score each candidate after `prompt`. A row that cannot be scored raises `RowError`.

        Each of the `examples` has a `prompt`, its `gold` as text, and `candidates` if they differ.
        `images` come before the prompt's text: bytes, PIL images, paths or `data:` URLs.
        """
        images = _listed(images)
        task = ScoreTask(
            **lone_row_options(baseline, examples, candidates, images),
            image_root=_root_for(images, image_root),
            max_images=max_images,
            max_megapixels=max_megapixels,
            shots=shots,
            letters=letters,
            rotations=rotations,
            token_logprobs=token_logprobs,
            top_logprobs=top_logprobs,
            top_k=top_k,
            normalize=normalize,
            truncate=truncate,
            chat=chat,
            end_turn=end_turn,
            system=system,
            chat_options=chat_options,
            chat_template=chat_template,
        )
        if isinstance(candidates, str):  # in a row, it would be read as a list written out
            raise RowError("bad candidates: expected a list, not str")
        row = {"prompt": prompt, "candidates": candidates, "tools": tools, "baseline": baseline}
        return scores_of(self._one(task, row | {IMAGES: images}, warn=False))

    def decide(
        self,
        state: str | Mapping[str, Any] | Sequence[Any] | None,
        questions: Sequence[Mapping[str, Any]],
        *,
        images: Any = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Answer typed questions about `state`, in order. A bad one raises `RowError`.

        The options are those of `DecideTask`. Each of the `examples` has a `state` and its `gold`.
        `images` are as in `score`, and with them the state may be None.
        """
        if images := _listed(images):
            options["image_root"] = _root_for(
                images, options.get("image_root", self._decider.image_root)
            )
        task = self._decider.for_one_call(questions, images, **options)
        row = {task.state_column: state, task.questions_column: questions, IMAGES: images}
        return self._one(task, row, warn=True)["answers"]

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> list[float]:
        """Each document's relevance to `query`. The options are those of `RerankTask`."""
        own = self._task if isinstance(self._task, RerankTask) else RerankTask()
        task = replace(own, **options)
        row = {task.query_column: query, task.documents_column: documents}
        return self._one(task, row, warn=True)["relevance"]

    @overload
    def __call__(
        self, table: Mapping[str, Any], *, task: Task[Any] | None = None
    ) -> dict[str, Any]: ...
    @overload
    def __call__(
        self, table: Sequence[Row], *, task: Task[Any] | None = None
    ) -> list[dict[str, Any]]: ...
    @overload
    def __call__(self, table: _Table, *, task: Task[Any] | None = None) -> _Table: ...
    def __call__(self, table: Any, *, task: Task[Any] | None = None) -> Any:
        """`table` with the task's columns added. A bad row gets an `error` and null results.

        It is an Arrow table, a pandas frame, a dict of columns or a list of rows, and the same kind
        comes back. `task` replaces the scorer's own for this call.
        """
        if isinstance(task, DecideTask) and task.head is None:
            task = replace(task, head=self._decider.head)
        chosen = with_examples(task) if task else self._task

        def run(rows: pa.Table) -> pa.Table:
            with self._model.in_use():
                if task or not self._model.loader.owns_weights:
                    self._ready(chosen.for_columns(rows.column_names))
                return run_table(with_folders(chosen), self._model, rows, self._schedule)

        return with_results(table, chosen, run)

    def prepare(self, task: Task[Prepared], rows: Iterable[Row]) -> list[Prepared | RowError]:
        """`task.prepare` on this model, for callers that gather their own batches."""
        with self._model.in_use():
            self._ready(task)
            task = with_examples(task, paths=self._reads_paths)
            task = with_folders(task) if self._reads_paths else task
            return list(task.prepare(self._model, rows))

    def run(self, task: Task[Prepared], rows: Sequence[Prepared]) -> Any:
        """`task.run` on this model: one batch of prepared rows, which share their prefixes."""
        with self._model.in_use():
            results = task.run(self._model, rows)
            return results if isinstance(results, pa.Table) else list(results)

    def _ready(self, task: Task[Any]) -> None:
        task.check(self._model)
        task.load(self._model)

    def _one(self, task: Task[Any], row: Row, *, warn: bool) -> Result:
        """With `warn`, the warnings that running the row adds, its close calls, are Python's."""
        with self._model.in_use():
            request = or_raise(*self.prepare(task, [row]))
            result = or_raise(*as_rows(self.run(task, [request])))
        for text in result["warnings"][len(request.warnings) :] if warn else ():
            warnings.warn(text, stacklevel=3)
        return result


def _listed(images: Any) -> list[Any]:
    if isinstance(images, list | tuple):
        return list(images)
    return [] if images is None else [images]


def _root_for(images: list[Any], root: Any) -> Any:
    """A path in the caller's own code is no untrusted cell, so it may lead anywhere."""
    return ANYWHERE if images and root is None else root
