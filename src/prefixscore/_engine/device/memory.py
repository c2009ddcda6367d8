"""How a device's free memory is divided, and how the pass budget follows what really fits."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from prefixscore._errors import UsageError

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

# Shares of the memory that is free once the weights are loaded. The rest is left for the output
# head, a long path's keys and values, and fragmentation.
_FOR_PASSES, _FOR_SEARCH, _FOR_CACHE = 0.35, 0.2, 0.2
_MOST_CACHED_ON_A_CPU = 512 << 20  # other actors and programs share that memory
_LARGEST_BATCH_ON_A_CPU = 768 << 20
_MOST_PASSES_HELD = 12
_BATCHES_HELD = 8  # forks hold a batch for each level that they must come back to
_FIRST_PATIENCE, _MOST_PATIENCE = 8, 1024
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class MemoryPlan:
    pass_tokens: int
    held_tokens: int
    """The most tokens whose keys and values a top-k search may hold."""
    cache_bytes: int
    held_bytes: int
    """The most that a top-k search may hold in the forked mode."""
    batch_bytes: int
    """The most for the state of one batch in the forked mode."""


def plan_memory(
    device: torch.device,
    stored: int,
    activation_bytes: int,
    *,
    usual_tokens: int,
    pass_tokens: int | None,
    cache_bytes: int | None,
    recurrent: int = 0,
) -> MemoryPlan:
    """A token leaves `stored` bytes behind, and `recurrent` more while a branch below it is open.
    The user's `pass_tokens` and `cache_bytes` win."""
    free = free_bytes(device)
    if cache_bytes is None:
        cache_bytes = int(free * _FOR_CACHE)
        if device.type == "cpu":
            cache_bytes = min(cache_bytes, _MOST_CACHED_ON_A_CPU)
    elif cache_bytes > free and device.type != "cpu":  # a CPU commits pages only as they fill
        raise UsageError(
            f"--prefix-cache-mb is {cache_bytes >> 20}, but {device} has {free >> 20} MiB free"
        )
    # While a pass runs, what it hands on stands beside what it was handed: two copies at most.
    fitting = int(free * _FOR_PASSES) // (activation_bytes + 2 * stored)
    tokens = pass_tokens or max(1, min(usual_tokens, fitting))
    held = min(int(free * _FOR_SEARCH) // (2 * (stored + recurrent)), _MOST_PASSES_HELD * tokens)
    batch = int(free * _FOR_PASSES) // _BATCHES_HELD
    if device.type == "cpu":
        batch = min(batch, _LARGEST_BATCH_ON_A_CPU)
    return MemoryPlan(tokens, held, cache_bytes, min(int(free * _FOR_SEARCH), 4 * batch), batch)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _free_host_bytes()
    free, total = torch.cuda.mem_get_info(device)
    in_use = torch.cuda.memory_allocated(device)
    free += torch.cuda.memory_reserved(device) - in_use
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(0, min(free, allowed - in_use))


def _free_host_bytes() -> int:
    try:
        import psutil

        free = psutil.virtual_memory().available
    except ImportError:  # a bare host; this figure is lower, as it leaves the page cache out
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's limit is "max" if it has none
        free = min(free, int(_CONTAINER_LIMIT.read_text()))
    return free


class Budget:
    """The most tokens in the model at once. It halves when memory runs out, and doubles again
    after a run of good passes. That run gets longer whenever growing proves to be a mistake."""

    def __init__(self, tokens: int) -> None:
        self.tokens = self.ceiling = tokens
        self._good_passes, self._patience, self._just_grew = 0, _FIRST_PATIENCE, False

    def attempt(self, work: Callable[[], _Result], tokens: int, fewest: int = 1) -> _Result | None:
        """Do `work` on that many tokens at once. If memory runs out, give None and halve the
        budget, so that the caller plans again. Work on the `fewest` tokens cannot shrink."""
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if tokens <= fewest or not _is_out_of_memory(error):
                raise
        if self._just_grew:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self.tokens, self._good_passes, self._just_grew = tokens // 2, 0, False
        _log.warning("Out of memory; going on with %d tokens a pass.", self.tokens)
        return None

    def passed(self) -> bool:
        """Count a pass that fitted. True means that the budget has grown."""
        self._good_passes += 1
        if self._good_passes < self._patience:
            return False
        if self._just_grew:
            self._patience = _FIRST_PATIENCE
        self._good_passes, self._just_grew = 0, self.tokens < self.ceiling
        self.tokens = min(2 * self.tokens, self.ceiling)
        return self._just_grew


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in ("can't allocate memory", "out of memory")
    )
