"""What the routes' request bodies have in common."""

from dataclasses import fields
from difflib import get_close_matches
from itertools import islice
from typing import Annotated, Any, Literal

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field

from prefixscore._table.task import Task

_MOST_UNKNOWN_FIELDS = 16

Images = Annotated[list[str] | None, Field(description="data: URLs, shown before the text.")]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Body(Strict):
    model: str | None = None


class Asking(BaseModel):
    """The fields that /api/score and /api/evaluate share for how a question is asked."""

    examples: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)] | None = None
    shots: Annotated[int, Field(ge=1)] | None = None
    letters: bool | None = None
    rotations: Annotated[int, Field(ge=1)] | Literal["all"] | None = None


class Lenient(BaseModel):
    """For the APIs whose clients may send fields that a server does not know."""

    model_config = ConfigDict(strict=True, extra="allow")

    def unknown_fields(self, task: type[Task[Any]]) -> list[str]:
        """A warning for each. One that was surely meant to change the result is refused instead.

        A seed is only warned of, since clients send one for sampling tokens, which is never done.
        """
        names = list(islice(self.model_extra or (), _MOST_UNKNOWN_FIELDS + 1))
        if len(names) > _MOST_UNKNOWN_FIELDS:
            raise HTTPException(400, f"body: it has more than {len(names) - 1} unknown fields")
        for name in names:
            if meant := get_close_matches(name[:60], type(self).model_fields, 1, cutoff=0.8):
                raise HTTPException(
                    400, f"{name:.60}: there is no such field; did you mean {meant[0]}?"
                )
            if name != "seed" and name in (option.name for option in fields(task)):
                raise HTTPException(400, f"{name}: this option cannot be set in a request")
        return [f"unknown field: {name!r:.60} was ignored" for name in names]


def example(**body: Any) -> ConfigDict:
    """A body's `model_config`, which shows this request in the OpenAPI schema."""
    return ConfigDict(json_schema_extra={"examples": [body]})
