"""How picks compare with their gold, label by label."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from prefixscore._labels.observation import Observation, Offer

_MOST_LABELS, _MOST_QUESTIONS = 4096, 1024

_GROUPINGS: tuple[Callable[[Offer], Offer], ...] = (
    lambda offer: Offer(question=offer.question, question_text=offer.question_text),
    lambda offer: Offer(question=offer.question),
    lambda offer: Offer(),
)


class Confusions:
    """Labels are counted for each question, by the finest grouping in which questions recur."""

    def __init__(self) -> None:
        self._groups = {key: defaultdict[Offer, _Labels](_Labels) for key in _GROUPINGS}
        self.picks = self._most_in_a_row = 0

    def add(self, judged: Sequence[Observation]) -> None:
        """`multi` questions are left out, since no label of theirs is mistaken for another."""
        self.picks += len(judged := [seen for seen in judged if not seen.is_multi])
        self._most_in_a_row = max([self._most_in_a_row, *Counter(s.row for s in judged).values()])
        outcomes = defaultdict[Offer, Counter[tuple[int, int]]](Counter)
        for seen in judged:
            [picked] = seen.picks
            outcomes[seen.offer][picked if seen.right else seen.rights[0], picked] += 1
        for key, groups in list(self._groups.items()):
            for offer, counts in outcomes.items():
                groups[key(offer)].add(offer.labels, counts)
            if len(groups) > max(_MOST_QUESTIONS, self._most_in_a_row):
                del self._groups[key]

    def figures(self, shown: int) -> dict[str, Any]:
        most = max(self.picks / 2, self._most_in_a_row)
        groups = next(groups for groups in self._groups.values() if len(groups) <= most)
        labels, confusions = list[dict[str, Any]](), list[dict[str, Any]]()
        for group, own in sorted(groups.items()):
            labels += [group.asked | label for label in own.labels()]
            confusions += [
                group.asked | {"gold": gold, "picked": picked, "count": count}
                for (gold, picked), count in sorted(own.pairs().items())
                if gold != picked
            ]
        constant = [own.majority_f1() for own in groups.values()]
        kinds = {"texts" if own.texts_recur else "positions" for own in groups.values()}
        return {
            "labels_are": kinds.pop() if len(kinds) == 1 else "both",
            "macro_f1": sum(label["f1"] for label in labels) / len(labels),
            "majority_macro_f1": sum(f1 for f1, _ in constant) / sum(n for _, n in constant),
            "confusions": sorted(confusions, key=lambda one: -one["count"])[:shown],
            "labels": sorted(labels, key=lambda one: one["f1"]),
        }


class _Labels:
    """One question's. They are its candidates' texts or, if those seldom recur, their positions."""

    def __init__(self) -> None:
        self._by_text: Counter[tuple[str, str]] | None = Counter()
        self._by_position: Counter[tuple[int, int]] = Counter()
        self._texts: set[str] = set()
        self._offered = self._longest = 0

    def add(self, texts: Sequence[str], outcomes: Counter[tuple[int, int]]) -> None:
        self._by_position.update(outcomes)
        if self._by_text is None:
            return
        self._texts.update(texts)
        self._offered += len(texts) * outcomes.total()
        self._longest = max(self._longest, len(texts))
        for (gold, picked), count in outcomes.items():
            self._by_text[texts[gold], texts[picked]] += count
        if len(self._texts) > max(_MOST_LABELS, self._longest):
            self._by_text, self._texts = None, set()

    @property
    def texts_recur(self) -> bool:
        """Every row has the same, or a text is offered twice on average."""
        return 0 < len(self._texts) <= max(self._longest, self._offered / 2)

    def pairs(self) -> Counter[tuple[str, str]]:
        """How often each gold label met each picked one."""
        if self._by_text and self.texts_recur:
            return self._by_text
        places = self._by_position.items()
        return Counter({(f"candidate {a}", f"candidate {b}"): n for (a, b), n in places})

    def majority_f1(self) -> tuple[float, int]:
        """The commonest label's F1 if it took every pick, and how many labels are ever gold."""
        golds = [label["gold"] for label in self.labels() if label["gold"]]
        return 2 * max(golds) / (max(golds) + sum(golds)), len(golds)

    def labels(self) -> list[dict[str, Any]]:
        pairs, golds, picks = self.pairs(), Counter[str](), Counter[str]()
        for (gold, picked), count in pairs.items():
            golds[gold] += count
            picks[picked] += count
        return [
            {"label": one, "gold": golds[one], "picked": picks[one], "f1": 2 * pairs[one, one] / n}
            for one, n in sorted((golds + picks).items())
        ]
