"""The private cluster's workers are forks of one process, which imports the libraries for all.

Ray starts each worker as a new Python, and a job has six at least. Importing Ray, torch and
transformers in each would take most of a short job's time. So Ray is given a launcher to start
instead, which hands its command to a fork server. If that cannot be done, the launcher runs the
command itself.

This file is also the script of both, so it imports only the standard library.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_CONTEXT, _LANGUAGE = "--serialized-runtime-env-context=", "--language="
_READ_AFTER_THE_FORK = "RAY_SERVE_", "_PREFIXSCORE_"
_HARMLESS_DEVICES = "/dev/null", "/dev/random", "/dev/urandom", "/dev/shm/"
_STREAMS = [0, 1, 2]


@dataclass(frozen=True)
class ForkServer:
    pid: int
    launcher: list[str]
    """To put before a worker's command."""


@contextlib.contextmanager
def fork_server(modules: Sequence[str], **defaults: str) -> Iterator[ForkServer | None]:
    """It imports `modules` in the background. `defaults` are for its environment.

    Only on Linux is it safe to fork after those imports.
    """
    if sys.platform != "linux":
        yield None
        return
    # Whoever connects runs code as us, and only we can enter this folder.
    with tempfile.TemporaryDirectory(prefix="forks-") as folder:
        with socket.socket(socket.AF_UNIX) as door:
            try:
                door.bind(path := f"{folder}/door")
            except OSError:  # the path is too long
                yield None
                return
            door.listen(socket.SOMAXCONN)
            server = subprocess.Popen(
                [sys.executable, "-P", __file__, "serve", str(door.fileno()), *modules],
                pass_fds=[door.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the job, which then ends its workers
                env=defaults | dict(os.environ),
            )
        with server:
            try:
                yield ForkServer(server.pid, [sys.executable, "-IS", __file__, "launch", path])
            finally:
                server.kill()


def _launch(path: str, *command: str) -> None:
    """`command` is Python, Ray's script that applies a runtime environment, and a worker's."""
    script, variables, can_fork = [], dict(os.environ), True
    for word in command[2:]:
        if word.startswith(_CONTEXT):
            context = json.loads(word.removeprefix(_CONTEXT))
            variables |= (added := context.pop("env_vars", None) or {})
            can_fork = all(name.startswith(_READ_AFTER_THE_FORK) for name in added) and all(
                value == sys.executable or not value for value in context.values()
            )
        elif not word.startswith(_LANGUAGE):
            script.append(word)
    if can_fork:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as line:
            line.connect(path)
            socket.send_fds(line, [b"."], _STREAMS)
            line.sendall(json.dumps([os.getpid(), script, variables]).encode() + b"\n")
            if line.recv(1):
                line.recv(1)  # Ray watches this process, so it lasts as long as the worker
                os._exit(0)
    os.execv(command[0], command)


def _serve(descriptor: str, *modules: str) -> None:
    door, before = socket.socket(fileno=int(descriptor)), dict(os.environ)
    gc.disable()  # imports leave little garbage, and much to search
    for module in modules:
        with contextlib.suppress(ModuleNotFoundError):  # another release may not have it
            importlib.import_module(module)
    if threading.active_count() > 1 or _holds_a_device():
        return
    gc.freeze()  # a search would also copy the pages that the forks share
    gc.enable()
    set_by_imports = dict(os.environ.items() - before.items())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([door, sys.stdin], [], [])[0]:  # until the job is gone
        line, _ = door.accept()
        if os.fork() == 0:
            door.close()
            _become_worker(line, set_by_imports)
            return
        line.close()
    shutil.rmtree(os.path.dirname(door.getsockname()), ignore_errors=True)


def _holds_a_device() -> bool:
    """A GPU's driver, once it has started, does not work in a fork."""
    files = (os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd"))
    return any(f.startswith("/dev/") and not f.startswith(_HARMLESS_DEVICES) for f in files)


def _become_worker(line: socket.socket, set_by_imports: dict[str, str]) -> None:
    """Take on all that Ray gave to the launcher, and run its script."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray ends a worker's whole group with it
    _, streams, _, _ = socket.recv_fds(line, 1, len(_STREAMS))
    launcher, sys.argv, variables = json.loads(line.makefile("rb").readline())
    for ours, theirs in zip(_STREAMS, streams, strict=True):
        os.dup2(theirs, ours)
        os.close(theirs)
    os.environ.clear()
    os.environ.update(variables | set_by_imports)
    os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, launcher))
    with contextlib.suppress(OSError):  # short of memory, the kernel should end a worker first
        shutil.copyfile(f"/proc/{launcher}/oom_score_adj", "/proc/self/oom_score_adj")
    line.sendall(b".")
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    {"launch": _launch, "serve": _serve}[sys.argv[1]](*sys.argv[2:])
