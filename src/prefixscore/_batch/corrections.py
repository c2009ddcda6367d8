"""Where an earlier release gave other numbers, the job that it began cannot be finished by us."""

import json
import re
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

import pyarrow as pa

from prefixscore._batch.manifest import Manifest
from prefixscore._batch.output import OutputFolder
from prefixscore._errors import RowError, UsageError
from prefixscore._inputs.scan import Inputs, RowReader
from prefixscore._model import Model, ModelOptions
from prefixscore._table.run import prepared_rows
from prefixscore._table.task import Task
from prefixscore._text.chat import Chat, Slot
from prefixscore.tasks._score.task import ScoreTask


def in_format_of(stored: Manifest, task: Task[Any]) -> Task[Any]:
    """The task with the columns that the stored job has."""
    is_earlier = stored.format_version < 3 and isinstance(task, ScoreTask)
    return task.for_columns([task.column_prefix + "best_candidate"]) if is_earlier else task


def check_same_rules(
    stored: Manifest, output: OutputFolder, inputs: Inputs, task: Task[Any], options: ModelOptions
) -> None:
    model = Model(options)
    cause = _rounded_logits(stored, model) or _other_model(model)
    reader = RowReader(inputs)
    for part in range(stored.parts):
        if not cause and (then := output.read_part(stored, part)) is not None:
            rows = stored.rows_of(part)
            now, where = reader.read(rows), inputs.describe(rows)
            cause = _misread(then, now, stored, where) or _other_chat(now, model, task)
    if cause:
        raise UsageError(
            f"{output.location} holds an unfinished job {cause}, so new parts would not match. "
            "Finish it with the release that began it, or start afresh with --overwrite"
        )


def _rounded_logits(stored: Manifest, model: Model) -> str | None:
    has_head = stored.task == "decide" and (stored.settings["head"] or model.agentjev_weights)
    unrounded = stored.format_version > 1 or stored.dtype == "float32"
    if unrounded or has_head or stored.task.startswith("samples"):
        return None
    return f"whose logits were rounded to {stored.dtype}. They are now kept in float32"


def _other_model(model: Model) -> str | None:
    if len(model.tokenizer.opening) > 1:
        return "that left out one of the tokenizer's opening tokens"
    if model.source.file("tekken.json"):
        return "that did not tokenise text as tekken.json says"
    if not model.adapter:
        return None
    unadapted: dict[str, Any] = {"model": model.source.name, "revision": model.source.commit}
    unadapted |= {"adapter": None, "adapter_revision": None}
    with suppress(UsageError):  # no job could begin if the base model has no tokenizer
        base = Model(replace(model.options, **unadapted))
        ours, then = model.tokenizer.hf, base.tokenizer.hf
        if (ours.get_vocab(), ours.chat_template) != (then.get_vocab(), then.chat_template):
            return "that ignored the adapter's own tokenizer or chat template"
    saved = model.adapter.file("adapter_config.json")
    targets = json.loads(saved.read_bytes()).get("target_modules") if saved else None
    tied = getattr(model.config, "tie_word_embeddings", False)
    if tied and re.search("embed|lm_head|wte", str(targets)):
        return "that merged the adapter wrongly into tied embeddings"
    return None


def _misread(then: pa.Table, now: pa.Table, stored: Manifest, where: str) -> str | None:
    """A part holds the cells that were read, so no rule of reading need be listed here."""
    columns = list(stored.columns)
    # As text, since NaN never equals itself.
    if repr(then.select(columns).to_pydict()) == repr(now.select(columns).to_pydict()):
        return None
    return f"that read {where} in another encoding or by other rules, or while they were changing"


def _other_chat(table: pa.Table, model: Model, task: Task[Any]) -> str | None:
    template = str(model.tokenizer.hf.chat_template)
    chats = getattr(task, "chat", False)
    if "strftime_now" in template and (chats or task.name in ("decide", "fit")):
        return "whose chat template printed the date of each part"
    if not chats:
        return None
    earlier: Any = copy(model)
    earlier.chat = lambda *_: _GenerationPrompt(model.tokenizer.hf)
    pairs = zip(prepared_rows(task, earlier, table), prepared_rows(task, model, table), strict=True)
    if any(_tokens(then) != _tokens(now) for then, now in pairs):
        return "that put replies elsewhere in the chat template, or ended them otherwise"
    return None


class _GenerationPrompt(Chat):
    """The rule before format version 3."""

    def slot(self, prompt: object, tools: object = None) -> Slot:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            text = self.hf.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:
            raise RowError("chat template failed") from error
        return Slot(text, "")


def _tokens(row: Any) -> object:
    if isinstance(row, RowError):
        return None
    paths = [row.tokens] if hasattr(row, "tokens") else row.fans[0].paths()
    return [path.tobytes() for path in paths]
