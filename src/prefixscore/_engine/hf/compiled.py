"""The model's own layers, run through `torch.compile`.

Each layer is compiled by itself, and its weights are inputs, so layers of one kind share a graph.
The token count is symbolic. Attention stays outside the graphs, as one opaque operator.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

# Inductor tunes its kernels to the size that it first sees. No model has a width that is one of
# these primes, so a dimension of that size counts tokens.
_WARM_UP_TOKENS = (509, 2039, 8191)
_OPTIONS: dict[str, Any] = {
    "cpp.dynamic_threads": True,  # lanes and actors of any width share the compile cache
}


class CompiledLayers:
    """It compiles only within `warming_up`, so that no job or request waits for the compiler."""

    def __init__(self) -> None:
        # Dynamo keeps a function's graphs with its code, and only a few, so each model gets a copy.
        call = FunctionType(_call.__code__.replace(), globals())
        # Reordering them by use hides a graph from another thread that is looking for it.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]  # noqa: SLF001
        self._compile_and_run = _compiling(call)
        self._run_if_compiled = torch._dynamo.run(call)  # noqa: SLF001
        self._warm_up_tokens = 0
        self.misses = 0
        """How often a layer ran eagerly, because no graph fitted its inputs."""

    @contextmanager
    def warming_up(self, usual_tokens: int) -> Iterator[int]:
        """Gives how many tokens each pass within it must have."""
        fitting = (tokens for tokens in _WARM_UP_TOKENS if tokens <= usual_tokens)
        self._warm_up_tokens = max(fitting, default=_WARM_UP_TOKENS[0])
        try:
            with warnings.catch_warnings(action="ignore"):  # such as advice to multiply in TF32
                yield self._warm_up_tokens
        finally:
            self._warm_up_tokens = 0

    def run(self, forward: Callable[..., Any], rows: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """A layer's `forward`. Apart from the tokens, only the number of `rows` may vary."""
        if not self._warm_up_tokens:
            output, was_compiled = self._run_if_compiled(forward, args, kwargs)
            self.misses += not was_compiled
            return output
        varying = [(rows, 0)] + [
            (value, axis)
            for value in _tensors_in((args, kwargs))
            for axis, size in enumerate(value.shape)
            if size == self._warm_up_tokens
        ]
        for tensor, axis in varying:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)  # noqa: SLF001
        return self._compile_and_run(forward, args, kwargs)[0]


def _tensors_in(value: object) -> Iterator[Tensor]:
    """Layers may share keys through a mapping of their own class, which torch's trees skip."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part)


def _compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=_OPTIONS)


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, bool]:
    return forward(*args, **kwargs), torch.compiler.is_dynamo_compiling()
