"""Typed decisions over HTTP, whatever shape a route gives them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from pydantic import SkipValidation

from prefixscore._engine.paths import Stats
from prefixscore._errors import RowError
from prefixscore._http import guards
from prefixscore._http.batcher import Job
from prefixscore._http.models import ServedModel
from prefixscore._http.options import Limits
from prefixscore._model import Model
from prefixscore.tasks._decisions import decide_requests
from prefixscore.tasks._questions import Answer, parse_questions, parse_state

# The task checks these values itself, so that its messages are the same everywhere.
Content = SkipValidation[str | dict[str, Any] | list[Any]]


async def decide(
    served: ServedModel, asked: Mapping[str, tuple[Any, Any]], limits: Limits
) -> tuple[list[list[Answer]], Stats]:
    """Answers for each state and its questions. An error in one begins with its key in `asked`."""

    def prepare(model: Model) -> list[Job]:
        jobs = []
        count = characters = 0
        for place, (given_state, given_questions) in asked.items():
            with _blaming(place):
                state, questions = parse_state(given_state), parse_questions(given_questions)
                texts = [[question.text, *question.descriptions] for question in questions]
                for group in texts:  # without a head, each path lists every option
                    count += len(group) - 1
                    characters += (len(state) + sum(map(len, group))) * (len(group) - 1)
                guards.check_paths("questions", count, characters, limits)
                guards.check_openings(model, [state, *chain.from_iterable(texts)])
                request = served.decider._encode(model, state, questions)
            paths = [path for group in request.paths for path in group]
            jobs.append(Job(decide_requests, request, paths))
        return jobs

    return await served.answer(prepare)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise RowError(f"{place}{error}") from None
