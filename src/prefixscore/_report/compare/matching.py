"""Which of one job's questions and candidates are which of another's, in any order or wording."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import product

from prefixscore._labels.gold import named
from prefixscore._labels.observation import Observation, Offer

Keys = Sequence[Hashable | None]


def paired_questions(
    ours: Sequence[Observation], theirs: Sequence[Observation]
) -> list[tuple[Observation, Observation]]:
    """A row's observations in two jobs. A question that only one of them asked is left out."""
    if any(seen.is_multi for seen in (*ours, *theirs)):  # a set of labels is no match for one
        pairs = _paired([s for s in ours if s.is_multi], [s for s in theirs if s.is_multi])
        ours, theirs = ([s for s in own if not s.is_multi] for own in (ours, theirs))
        return pairs + _paired(ours, theirs)
    return _paired(ours, theirs)


def _paired(
    ours: Sequence[Observation], theirs: Sequence[Observation]
) -> list[tuple[Observation, Observation]]:
    def names(found: Sequence[Observation]) -> list[Keys]:
        ids, texts = [s.offer.question for s in found], [s.offer.question_text for s in found]
        return [list(zip(ids, texts, strict=True)), texts, ids]

    if not (ours and theirs):
        return []
    ids = ours[0].offer.question, theirs[0].offer.question
    if len(ours) == len(theirs) == 1 and (ids[0] == ids[1] or not all(ids)):
        return [(ours[0], theirs[0])]
    if not all(ids):  # `score` asks no question, so it answers the one that has its candidates
        alike = [pair for pair in product(ours, theirs) if _offer_the_same(*pair)]
        return alike if len(alike) == 1 else []
    places = _matched(zip(names(ours), names(theirs), strict=True), {})
    return [(ours[one], theirs[other]) for one, other in sorted(places.items())]


@lru_cache(256)
def named_alike(ours: Offer, theirs: Offer) -> dict[int, int]:
    """For each of our candidates that has one, the place of theirs with that text or key."""

    def names(offer: Offer) -> list[Keys]:
        own_keys = [None if key == str(place) else key for place, key in enumerate(offer.keys)]
        folded = [label.strip().casefold() for label in offer.labels]
        # A candidate of `score` has no key, but its text may be one, or say yes or no.
        keys = [key and key.casefold() for key in own_keys] or folded
        truths = [next(iter(named(key, ("true", "false"))), None) for key in keys]
        return [offer.labels, folded, own_keys, keys, truths]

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


def _offer_the_same(one: Observation, other: Observation) -> bool:
    sizes = {len(seen.offer.labels) for seen in (one, other)}
    return sizes == {len(named_alike(one.offer, other.offer))}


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
