"""Typed questions: checking them as users write them, and shaping their answers."""

import json
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from prefixscore._errors import RowError, first_line, reworded
from prefixscore._images.files import ImageFile
from prefixscore._labels.gold import FORMATS, KEYS, LABELS, named, readings, tag_readings
from prefixscore._table.cells import as_python
from prefixscore._text.nested import parse_nested
from prefixscore._text.template import is_media

Answer = dict[str, Any]

MULTI = "multi"
_OPTION = "{option}"
_MOST_CANDIDATES = 255
_GOLD_SUM_TOLERANCE = 0.02  # probabilities are often written to two places


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    type: str
    text: str
    keys: list[str]
    descriptions: list[str]
    has_own_keys: bool = False
    """Whether the user named its options. Otherwise its keys only count them."""
    gold: object = None
    """As it was written; only `gold_readings` reads it."""
    gold_labels: Sequence[str] | None = None
    criteria: Collection[str] = ()
    """The keys of a boolean that the user has described."""

    @property
    def replies(self) -> list[str]:
        """The descriptions as a model with no head reads them. It knows Yes better than TRUE."""
        if self.type != "boolean":
            return self.descriptions
        own = zip(self.keys, self.descriptions, ("Yes", "No"), strict=True)
        return [text if key in self.criteria else usual for key, text, usual in own]

    def parts(self) -> list["Question"]:
        """What the model is asked: for `multi`, a boolean about each option, or else itself."""
        if self.type != MULTI:
            return [self]
        asked = self.text if _OPTION in self.text else f'{self.text}\nDoes "{_OPTION}" apply?'
        texts = (asked.replace(_OPTION, option) for option in self.descriptions)
        keys, descriptions = ["true", "false"], ["TRUE", "FALSE"]
        return [Question(self.id, "boolean", text, keys, descriptions, True) for text in texts]

    def joined(self, distributions: Sequence[Sequence[float]]) -> list[float]:
        """A probability for each key, from the distributions of its `parts`."""
        return [own[0] for own in distributions] if self.type == MULTI else list(*distributions)

    def answer(
        self, probabilities: Sequence[float], thresholds: Sequence[float] | None = None
    ) -> Answer:
        """`thresholds` are for `multi`: the least probability at which each option applies."""
        distribution = dict(zip(self.keys, probabilities, strict=True))
        answer = {"id": self.id, "type": self.type, "distribution": distribution}
        if self.type == MULTI:
            least = zip(self.keys, thresholds or [0.5] * len(self.keys), strict=True)
            return answer | {"values": [key for key, own in least if distribution[key] >= own]}
        best, second, *_ = sorted(range(len(self.keys)), key=lambda index: -probabilities[index])
        if self.type == "boolean":
            return answer | {"probability": probabilities[0], "value": probabilities[0] >= 0.5}
        if self.type == "score":
            expected = sum(level * share for level, share in enumerate(probabilities))
            return answer | {"score": expected, "level": best, "legend": self.descriptions}
        return answer | {
            "value": self.keys[best],
            "description": self.descriptions[best],
            "top_probability": probabilities[best],
            "margin": probabilities[best] - probabilities[second],
        }

    def gold_readings(self) -> dict[str, list[float]]:
        """The gold's distribution under each format that fits. For `multi`, 1 or 0 for each key."""
        with _blaming("bad gold", self.id):
            if self.gold is None:
                raise ValueError("it has no gold")
            if self.type == MULTI:
                return self._tag_readings()
            given = list(self.gold.items()) if isinstance(self.gold, Mapping) else [(self.gold, 1)]
            shares = _checked_shares(given)
            found = [self._readings(value) for value, _ in given]
            if sorted(_as_key(value) for value, _ in given) == sorted(self.keys):
                for own, (value, _) in zip(found, given, strict=True):  # as an answer has them
                    own[KEYS] = [self.keys.index(_as_key(value))]
            if not (names := [name for name in found[0] if all(name in own for own in found)]):
                raise ValueError(f"{self.gold!r:.60} names none of its {len(self.keys)} candidates")
        distributions = {name: [0.0] * len(self.keys) for name in names}
        for name, distribution in distributions.items():
            for own, share in zip(found, shares, strict=True):
                for index in own[name]:
                    distribution[index] += share / len(own[name])
        return distributions

    def _tag_readings(self) -> dict[str, list[float]]:
        if isinstance(gold := as_python(self.gold), Mapping):
            if not all(flag in (0, 1) for flag in gold.values()):
                raise ValueError("an object must hold true or false for each option")
            gold = [name for name, flag in gold.items() if flag]
        if not (found := tag_readings(gold, len(self.keys), self._readings)):
            raise ValueError(f"{gold!r:.60} is not a list of its {len(self.keys)} options")
        if isinstance(self.gold, Mapping) and set(map(_as_key, self.gold)) == set(self.keys):
            found[KEYS] = [self.keys.index(_as_key(name)) for name in gold]  # as an answer has them
        places = range(len(self.keys))
        return {name: [float(n in right) for n in places] for name, right in found.items()}

    def _readings(self, value: object) -> dict[str, list[int]]:
        found = readings(value, self.descriptions, self.gold_labels)
        keyed = named(value, self.keys) if self.has_own_keys else []
        if self.type == "boolean":  # the order of its two candidates is ours, so no format applies
            truth = keyed or found.get("text")
            labelled = {LABELS: found[LABELS]} if LABELS in found else {}
            return labelled | (dict.fromkeys((KEYS, *FORMATS), truth) if truth else {})
        return found | ({KEYS: keyed, "text": keyed} if keyed else {})


def _checked_shares(given: list[tuple[Any, Any]]) -> list[float]:
    for value, share in given:
        if not isinstance(share, Real) or not 0 <= float(share) <= 1:
            raise ValueError(f"the probability of {value!r:.60} is {share!r:.60}, not 0 to 1")
    total = sum(float(share) for _, share in given)
    if not math.isclose(total, 1, abs_tol=_GOLD_SUM_TOLERANCE):
        raise ValueError(f"its probabilities add up to {total:.3g}, not 1")
    return [float(share) / total for _, share in given]


class State(NamedTuple):
    text: str
    """With the marks of its images, so equal texts are equal states."""
    images: Sequence[ImageFile] = ()


def parse_state(state: object) -> str:
    with reworded("bad state: ", ValueError, to=RowError):
        return _render(state, "the state")


def lone_question(text: str, labels: Sequence[str] | None, *, multi: bool) -> dict[str, Any]:
    """The question of `--question`. Each label is its own key; with none, it is a boolean."""
    if labels is None:
        return {"type": "boolean", "question": text}
    labels = [str(label).strip() for label in labels]
    if (twice := _repeated(labels)) is not None:
        raise RowError(f"bad question: the candidate {twice!r:.60} is listed twice")
    options = dict(zip(labels, labels, strict=True))
    return {"type": MULTI if multi else "choice", "question": text, "options": options}


def parse_questions(questions: object) -> list[Question]:
    """Check a list of questions, given as values or written out."""
    if isinstance(questions, str):
        questions = parse_nested(questions, "bad questions") if questions.strip() else None
    questions = as_python(questions)
    if questions is not None and not isinstance(questions, list | tuple):
        raise RowError(f"bad questions: expected a list, not {_kind(questions)}")
    if not questions:
        raise RowError("no questions")
    parsed = [_parse_question(fields, index) for index, fields in enumerate(questions)]
    if (twice := _repeated([question.id for question in parsed])) is not None:
        raise RowError(f"bad question: question {twice!r:.60}: its id is used twice")
    return parsed


def _parse_question(fields: object, index: int) -> Question:
    with _blaming("bad question", str(index)):
        if not isinstance(fields, Mapping):
            raise ValueError(f"expected an object, not {_kind(fields)}")
        fields = {name: as_python(value) for name, value in fields.items() if value is not None}
        name = fields.get("id", index)
        if isinstance(name, bool) or not isinstance(name, str | Integral) or not str(name).strip():
            raise ValueError(f"its id is {_kind(name)}, but must be non-blank text")
        name = _encodable(str(name), "its id")
    with _blaming("bad question", name):
        kind = fields.get("type", "choice")
        candidates = _candidates(kind, fields)
        text = _render(fields.get("question", fields.get("instructions")), "'question'")
        descriptions = [_render(value, f"the description of {k!r:.60}") for k, value in candidates]
        keys = [_encodable(key, "a key") for key, _ in candidates]
        for what, values in (("key", keys), ("description", descriptions)):
            if (twice := _repeated(values)) is not None:
                raise ValueError(f"the {what} {twice!r:.60} is used twice")
    has_own_keys = kind == "boolean" or (kind != "score" and isinstance(fields["options"], Mapping))
    question = Question(name, kind, text, keys, descriptions, has_own_keys, fields.get("gold"))
    if kind != "boolean":
        return question
    described = [_as_key(k) for k, value in fields.get("criteria", {}).items() if value is not None]
    question = replace(question, criteria=described)
    if (twice := _repeated(question.replies)) is not None:
        raise RowError(f"bad question: question {name!r:.60}: {twice!r} describes both answers")
    return question


def _candidates(kind: object, fields: Mapping[str, Any]) -> list[tuple[str, object]]:
    """Each candidate's key and description."""
    if kind == "boolean":
        criteria = fields.get("criteria", {})
        if not isinstance(criteria, Mapping) or set(map(_as_key, criteria)) - {"true", "false"}:
            raise ValueError("'criteria' must be an object with the keys 'true' and 'false'")
        given = {_as_key(key): value for key, value in criteria.items() if value is not None}
        return [(key, given.get(key, key.upper())) for key in ("true", "false")]
    if kind not in ("choice", MULTI, "score"):
        raise ValueError(f"its type is {kind!r:.60}, but must be boolean, choice, multi or score")
    name = "levels" if kind == "score" else "options"
    listed = fields.get(name)
    if isinstance(listed, list | tuple):
        listed = dict(enumerate(listed))
    elif kind == "score" or not isinstance(listed, Mapping):
        wanted = "a list" if kind == "score" else "a list or an object"
        raise ValueError(f"{name!r} is {_kind(listed)}, but a {kind} needs {wanted}")
    if not 2 <= len(listed) <= _MOST_CANDIDATES:
        raise ValueError(f"a {kind} needs 2 to {_MOST_CANDIDATES} {name}, not {len(listed)}")
    described = _level_text if kind == "score" else lambda value: value
    return [(_as_key(key), described(value)) for key, value in listed.items()]


def _level_text(level: object) -> object:
    """A number as text. Parquet turns 1 into 1.0 beside 1.5, which must not change the prompt."""
    level = as_python(level)
    if isinstance(level, bool) or not isinstance(level, int | float) or not math.isfinite(level):
        return level
    return str(int(level) if level == int(level) else level)


def _render(value: object, what: str) -> str:
    """Text as it is; an object or array as canonical JSON."""
    if is_media(value := as_python(value)):
        raise ValueError(f"{what} holds an image or other bytes, not text")
    if isinstance(value, dict | list | tuple):
        try:
            value = json.dumps(
                value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, default=_as_json
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{what} cannot be written as JSON: {first_line(error)}") from None
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{what} is {_kind(value)}, but must be text, an object or an array")
    return _encodable(value, what)


def _encodable(text: str, what: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} holds half of a surrogate pair") from None
    return text


def _blaming(cause: str, name: str) -> AbstractContextManager[None]:
    return reworded(f"{cause}: question {name!r:.60}: ", ValueError, to=RowError)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # dates and decimals


def _as_key(key: object) -> str:
    return str(key).lower() if isinstance(key, bool) else str(key)


def _kind(value: object) -> str:
    if isinstance(value, str):
        return "text" if value.strip() else "blank"
    kinds = {type(None): "missing", bool: "a boolean", dict: "an object", list: "an array"}
    return kinds.get(type(value), "a number" if isinstance(value, Real) else type(value).__name__)


def _repeated(values: Sequence[str]) -> str | None:
    return next((value for value, count in Counter(values).items() if count > 1), None)
