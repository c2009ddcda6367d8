"""The scorer as the routes see it: with what they need to size and to describe a request."""

from prefixscore._images.loading import image_token_of
from prefixscore._scorer import Scorer
from prefixscore._text.tokenizer import Tokenizer


class ServedScorer(Scorer):
    _reads_paths = False

    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    @property
    def takes_images(self) -> bool:
        return image_token_of(self._model.checkpoint.config) is not None

    @property
    def notes(self) -> list[str]:
        return self._model.notes
