"""Which of one job's questions and candidates are which of another's, in any order or wording."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

from prefixscore._labels.observation import Observation, Offer

Keys = Sequence[Hashable | None]


def paired_questions(
    ours: Sequence[Observation], theirs: Sequence[Observation]
) -> list[tuple[Observation, Observation]]:
    """A row's observations in two jobs. A question that only one of them asked is left out."""

    def names(found: Sequence[Observation]) -> list[Keys]:
        ids, texts = [s.offer.question for s in found], [s.offer.question_text for s in found]
        return [list(zip(ids, texts, strict=True)), texts, ids]

    if len(ours) == len(theirs) == 1 and ours[0].offer.question == theirs[0].offer.question:
        return [(ours[0], theirs[0])]
    places = _matched(zip(names(ours), names(theirs), strict=True), {})
    return [(ours[one], theirs[other]) for one, other in sorted(places.items())]


@lru_cache(256)
def named_alike(ours: Offer, theirs: Offer) -> dict[int, int]:
    """For each of our candidates that has one, the place of theirs with that text or key."""

    def names(offer: Offer) -> list[Keys]:
        own_keys = [None if key == str(place) else key for place, key in enumerate(offer.keys)]
        return [offer.labels, [label.strip().casefold() for label in offer.labels], own_keys]

    return _matched(zip(names(ours), names(theirs), strict=True), {})


def counterparts(one: Observation, other: Observation) -> dict[int, int]:
    """Candidates that were reworded are known by both being the gold, or else by their order."""
    places, sizes = named_alike(one.offer, other.offer), [len(s.offer.labels) for s in (one, other)]
    if len(places) == min(sizes):
        return places
    golds = ([n in seen.rights or None for n in range(max(sizes))] for seen in (one, other))
    clues: list[tuple[Keys, ...]] = [tuple(golds)]
    if sizes[0] == sizes[1]:
        clues.append(([True] * sizes[0],) * 2)
    return _matched(clues, places)


def _matched(clues: Iterable[tuple[Keys, ...]], known: dict[int, int]) -> dict[int, int]:
    """Each clue has a key for our items and for theirs. It pairs those that are left, in order."""
    places = dict(known)
    for ours, theirs in clues:
        taken, free = set(places.values()), defaultdict[Hashable, deque[int]](deque)
        for place, key in enumerate(theirs):
            if place not in taken and key is not None:
                free[key].append(place)
        for place, key in enumerate(ours):
            if place not in places and free[key]:
                places[place] = free[key].popleft()
    return places
