"""Real servers, in processes of their own, on 127.0.0.1."""

import socket
import time
from contextlib import suppress

import httpx


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(look, seconds=90):
    """The first true value that `look` gives. Until a server is up, it may refuse connections."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if found := look():
                return found
        time.sleep(0.1)
    raise TimeoutError(f"still not so after {seconds} s")
