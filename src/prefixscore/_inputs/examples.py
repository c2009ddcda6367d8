"""Reading the rows of `--examples`, from files of any input format or from Python."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from prefixscore._errors import RowError, UsageError
from prefixscore._inputs.images import folders_of, reading_from, with_folders
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import Inputs, scan_inputs
from prefixscore._labels.asking.task import AskingTask
from prefixscore._table.column_names import find_column, follow
from prefixscore._table.rows import readable_rows
from prefixscore._table.schema import input_columns
from prefixscore._table.task import Row, Task

_Task = TypeVar("_Task", bound=Task[Any])


def with_examples(task: _Task, reading: InputOptions | None = None, *, paths: bool = True) -> _Task:
    """The task with its examples drawn, if it has any. They are read as the input is.

    Unless `paths` are allowed, examples in memory cannot name image files.
    """
    if not (isinstance(task, AskingTask) and task.lacks_examples):
        return task
    if isinstance(task.examples, str | os.PathLike):
        given = reading or InputOptions()
        own = InputOptions(encoding=given.encoding, no_header=given.no_header)
        inputs = _scanned(task, os.fspath(task.examples), replace(own, split=task.examples_split))
        reader = with_folders(task, inputs)
        rows = _in_files(reader, inputs)
    else:
        reader = with_folders(task) if paths else task
        rows = _in_memory(task)
    drawn = reader.with_examples(list(rows))
    # The rows' own images lie elsewhere.
    return drawn if reader is task else reading_from(drawn, folders_of(task))


def _scanned(task: Task[Any], source: str, options: InputOptions) -> Inputs:
    try:
        return scan_inputs(parse_location(source), task, options=options)
    except UsageError as error:
        cause = str(error).replace("--split", "--examples-split")
        raise UsageError(f"--examples: {cause}") from None


def _in_files(task: Task[Any], inputs: Inputs) -> Iterator[tuple[str, Row]]:
    names = input_columns(task)
    rows = (r for table in inputs.tables() for r in readable_rows(table, names, task.max_row_mb))
    for number, row in enumerate(rows):
        file, own = inputs.locate(number)
        place = f"row {own} of {inputs.files[file].file.location}"
        if isinstance(row, RowError):
            raise UsageError(f"--examples: {place}: {row}")
        yield place, row


def _in_memory(task: AskingTask[Any]) -> Iterator[tuple[str, Row]]:
    rows = task.examples
    if not isinstance(rows, list | tuple) or not all(isinstance(row, Mapping) for row in rows):
        raise UsageError("examples takes a path, or a list of dicts")
    if task.examples_split:
        raise UsageError("--examples-split is for files, and these examples are a list")
    for number, row in enumerate(rows):
        found = {name: find_column(name, list(map(str, row))) for name in input_columns(task)}
        for names in task.required_columns():
            if not any(found[name] for name in names):
                raise UsageError(f"--examples: row {number} has no {names[0]!r}")
        yield f"row {number}", {n: follow(row[at[0]], at[1]) for n, at in found.items() if at}
