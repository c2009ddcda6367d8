"""A model's files, with the config and the tokenizer that they hold. No weights are loaded here."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from prefixscore._errors import UsageError, first_line
from prefixscore._model.formats.gguf import Gguf
from prefixscore._model.formats.quantised import Quantization
from prefixscore._model.options import ModelOptions
from prefixscore._model.source import Source, base_and_adapter, locate
from prefixscore._model.tokenizer_files import load_tokenizer
from prefixscore._text.tokenizer import Tokenizer

_USUAL_WEIGHTS = 1e9
_DAMAGE = ("SafetensorError", "PytorchStreamReader", "cannot reshape array")
_LOADING = threading.RLock()


class Checkpoint:
    def __init__(
        self, options: ModelOptions, tokenizer: Any = None, source: Source | None = None
    ) -> None:
        """`tokenizer` replaces the checkpoint's own, and `source` the one that `options` name."""
        self.name, self.trust_remote_code = options.model, options.trust_remote_code
        source = source or locate(options.model, options.revision, options.gguf_file)
        adapter = locate(options.adapter, options.adapter_revision) if options.adapter else None
        self.source, self.adapter = base_and_adapter(source, adapter)
        self._given_tokenizer = tokenizer

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What decides this model's results, apart from the dtype."""
        return {
            "model": str(self.source),
            "revision": self.source.fingerprint(),
            "adapter": self.adapter.name if self.adapter else None,
            "adapter_revision": self.adapter.fingerprint() if self.adapter else None,
        }

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        source, trust = self.source, self.trust_remote_code
        with self.loading("config"):
            if gguf := self.gguf:
                return gguf.config()
            return AutoConfig.from_pretrained(
                source.name, revision=source.commit, trust_remote_code=trust
            )

    @property
    def gguf(self) -> Gguf | None:
        return Gguf(path) if (path := self.source.gguf_path) else None

    @property
    def quantization(self) -> Quantization | None:
        """None for a GGUF file too, and until the config has loaded."""
        return Quantization.of(self.config) if "config" in vars(self) else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._given_tokenizer is not None:
            # A copy, since the caller's padding or truncation would stay switched on.
            return Tokenizer(copy.deepcopy(self._given_tokenizer))
        trust = self.trust_remote_code
        with self.loading("tokenizer"):
            return Tokenizer(load_tokenizer(self.source, self.adapter, trust_remote_code=trust))

    @property
    def rough_weights(self) -> float:
        """A count from the config alone."""
        with suppress(UsageError, AttributeError, TypeError):
            config = self.config.get_text_config()
            width = config.hidden_size
            return width * (12 * config.num_hidden_layers * width + config.vocab_size)
        return _USUAL_WEIGHTS

    @contextmanager
    def loading(self, part: str) -> Iterator[None]:
        # transformers sets the whole process's default dtype while it builds a model.
        with _LOADING, self.explaining(f"cannot load the {part} of {self.name}"):
            yield

    @contextmanager
    def explaining(self, failure: str) -> Iterator[None]:
        """Turn whatever a library raises into one plain message."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{failure}: {_cause(error, self.quantization)}") from error


def _cause(error: Exception, quantization: Quantization | None) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code from its repository, which --trust-remote-code allows"
    if any(sign in repr(error) for sign in _DAMAGE):
        return f"a file of weights is cut short or damaged ({first_line(error)})"
    cause = first_line(error)
    if isinstance(error, ImportError):  # these name the package further down
        cause = " ".join(str(error.__cause__ or error).split())[:300]
    return f"it is quantised with {quantization.scheme}, and {cause}" if quantization else cause
