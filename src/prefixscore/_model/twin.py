"""Our own modules over another's weights, since the engine changes modules while it runs them."""

from functools import partial
from types import MethodType
from typing import Any

from torch.nn import Module
from transformers import PreTrainedConfig


class Twin:
    """A copy of a model's modules and configs, in evaluation mode. It shares every tensor."""

    def __init__(self, model: Module) -> None:
        self._pairs: list[tuple[Any, Any]] = []
        self._copies: dict[int, Any] = {}
        self.model = self._copy_of(model)
        self.follow()

    def follow(self) -> None:
        """Take on whatever the owner has set since, such as a hook or a disabled adapter."""
        for original, copy in self._pairs:  # the list grows as parts are found
            copy.__dict__ = self._copy_of(vars(original))
            if isinstance(copy, Module):
                # The owner's compiled call would run the owner's module.
                vars(copy).update(training=False, _compiled_call_impl=None)

    def _copy_of(self, value: Any) -> Any:
        if isinstance(value, Module | PreTrainedConfig):
            if id(value) not in self._copies:
                self._copies[id(value)] = object.__new__(type(value))
                self._pairs.append((value, self._copies[id(value)]))
            return self._copies[id(value)]
        if isinstance(value, dict):
            entries = value.copy()  # in one step, since the owner may be running
            entries.update({key: self._copy_of(entry) for key, entry in entries.items()})
            return entries
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._copy_of(value.__self__))
        if isinstance(value, partial):
            function, *given = map(self._copy_of, (value.func, *value.args))
            return partial(function, *given, **self._copy_of(value.keywords))
        return value
