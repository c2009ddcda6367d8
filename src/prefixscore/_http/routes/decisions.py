"""Typed decisions over HTTP, whatever shape a route gives them."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from fastapi import Depends, Request
from pydantic import SkipValidation

from prefixscore._engine.trie.fans import Stats
from prefixscore._errors import RowError, or_raise, reworded
from prefixscore._http import sizes
from prefixscore._http.batcher import Job
from prefixscore._http.models import ServedModel
from prefixscore._http.options import RequestLimits
from prefixscore._http.scorer import ServedScorer
from prefixscore._images.cells import RowImages
from prefixscore._labels.asking.letters import order_count
from prefixscore._table.cells import is_absent
from prefixscore._table.task import Result
from prefixscore.tasks import DecideTask
from prefixscore.tasks._decide.questions import MULTI, Question, parse_questions, parse_state

# The task checks these values itself, so that its messages are the same everywhere.
Content = SkipValidation[str | dict[str, Any] | list[Any]]
_OPTION_FIELDS = ("options", "levels", "criteria", "choices")


class About(NamedTuple):
    """One state and its questions."""

    state: Any
    questions: Any
    images: Sequence[str] = ()
    places: Sequence[str] = ()
    """For each image, the text that stands for it in the state or a question, if any does."""


@dataclass(frozen=True)
class Decided:
    decisions: list[Result]
    """For each state, its `answers` and `warnings`."""
    tokens: Stats
    input_tokens: int
    """With each state counted once. It depends on neither the cache nor the batch."""


def counting_options(limits: RequestLimits) -> Any:
    """A route's dependency, so that it runs before the questions are validated one by one."""

    async def check(request: Request) -> None:
        body, count = await request.json(), 0
        asked = _items(body.get("requests")) or [body]
        sizes.check_count("requests", len(asked), limits)
        for questions in (_items(one.get("questions")) for one in asked if isinstance(one, dict)):
            sizes.check_count("questions", count + 2 * len(questions), limits)  # at the least
            count += sum(map(_option_count, questions))
        sizes.check_count("questions", count, limits)

    return Depends(check)


async def decide(
    served: ServedModel, asked: Mapping[str, About], limits: RequestLimits, **options: Any
) -> Decided:
    """Answer each state's questions. An error begins with the state's key.

    The `options` replace those of the server's task.
    """
    sizes.check_messages("examples", options.get("examples"), limits)
    rows = [*(about._asdict() for about in asked.values()), *options.get("examples", ())]
    sizes.check_images(rows, limits)
    if any(row.get("images") for row in rows):
        options |= limits.of_images
    jobs: dict[str, Job] = {}

    def prepare(scorer: ServedScorer) -> list[Job]:
        states, characters = dict[str, About](), 0
        # With examples, a task writes its questions out, so their size is checked first.
        wording = {name: own for name, own in options.items() if name not in ("examples", "shots")}
        usual, examples = served.decider.for_one_call(None, **wording), options.get("examples", [])
        count = partial(_characters, usual, len(examples), sizes.length_without_images(examples))
        for place, about in asked.items():
            with reworded(place, RowError, to=RowError):
                about = _with_images_placed(about, limits) if about.places else about
                state = "" if about.images and is_absent(about.state) else parse_state(about.state)
                questions = parse_questions(about.questions)
            characters += sum(count(len(state), question) for question in questions)
            sizes.check_characters("questions", characters, limits)
            states[place] = about._replace(state=state)
        for place in sorted(states, key=lambda key: -len(states[key].state)):  # likeliest to fail
            row = states[place]._asdict()
            task = served.decider.for_one_call(row["questions"], row["images"], **options)
            with reworded(place, RowError, to=RowError):
                request = or_raise(*scorer.prepare(task, [row]))
            jobs[place] = Job(served.decider, request, request.fans)
        return [jobs[place] for place in asked]

    decisions, tokens = await served.answer(prepare)
    return Decided(decisions, tokens, sum(job.cost for job in jobs.values()))


def _with_images_placed(about: About, limits: RequestLimits) -> About:
    """With each image's mark wherever its placeholder stands."""
    images = RowImages(**limits.of_images, read=None)
    marks = dict(zip(about.places, map(images.mark_of, about.images), strict=True))
    pattern = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
    uses = itertools.count(1)

    def mark(found: re.Match[str]) -> str:
        if next(uses) > limits.max_request_images:
            raise RowError("too many images: their placeholders pass --max-request-images")
        return marks[found[0]]

    def placed(value: Any) -> Any:
        if isinstance(value, dict):
            return {placed(key): placed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(placed, value))
        return pattern.sub(mark, value) if isinstance(value, str) else value

    for question in about.questions:
        for listed in (question.get(name) for name in _OPTION_FIELDS):
            described = list(listed.values()) if isinstance(listed, dict) else listed
            if placed(described) != described:
                raise RowError("bad question: an option is a reply, so it cannot hold an image")
    questions = [one | {"question": placed(one["question"])} for one in about.questions]
    return about._replace(state=placed(about.state), questions=questions)


def _characters(task: DecideTask, shots: int, solved: int, state: int, question: Question) -> int:
    """About how many all its paths have, found without writing any. `solved` is the examples'."""
    paths, described = len(question.keys), sum(map(len, question.descriptions))
    asked = len(question.text) + len(task.template or "")
    if question.type == MULTI:
        asked += max(question.text.count("{option}"), 1) * described // paths
        paths *= 2 * order_count(2, task.rotations)
    else:
        asked += described * bool(task.list_options or task.letters or task.template)
        paths *= order_count(paths, task.rotations)
    return (state + solved + asked * (1 + shots)) * paths + described


def confidence(kind: str, shares: Sequence[float]) -> float:
    """As TypeSafe defines it: 1 for certainty, and 0 for an answer that says nothing."""
    count = len(shares)
    if kind == "choice":
        return max(0.0, (max(shares) - 1 / count) / (1 - 1 / count))
    mode = shares.index(max(shares))
    spread = sum(share * abs(level - mode) for level, share in enumerate(shares))
    even_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return max(0.0, 1 - spread / even_spread)


def _items(value: object) -> Collection[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _option_count(question: object) -> int:
    fields = question if isinstance(question, dict) else {}
    return max(2, *(len(_items(fields.get(name))) for name in _OPTION_FIELDS))
