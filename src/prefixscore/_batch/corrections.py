"""Where an earlier release gave other numbers, the job that it began cannot be finished by us."""

from prefixscore._batch.manifest import Manifest
from prefixscore._batch.output import OutputFolder
from prefixscore._errors import UsageError
from prefixscore._inputs.scan import Inputs, RowReader
from prefixscore._model import Model


def check_same_rules(stored: Manifest, output: OutputFolder, inputs: Inputs, model: Model) -> None:
    if stored.format_version > 1:
        return
    if cause := _rounded_logits(stored, model) or _misread_text(stored, output, inputs):
        raise UsageError(
            f"{output.location} holds an unfinished job {cause}, so new parts would not match. "
            "Finish it with the release that began it, or start afresh with --overwrite"
        )


def _rounded_logits(stored: Manifest, model: Model) -> str | None:
    has_head = stored.task == "decide" and (stored.settings["head"] or model.agentjev_weights)
    if stored.dtype == "float32" or has_head or stored.task.startswith("samples"):
        return None
    return f"whose logits were rounded to {stored.dtype}. They are now kept in float32"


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
