"""Where an earlier release gave other numbers, the job that it began cannot be finished by us."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prefixscore._batch.manifest import Manifest
from prefixscore._batch.output import OutputFolder
from prefixscore._errors import UsageError
from prefixscore._inputs.scan import Inputs, RowReader
from prefixscore._model import Model


def check_same_rules(stored: Manifest, output: OutputFolder, inputs: Inputs, model: Model) -> None:
    cause = None
    if stored.format_version < 2:
        cause = _rounded_logits(stored, model) or _misread_text(stored, output, inputs)
    if stored.format_version < 3:
        cause = cause or _other_model(model)
    if cause:
        raise UsageError(
            f"{output.location} holds an unfinished job {cause}, so new parts would not match. "
            "Finish it with the release that began it, or start afresh with --overwrite"
        )


def _rounded_logits(stored: Manifest, model: Model) -> str | None:
    has_head = stored.task == "decide" and (stored.settings["head"] or model.agentjev_weights)
    if stored.dtype == "float32" or has_head or stored.task.startswith("samples"):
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


def _misread_text(stored: Manifest, output: OutputFolder, inputs: Inputs) -> str | None:
    """Version 1 does not say which encoding it read, but its parts hold the text that it got."""
    if not any(scanned.shard.encoding for scanned in inputs.files):
        return None
    reader, columns = RowReader(inputs), list(stored.columns)
    for part in range(stored.parts):
        if (table := output.read_part(stored, part)) is not None:
            rows = stored.rows_of(part)
            then, now = (repr(t.select(columns).to_pydict()) for t in (table, reader.read(rows)))
            if then != now:  # as text, since NaN never equals itself
                return f"that read {inputs.describe(rows)} in another encoding"
    return None
