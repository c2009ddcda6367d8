"""A model's own cache, treated as a value: copied by rows, measured, and kept across calls."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import NO_INDICES, Flags, Indices

State = Any
"""A transformers `Cache`: keys, values and recurrent states, for a batch of paths."""

_MOST_REMEMBERED = 1 << 17  # tokens


def fork(state: State, rows: Tensor) -> State:
    """A new state of these rows, which may repeat. Each tensor is copied once."""
    old = {id(tensor) for tensor in _tensors(state)}
    forked = _copied(state, lambda tensor: tensor)
    forked.reorder_cache(rows)
    return _copied(forked, lambda tensor: tensor.clone() if id(tensor) in old else tensor)


def state_distance(first: State, second: State) -> float:
    """The largest difference between two states' tensors, as a share of the tensor's size."""
    pairs = zip(_tensors(first), _tensors(second), strict=False)
    alike = ((a.float(), b) for a, b in pairs if a.shape == b.shape and a.is_floating_point())
    return max((float((a - b).norm() / (a.norm() + 1e-30)) for a, b in alike), default=0)


@dataclass(frozen=True)
class StateSize:
    """The bytes of one row of a state."""

    fixed: int
    per_token: int

    @staticmethod
    def of(backbone: Backbone) -> "StateSize":
        states = (backbone.run_on(None, backbone.blanks(n), keep=True)[1] for n in (2, 3))
        short, long = (sum(tensor.nbytes for tensor in _tensors(state)) for state in states)
        return StateSize(max(1, 3 * short - 2 * long), long - short)

    def at(self, tokens: Any) -> Any:
        return self.fixed + self.per_token * tokens


class StateCache:
    """The forked mode's prefix cache. It evicts the least recently used state first.

    A state cannot be cut back to an earlier token, so it must be kept at the very place where
    prompts part. To find that place across calls, recent prompts are remembered by their hashes.
    """

    def __init__(self, max_bytes: int, size: StateSize) -> None:
        self._max_bytes, self._size = max_bytes, size
        self.clear()

    def clear(self) -> None:
        self._entries: OrderedDict[int, tuple[Indices, State]] = OrderedDict()
        self._recent = NO_INDICES
        self.used_bytes = 0

    def find(self, forest: Forest) -> dict[int, State]:
        """The states after some of the forest's prompt nodes."""
        prompt, found = forest.prompt_nodes, {}
        for node in prompt[np.isin(forest.prompt_hashes[prompt], list(self._entries))][::-1]:
            key = int(forest.prompt_hashes[node])
            tokens, state = self._entries[key]
            if np.array_equal(tokens, forest.token[forest.path_to(node)]):
                found[int(node)] = state
                self._entries.move_to_end(key)
        return found

    def worth_keeping(self, forest: Forest, found: Sequence[int], spacing: int) -> Flags:
        """Prompt nodes where paths part, each at least `spacing` tokens past any such before it."""
        prompt, hashes = forest.prompt_nodes, forest.prompt_hashes
        seen = np.zeros(len(forest) + 1, bool)
        seen[prompt] = np.isin(hashes[prompt], self._recent)
        self._recent = np.concatenate([self._recent, hashes[prompt]])[-_MOST_REMEMBERED:]
        # A prompt node always has a child, which follows it.
        parting = (forest.end[prompt + 1] != forest.end[prompt]) | seen[prompt] & ~seen[prompt + 1]

        kept_tokens, kept = np.zeros(len(forest), np.int64), np.zeros(len(forest), bool)
        for node in sorted(found):
            kept_tokens[node : forest.end[node]] = forest.depth[node] + 1
        room = self._max_bytes - sum(self._size.at(forest.depth[node] + 1) for node in found)
        for node in forest.largest_first(prompt[parting]):
            tokens, below = forest.depth[node] + 1, kept_tokens[node : forest.end[node]]
            if tokens - below[0] >= spacing and self._size.at(tokens) <= room:
                kept[node], room = True, room - self._size.at(tokens)
                np.maximum(below, tokens, out=below)
        return kept

    def keep(self, forest: Forest, node: int, state: State) -> None:
        key, tokens = int(forest.prompt_hashes[node]), forest.token[forest.path_to(node)]
        if key not in self._entries:
            self._entries[key] = tokens, state
            self.used_bytes += self._size.at(len(tokens))
        while self.used_bytes > self._max_bytes:
            _, (tokens, _) = self._entries.popitem(last=False)
            self.used_bytes -= self._size.at(len(tokens))


def _tensors(state: State) -> list[Tensor]:
    found: list[Tensor] = []
    _copied(state, found.append)
    return found


def _copied(state: State, tensor_for: Callable[[Tensor], Any]) -> State:
    """A deep copy, which reaches the tensors of any kind of cache, with those replaced."""
    with _Replacing(tensor_for):
        return copy.deepcopy(state)


class _Replacing(TorchFunctionMode):
    def __init__(self, tensor_for: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._tensor_for = tensor_for

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return self._tensor_for(args[0])
        return func(*args, **(kwargs or {}))
