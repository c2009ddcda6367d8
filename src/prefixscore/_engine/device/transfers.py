"""Keeping a GPU from waiting: copies that do not block, and no attention plan for each shape."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

_cudnn_lock = threading.Lock()
_cudnn_was_enabled: list[bool] = []  # an entry for each open block, in any thread


def upload(indices: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without making the host wait for the work queued there."""
    tensor = torch.from_numpy(indices)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Queue a copy to the host. The function waits for it, but not for work queued after it."""
    devices: Any = torch.cuda if tensor.is_cuda else torch.cpu
    copy, copied = tensor.to("cpu", non_blocking=tensor.is_cuda), devices.Event()
    copied.record(devices.current_stream(tensor.device))

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """torch prefers cuDNN's attention on an H100. It builds a plan for every new shape, and our
    shapes seldom repeat. The switch is the process's, so the last block to end puts it back."""
    with _cudnn_lock:
        _cudnn_was_enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_was_enabled.pop())
