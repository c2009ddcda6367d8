"""A GGUF file, read by transformers, with what its reader leaves out put back or refused."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

# llama.cpp's names for ways of splitting text that transformers' reader takes for GPT-2's.
_AS_GPT2 = {None, "default", "gpt-2", "phi-2", "mpt", "olmo", "jais"}
_WITH_SINGLE_DIGITS = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"}
_SCALING_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
}


class Gguf:
    def __init__(self, path: Path) -> None:
        from transformers.integrations.gguf import read_gguf_metadata

        if not (find_spec("gguf") and find_spec("accelerate")):
            raise ImportError("a GGUF file needs the gguf extra: pip install '.[gguf]'")
        self._path = path
        try:
            self._metadata, self._tensors = read_gguf_metadata(str(path))
        except Exception as error:
            raise ValueError(f"it is no GGUF file, or is cut short or damaged ({error})") from error

    def load(self, from_pretrained: Callable[..., Any], **options: Any) -> Any:
        # In its own folder, since transformers would prefer a tokenizer or an adapter beside it.
        with TemporaryDirectory() as folder:
            (link := Path(folder, self._path.name)).symlink_to(self._path)
            return from_pretrained(folder, gguf_file=str(link), **options)

    def config(self) -> Any:
        from transformers import AutoConfig

        scaling = self._rope_scaling()
        config = self.load(AutoConfig.from_pretrained)
        if scaling:
            # Gemma scales only the layers that see the whole context.
            rope = config.rope_parameters.get("full_attention", config.rope_parameters)
            rope.update(scaling)
        return config

    def tokenizer(self) -> Any:
        from tokenizers import pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        tokenizer = self.load(PreTrainedTokenizerFast.from_pretrained)
        tokenizer.name_or_path, backend = str(self._path), tokenizer.backend_tokenizer
        if getattr(backend.pre_tokenizer, "use_regex", False):
            if (split := self._metadata.get("tokenizer.ggml.pre")) in _WITH_SINGLE_DIGITS:
                digits = pre_tokenizers.Digits(individual_digits=True)
                backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
            elif split not in _AS_GPT2:
                raise ValueError(f"it splits text by the rule {split!r}, which transformers lacks")
        return tokenizer

    def _rope_scaling(self) -> dict[str, Any]:
        """transformers drops this, and the scores would then be wrong with no sign of it."""
        from gguf import GGUFReader

        metadata, architecture = self._metadata, self._metadata["general.architecture"]
        prefix = f"{architecture}.rope.scaling."
        given = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
        tables = [name for name in self._tensors if name.startswith("rope_")]
        if not tables and given.get("type", "none") == "none":
            return {}
        if tables == ["rope_freqs.weight"] and not given:
            # Llama 3's divisor for each frequency, which is what longrope takes.
            divisors = GGUFReader(self._path).tensors[self._tensors.index(*tables)].data.tolist()
            return {
                "rope_type": "longrope",
                "short_factor": divisors,
                "long_factor": divisors,
                "factor": 1.0,
                "original_max_position_embeddings": metadata[f"{architecture}.context_length"],
            }
        if tables or given["type"] not in ("linear", "yarn") or given.keys() - _SCALING_KEYS:
            unread = ", ".join([*tables, *(prefix + name for name in given)])
            raise ValueError(f"transformers would ignore its RoPE scaling ({unread})")
        return {_SCALING_KEYS[name]: value for name, value in given.items()}
