"""Finding and loading a model. torch and transformers are imported only once they are needed."""

from prefixscore._model.loader import quiet_libraries
from prefixscore._model.model import Model
from prefixscore._model.options import ModelOptions

__all__ = ["Model", "ModelOptions", "quiet_libraries"]
