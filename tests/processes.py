"""Processes that a test starts, watches and ends."""

import contextlib
import socket
import subprocess
import sys
import time

import httpx
import psutil

PREFIXSCORE = [sys.executable, "-m", "prefixscore"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(look, process=None, seconds=240, pause=0.05):
    """The first true value that `look` gives, while `process` runs. A server may not be up yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if found := look():
                return found
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(pause)
    raise TimeoutError(f"still not so after {seconds} s")


def family(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def commands(processes):
    """The command line of each that is running. Any process may end while it is being read."""
    found = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found[process] = " ".join(process.cmdline())
    return found


def titled(root, title):
    """The processes under `root` that Ray has given this title."""
    return [process for process, command in commands(family(root)).items() if title in command[:80]]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def started(command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill(family(process))
        process.wait()
