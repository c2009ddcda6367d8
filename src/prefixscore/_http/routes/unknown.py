"""For the APIs whose clients may send fields that a server does not know."""

from dataclasses import fields
from difflib import get_close_matches
from itertools import islice
from typing import Any

from fastapi import HTTPException
from pydantic import BaseModel

from prefixscore._table.task import Task

_MOST_FIELDS = 16


def unknown_fields(body: BaseModel, task: type[Task[Any]]) -> list[str]:
    """A warning for each. One that was surely meant to change the result is refused instead."""
    names = list(islice(body.model_extra or (), _MOST_FIELDS + 1))
    if len(names) > _MOST_FIELDS:
        raise HTTPException(400, f"body: it has more than {_MOST_FIELDS} unknown fields")
    for name in names:
        if name in (option.name for option in fields(task)):
            raise HTTPException(400, f"{name}: this option cannot be set in a request")
        if meant := get_close_matches(name[:60], type(body).model_fields, 1, cutoff=0.8):
            raise HTTPException(
                400, f"{name:.60}: there is no such field; did you mean {meant[0]}?"
            )
    return [f"unknown field: {name!r:.60} was ignored" for name in names]
