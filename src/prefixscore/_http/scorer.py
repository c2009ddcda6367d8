"""The scorer as the routes see it: with what they need to size and to describe a request."""

from prefixscore._scorer import Scorer
from prefixscore._text.tokenizer import Tokenizer


class ServedScorer(Scorer):
    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    @property
    def notes(self) -> list[str]:
        return self._model.notes
