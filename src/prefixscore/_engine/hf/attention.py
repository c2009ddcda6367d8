"""Ancestor-only attention, plugged into Hugging Face models through their attention interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from prefixscore._engine.device.operators import behind, handle_of, opaque
from prefixscore._engine.hf.recurrence import Recurrence
from prefixscore._engine.hf.relay import Relay
from prefixscore._engine.kernels.interface import CannotShareError, Kernel, LayerRule, Predicate

IMPLEMENTATION = "prefixscore"

KeyValue = tuple[Tensor, Tensor]
"""One layer's keys and values, each [tokens, heads, width]."""


@dataclass
class Pass:
    """The state of one forward. Layers are told apart by call order, as some have no index."""

    kernel: Kernel
    earlier: list[Iterator[KeyValue]]
    """Sources of the ancestors that precede this pass, each yielding layer after layer."""
    keep: Tensor
    """Which of the earlier and new tokens a later pass needs."""
    store: Callable[[int, KeyValue], None] | None
    """Takes each layer's new keys and values for the prefix cache."""
    read_rows: Tensor
    """Which of the new tokens are read. The last layer's output is of no use for the others."""
    recurrence: Recurrence | None = None
    """The same for a hybrid model's recurrent layers."""
    kept: Relay[KeyValue] = field(default_factory=Relay)

    def __post_init__(self) -> None:
        self.handle = handle_of(self)

    def close(self) -> None:
        """It hands on no more. If it is still running, it ends at its next layer."""
        self.kept.close()
        if self.recurrence:
            self.recurrence.kept.close()

    def release(self) -> None:
        """Free what the pass before had kept."""
        self.earlier.clear()
        if self.recurrence:
            self.recurrence.release()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        layer, new = len(self.kept.layers), (key, value)
        if self.earlier:
            keys, values = zip(*map(next, self.earlier), strict=True)
            key, value = torch.cat([*keys, key]), torch.cat([*values, value])
        self.kept.add((key.index_select(0, self.keep), value.index_select(0, self.keep)))
        if self.store:
            self.store(layer, new)
        return self.kernel(query, key, value, rule)


class Mask:
    """A mask over packed positions would be wrong, so kernels evaluate its rule on depths."""

    def __init__(self, *, mask_function: Predicate, **_: Any) -> None:
        self.predicate, self.handle = mask_function, handle_of(self)

    def __getitem__(self, index: tuple[object, ...]) -> "Mask":
        """Gemma 4 slices its masks for the layers that reuse keys, but keeps every token."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise CannotShareError("it cuts its attention mask")
        return self


def _forest_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    forest_pass: Pass | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache_position: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if forest_pass is None:
        raise CannotShareError("its layers do not hand keyword arguments on to attention")
    if not isinstance(attention_mask, Mask):
        raise CannotShareError("it builds its own attention mask")
    for name, argument in others.items():
        if isinstance(argument, Tensor):
            raise CannotShareError(f"its attention takes an extra tensor, {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if torch.compiler.is_dynamo_compiling():
        # Within the graph, laying them out for the kernel costs nothing.
        tensors = query.contiguous(), key.contiguous(), value.contiguous()
        handles = forest_pass.handle, attention_mask.handle
        return _attend_in_a_graph(*tensors, *handles, scale, softcap, s_aux)[None], None
    rule = LayerRule(attention_mask.predicate, scale, softcap, s_aux)
    return forest_pass.attend(query, key, value, rule)[None], None


def _attend_by_handles(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    forest_pass: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    rule = LayerRule(behind(mask).predicate, scale, softcap, sinks)
    return behind(forest_pass).attend(query, key, value, rule).contiguous()


# The pass is declared as changed, which keeps a layer's calls in their order.
_attend_in_a_graph = opaque(
    "attend(Tensor query, Tensor key, Tensor value, Tensor(a!) forest_pass, Tensor mask, "
    "float scale, float? softcap, Tensor? sinks) -> Tensor",
    _attend_by_handles,
    lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]),
)
AttentionInterface.register(IMPLEMENTATION, _forest_attention)
AttentionMaskInterface.register(IMPLEMENTATION, Mask)
