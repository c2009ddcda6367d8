"""The `prefixscore` model for lm-evaluation-harness. Importing this module registers it.

Text is tokenised and truncated as lm-eval's `hf` model does, so that its numbers carry over.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import jinja2
import lm_eval.models  # noqa: F401 (lm-eval skips its own models if ours is registered first)
import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import resolve_max_length
from tqdm import tqdm
from transformers import AutoTokenizer

from prefixscore._engine.trie.fans import Fan
from prefixscore._errors import RunError, UsageError
from prefixscore._model import Model, ModelOptions
from prefixscore._model.source import locate, on_hub
from prefixscore._model.tokenizer_files import load_tokenizer
from prefixscore._text.joins import Joins
from prefixscore._text.tokenizer import Tokenizer

__all__ = ["PrefixScoreLM"]

_Ids = Sequence[int] | np.ndarray
_DTYPE_ALIASES: dict[Any, Any] = {"float": "float32", "half": "float16"}
_MOST_PATH_TOKENS = 1 << 22
_PASSES_PER_CALL = 16


@register_model("prefixscore")
class PrefixScoreLM(TemplateLM):
    """Takes lm-eval's usual `--model_args`, and the keyword arguments of `Scorer`."""

    def __init__(
        self,
        pretrained: str,
        *,
        dtype: Any = "auto",
        revision: str | None = None,
        gguf_file: str | None = None,
        tokenizer: Any = None,
        chat_template_args: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        peft: str | None = None,
        device: str = "auto",
        trust_remote_code: bool = False,
        compile: Any = "auto",
        sharing: Any = "auto",
        max_batch_tokens: int | None = None,
        prefix_cache_mb: float | None = None,
        batch_size: object = None,  # passes have a token budget instead
        max_batch_size: object = None,
        think_end_token: object = None,  # only generated text has one
        **unknown: object,
    ) -> None:
        super().__init__()
        if unknown:
            raise UsageError(f"the prefixscore model has no argument {', '.join(unknown)}")
        if enable_thinking:
            raise UsageError("enable_thinking=True is for generated text; prefixscore only scores")
        self._chat_options = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._chat_options["enable_thinking"] = enable_thinking
        # As for `hf`, the one revision holds for the model, its adapter and its tokenizer.
        self._revision = revision = str(revision or "main")
        self._adapter = locate(peft, on_hub(peft, revision)) if peft else None
        source = locate(pretrained, on_hub(pretrained, revision), gguf_file)
        if tokenizer is None and source.gguf:
            tokenizer = load_tokenizer(source, None, trust_remote_code=False)
            if add_bos_token is not None:
                tokenizer.add_bos_token = add_bos_token
        elif tokenizer is None or isinstance(tokenizer, str):
            named = locate(tokenizer, on_hub(tokenizer, revision)) if tokenizer else source
            opening = {} if add_bos_token is None else {"add_bos_token": add_bos_token}
            tokenizer = AutoTokenizer.from_pretrained(
                named.name, revision=named.commit, trust_remote_code=trust_remote_code, **opening
            )
        self.tokenizer, self._bare = tokenizer, Tokenizer(tokenizer)
        options = ModelOptions(
            model=source.name,
            revision=source.commit,
            gguf_file=source.gguf,
            adapter=peft,
            adapter_revision=self._adapter.commit if self._adapter else None,
            trust_remote_code=trust_remote_code,
            device="auto" if device == "cuda:0" else str(device),  # lm-eval's default, GPU or not
            dtype=_DTYPE_ALIASES.get(dtype, str(dtype).removeprefix("torch.")),
            compile=compile,
            sharing=sharing,
            max_batch_tokens=max_batch_tokens,
            prefix_cache_mb=prefix_cache_mb,
        )
        self._add_bos, self._prefix_token = add_bos_token, prefix_token_id
        self._model = model = Model(options, tokenizer)
        model.kind.check_causal()
        self._engine = model.engine  # lm-eval has its own rule for tokenising, so no task applies
        self.max_length = max_length or resolve_max_length(model.checkpoint.config, tokenizer)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        choices = (self._prefix_token, self.tokenizer.bos_token_id, self.eot_token_id)
        return next(token for token in choices if token is not None)

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """What lm-eval records beside the results."""
        return {
            "model_num_parameters": self._engine.parameters,
            "model_dtype": f"torch.{self._model.loader.dtype_name}",
            "model_revision": self._revision,
            "model_sha": self._model.checkpoint.source.commit or "",
            **({"peft_sha": self._adapter.commit or ""} if self._adapter else {}),
        }

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            opened = string.startswith(self._prefix_text)
            add_special_tokens = not opened and self._add_bos is not False
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {
            "tokenize": False,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
            **self._chat_options,
        }
        try:
            return self.tokenizer.apply_chat_template(chat_history, **options)
        except jinja2.TemplateError:
            logging.getLogger(__name__).warning("Dropping the chat's system messages.")
            spoken = [message for message in chat_history if message["role"] != "system"]
            return self.tokenizer.apply_chat_template(spoken, **options)

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        # Sorted as text, shared prefixes meet before anything is tokenised.
        order = sorted(range(len(requests)), key=lambda index: requests[index].args)
        pairs = (
            pair
            for context, indices in groupby(order, lambda index: requests[index].args[0])
            for pair in self._encode(context, [requests[index].args[1] for index in indices])
        )
        answers = [(0.0, False)] * len(requests)
        scored = zip(order, self._score(pairs), strict=True)
        for index, answer in tqdm(scored, "Scoring", len(order), disable=disable_tqdm, smoothing=0):
            answers[index] = answer
            self.cache_hook.add_partial("loglikelihood", requests[index].args, answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners: list[int] = []

        def windows() -> Iterator[tuple[_Ids, _Ids]]:
            for index, request in enumerate(tqdm(requests, "Scoring", disable=disable_tqdm)):
                tokens = self.tok_encode(request.args[0])
                for window in utils.get_rolling_token_windows(
                    tokens, self.prefix_token_id, self.max_length, context_len=1
                ):
                    owners.append(index)
                    yield utils.make_disjoint_window(window)

        totals = [0.0] * len(requests)
        for position, (log_prob, _) in enumerate(self._score(windows())):
            totals[owners[position]] += log_prob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        tasks = ", ".join(sorted({str(request.task_name) for request in requests}))
        raise UsageError(
            f"{tasks} needs generated text, and prefixscore only scores; "
            "run that with --model hf or --model vllm"
        )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return list(self._score((context, ending) for _, context, ending in requests))

    @cached_property
    def _prefix_text(self) -> str:
        return self.tokenizer.decode(self.prefix_token_id)

    def _encode(self, context: str, endings: list[str]) -> list[tuple[_Ids, _Ids]]:
        """What `TemplateLM.loglikelihood` makes of each pair, tokenising the context only once."""
        if not context:
            prefix = self.prefix_token_id
            encoded = [self.tok_encode(ending, add_special_tokens=False) for ending in endings]
            return [([prefix], ids[1:] if ids[:1] == [prefix] else ids) for ids in encoded]
        stem = context.rstrip()
        own = np.array(self.tok_encode(stem), np.int32)
        joins = Joins(self._bare)
        joins.add(stem, tuple(context[len(stem) :] + ending for ending in endings))
        [(start, fork)] = joins
        alone = np.concatenate([start, fork.alone])
        # Special tokens that come before the text cancel out; any others need the long way.
        if len(stem) > len(self._prefix_text) and np.array_equal(own[-len(alone) :], alone):
            return [(own, tokens[len(fork.alone) :]) for tokens in fork.joined]
        return [self._encode_pair(context, ending) for ending in endings]

    def _score(self, pairs: Iterable[tuple[_Ids, _Ids]]) -> Iterator[tuple[float, bool]]:
        for fans in self._batches(self._path(*pair) for pair in pairs):
            scores = self._engine.score(fans)
            if not np.isfinite(totals := scores.totals()).all():
                raise RunError("the model gave NaN or infinity; try dtype=float32")
            greedy = np.logical_and.reduceat(scores.greedy, scores.offsets[:-1])
            yield from zip(totals.tolist(), greedy.tolist(), strict=True)

    def _path(self, context: _Ids, ending: _Ids) -> Fan:
        if not (len(context) and 0 < len(ending) <= self.max_length):
            raise UsageError(
                f"lm-eval's rule needs a context, and 1 to {self.max_length} tokens after it, but "
                f"{len(ending)} follow {self.tokenizer.decode(context[-20:])!r}"
            )
        tokens = np.concatenate([context, ending], dtype=np.int32)[-(self.max_length + 1) :]
        return Fan.of_path(tokens, len(tokens) - len(ending))

    def _batches(self, fans: Iterable[Fan]) -> Iterator[list[Fan]]:
        """Bounded in memory, and in work, so that the progress bar and the request cache move."""
        most_new = _PASSES_PER_CALL * (self._engine.pass_tokens or 64)
        batch: list[Fan] = []
        held = new = 0
        for fan in fans:
            if held >= _MOST_PATH_TOKENS or new >= most_new:
                yield batch
                batch, held, new = [], 0, 0
            held, new = held + fan.size, new + fan.cost(batch[-1:])
            batch.append(fan)
        if batch:
            yield batch
