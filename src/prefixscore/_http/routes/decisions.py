"""Typed decisions over HTTP, whatever shape a route gives them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import SkipValidation

from prefixscore._engine.paths import Stats
from prefixscore._errors import RowError, or_raise
from prefixscore._http import guards
from prefixscore._http.batcher import Job
from prefixscore._http.models import ServedModel
from prefixscore._http.options import Limits
from prefixscore._scorer import Scorer
from prefixscore.tasks._decide.questions import Answer, parse_questions, parse_state

# The task checks these values itself, so that its messages are the same everywhere.
Content = SkipValidation[str | dict[str, Any] | list[Any]]


async def decide(
    served: ServedModel, asked: Mapping[str, tuple[Any, Any]], limits: Limits
) -> tuple[list[list[Answer]], Stats, list[list[str]]]:
    """Each state's answers, the usage, and each state's warnings. An error begins with its key."""

    def prepare(scorer: Scorer) -> list[Job]:
        jobs = []
        count = characters = 0
        for place, (given_state, given_questions) in asked.items():
            with _blaming(place):
                state, questions = parse_state(given_state), parse_questions(given_questions)
                for question in questions:
                    options, described = len(question.keys), sum(map(len, question.descriptions))
                    listed = described if served.decider.list_options else 0
                    count += options
                    characters += (len(state) + len(question.text) + listed) * options + described
                guards.check_paths("questions", count, characters, limits)
                row = {"state": state, "questions": given_questions}
                request = or_raise(*scorer.prepare(served.decider, [row]))
            jobs.append(Job(served.decider, request, request.fans))
        return jobs

    decisions, usage = await served.answer(prepare)
    return [made.answers for made in decisions], usage, [made.warnings for made in decisions]


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise RowError(f"{place}{error}") from None
