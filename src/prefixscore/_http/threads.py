"""Work that is done for a call off the event loop, such as tokenising it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_LARGE_BODY_BYTES = 1 << 18
_FOR_LARGE_CALLS = ThreadPoolExecutor(2, "prefixscore-large-call")

body_bytes: ContextVar[int] = ContextVar("body_bytes", default=0)
"""Of the call that is being answered."""


async def in_thread(work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Large calls queue for threads of their own, since a thread outlives a client that leaves."""
    threads = _FOR_LARGE_CALLS if body_bytes.get() > _LARGE_BODY_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
