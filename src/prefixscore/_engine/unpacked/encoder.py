"""An encoder with a one-label head. Its tokens see the later ones, so no prefix can be shared."""

import inspect
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.cpu.allocator import keep_freed_memory
from prefixscore._engine.cpu.lanes import open_lanes
from prefixscore._engine.device.memory import Budget, plan_memory
from prefixscore._engine.device.transfers import download, upload, without_cudnn_attention
from prefixscore._engine.device.widening import HALF, InFloat32
from prefixscore._engine.drift import Drift, usual_distance
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.hf.precision import readable, usual_drift
from prefixscore._engine.trie.fans import Limits, Method, Stats
from prefixscore._engine.trie.pairs import Pair
from prefixscore._engine.trie.ragged import Tokens
from prefixscore._engine.unpacked.plain import in_padded_batches
from prefixscore._engine.unpacked.plan import Costs, padded
from prefixscore._errors import first_line

_log = logging.getLogger(__name__)
_FEWEST_IN_A_LANE, _MOST_IN_A_LANE = 256, 4096  # tokens


class Encoder:
    """Runs the model's own forward on padded batches. Threads take turns."""

    gives_log_probs = False
    method = Method(
        "plain",
        "padded batches, since each token of an encoder sees the later ones",
        eager_reason="only the layers of a forest can be",
    )

    def __init__(self, module: Any, stats: Stats, budget: int | None, *, may_copy: bool) -> None:
        self._whole, self._stats, self._lock = Backbone(module), stats, threading.Lock()
        self._body = body = Backbone(module.base_model)
        self._takes_types = "token_type_ids" in inspect.signature(module.forward).parameters
        if on_cpu := body.device.type == "cpu":
            keep_freed_memory(256 << 20)
        plan = plan_memory(
            body.device,
            1,
            body.activation_bytes,
            usual_tokens=1024 if on_cpu else 32768,
            pass_tokens=budget,
            cache_bytes=0,
        )
        self._budget, self._costs = Budget(plan.pass_tokens), Costs(40 if on_cpu else 2048)
        self._skip_unread_tokens()
        self._lanes = open_lanes(self._whole) if may_copy else None

    @cached_property
    def parameters(self) -> int:
        return sum(weight.numel() for weight in self._whole.model.parameters())

    @property
    def pass_tokens(self) -> int:
        return self._budget.ceiling

    @property
    def limits(self) -> Limits:
        """RoBERTa and its kin count their positions from the one after the padding's."""
        table = getattr(getattr(self._body.model, "embeddings", None), "position_embeddings", None)
        pad, context = getattr(table, "padding_idx", None), self._body.context
        return Limits(context and context - (0 if pad is None else pad + 1), self._body.vocabulary)

    def __call__(self, pairs: Sequence[Pair]) -> np.ndarray:
        """The head's value for each. One that overflows float16 is computed again in float32."""
        values = self._values(pairs)
        spoiled = np.flatnonzero(~np.isfinite(values))
        if len(spoiled) and self._body.dtype == torch.float16:
            try:
                values[spoiled] = self._values([pairs[place] for place in spoiled], InFloat32())
            except Exception as error:  # no room for a layer in float32, or code needs its dtype
                _log.info("Rows cannot be computed again in float32: %s.", first_line(error))
        with self._lock:
            tokens = sum(pair.size for pair in pairs)
            self._stats.path_tokens += tokens
            self._stats.computed_tokens += tokens
        return values

    def _values(self, pairs: Sequence[Pair], widening: InFloat32 | None = None) -> np.ndarray:
        with self._turn(widening):
            queued = download(
                self._in_batches(self._whole, pairs) if widening else self._in_lanes(pairs)
            )
        return queued().double().numpy()

    def _in_lanes(self, pairs: Sequence[Pair]) -> Tensor:
        """On a CPU, each core takes a run of pairs of like length, and then the next."""
        lanes, sizes = self._lanes, np.array([pair.size for pair in pairs])
        if not lanes or len(pairs) < lanes.count or sizes.sum() < _FEWEST_IN_A_LANE * lanes.count:
            return self._in_batches(self._whole, pairs)
        order = np.argsort(-sizes, kind="stable")
        count = lanes.count * -(-sizes.sum() // (lanes.count * _MOST_IN_A_LANE))
        homes = (sizes[order].cumsum() - sizes[order] // 2 - 1) * count // sizes.sum()
        runs = [
            [pairs[n] for n in run] for run in np.split(order, np.flatnonzero(np.diff(homes)) + 1)
        ]
        return torch.cat(lanes.map(self._in_batches, runs))[np.argsort(order)]

    def _in_batches(self, whole: Backbone, pairs: Sequence[Pair]) -> Tensor:
        sizes, run = [pair.size for pair in pairs], partial(self._batch, whole.model)
        return torch.cat(in_padded_batches(pairs, sizes, run, self._budget, self._costs)).float()

    def _skip_unread_tokens(self) -> None:
        """Most heads read only the first token, so the others need no last MLP. A trial decides."""
        if (attention := getattr((self._body.layers or [None])[-1], "attention", None)) is None:
            return
        pairs = [Pair.of(np.arange(4, end, dtype=np.int32)) for end in (9, 12)]
        with ExitStack() as undo, suppress(Exception):
            expected = self._values(pairs, InFloat32())
            undo.enter_context(attention.register_forward_hook(_first_token))
            if np.allclose(self._values(pairs, InFloat32()), expected, 1e-4, 1e-5):
                undo.pop_all()

    def _batch(self, module: Any, pairs: list[Pair]) -> Sequence[Tensor]:
        ids = padded([pair.tokens for pair in pairs])
        is_real = np.arange(ids.shape[1]) < np.array([[pair.size] for pair in pairs])
        if (pad := getattr(module.config, "pad_token_id", None)) is not None:
            ids = np.where(is_real, ids, pad)  # some heads find the text's end by it
        inputs = {"input_ids": ids, "attention_mask": is_real}
        if self._takes_types:
            inputs["token_type_ids"] = padded([pair.types for pair in pairs])
        device = self._body.device
        given = {name: upload(own.astype(np.int64), device) for name, own in inputs.items()}
        return list(module(**given).logits)

    @contextmanager
    def _turn(self, widening: InFloat32 | None) -> Iterator[None]:
        with (
            self._lock,
            torch.inference_mode(),
            without_cudnn_attention(),
            widening or nullcontext(),
        ):
            yield


def head_drift(module: Any, sample: Tokens, *, weights_rounded: bool) -> Drift:
    """Its `token` is how far the head's value may well be from float32's."""
    if module.dtype not in HALF:
        return Drift()
    name, distance = str(module.dtype).removeprefix("torch."), np.nan
    try:
        with InFloat32(module.device if weights_rounded else None):
            exact = head_values(module, sample)
        distance = usual_distance(head_values(module, sample), exact)
    except Exception as error:  # no room for a layer in float32, or code needs its dtype
        _log.info("The drift cannot be measured, so a usual one is assumed: %s.", first_line(error))
    return Drift(name, distance if np.isfinite(distance) else usual_drift(module.dtype))


@torch.inference_mode()
@without_cudnn_attention()
def head_values(module: Any, sample: Tokens) -> np.ndarray:
    """For a few starts of a text."""
    ids = upload(readable(Backbone(module), sample).astype(np.int64), module.device)[None]
    ends = np.linspace(2, ids.shape[1], 8).astype(int)
    return np.array([module(input_ids=ids[:, :end]).logits.item() for end in ends])


def _first_token(_module: Any, _inputs: Any, output: Any) -> Any:
    return (output[0][:, :1], *output[1:]) if isinstance(output, tuple) else output[:, :1]
