"""The C allocator's settings for running a model on the CPU."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_kept: list[int] = []  # by each model in this process


def keep_freed_memory(most_bytes: int) -> None:
    """Let glibc hold that much freed memory, unless the user has tuned it.

    By default it returns each layer's activations to the system, and the next layer pays for
    them again in page faults.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if _glibc and not tuned:
        _kept.append(min(most_bytes, 2**31 - 1))
        _glibc.mallopt(_TRIM_THRESHOLD, max(_kept))
        _glibc.mallopt(_MMAP_THRESHOLD, 32 << 20)


def return_freed_memory(freed_bytes: int) -> None:
    """Give the system the holes in glibc's heaps, which glibc would keep for good.

    That walks all the heaps, so a small hole waits for the next large one.
    """
    if _glibc and freed_bytes >= 1 << 18:
        _glibc.malloc_trim(0)
