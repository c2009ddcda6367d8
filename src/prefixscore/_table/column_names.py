"""What a name stands for: a column, or a path into one, such as `choices.text` or `choices[0]`."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from prefixscore._text.nested import parsed_if_possible

Step = str | int

_STEP = r"\.([^.\[\]]+)|\[(-?\d+)\]"


def splits_of(name: str) -> list[tuple[str, list[Step]]]:
    """Each way to read a name as a column and steps into it, longest column first."""
    found: list[tuple[str, list[Step]]] = [(name, [])]
    for start in reversed([mark.start() for mark in re.finditer(r"(?<=.)[.\[]", name)]):
        if re.fullmatch(f"(?:{_STEP})+", name[start:]):
            steps = [key or int(index) for key, index in re.findall(_STEP, name[start:])]
            found.append((name[:start], steps))
    return found


def find_column(name: str, columns: Collection[str]) -> tuple[str, list[Step]] | None:
    """A column's name may differ in case and spacing, if no other does so too."""
    for wanted, steps in splits_of(name):
        if wanted in columns:
            return wanted, steps
        if len(alike := [column for column in columns if loose(column) == loose(wanted)]) == 1:
            return alike[0], steps
    return None


def loose(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def follow(value: Any, steps: Sequence[Step]) -> Any:
    """None where the path leads nowhere. A CSV cell may hold the nested value as text."""
    for step in steps:
        value = parsed_if_possible(value)
        if isinstance(value, Mapping):
            value = value.get(str(step))
        elif isinstance(value, list) and isinstance(step, int):
            value = value[step] if -len(value) <= step < len(value) else None
        elif isinstance(value, list):  # a field of each item
            value = [follow(item, [step]) for item in value]
        else:
            return None
    return value
