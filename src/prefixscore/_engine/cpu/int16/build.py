"""Compiling `kernel.c` for this CPU on first use, so that installing needs no compiler."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from prefixscore._errors import UsageError

_log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("kernel.c")
# Contraction would round differently from one compiler to the next. GCC's OpenMP library is the one
# that torch has loaded, so the kernel runs on torch's own threads.
_FLAGS = "-O2 -shared -fPIC -fopenmp -ffp-contract=off -fno-math-errno -mavx2 -mfma"
_DIGEST_BYTES = 32


class Variant(NamedTuple):
    needs: tuple[str, ...]
    """As `torch.cpu.get_capabilities` names them."""
    flags: tuple[str, ...]


VARIANTS = {  # fastest first
    "AVX-512 VNNI": Variant(("avx512_bw", "avx512_vnni"), ("-DLANES=16", "-DVNNI", "-mavx512bw")),
    "AVX-VNNI": Variant(("avx_vnni",), ("-DLANES=8", "-DVNNI")),
    "AVX-512": Variant(("avx512_bw",), ("-DLANES=16", "-mavx512bw")),
    "AVX2": Variant((), ("-DLANES=8",)),
}


def supported() -> list[str]:
    """The variants that this CPU can run."""
    has = torch.cpu.get_capabilities().get
    return [name for name, one in VARIANTS.items() if all(map(has, ("avx2", "fma3", *one.needs)))]


@cache
def kernel() -> ctypes.CDLL:
    """The fastest variant that builds, since an old compiler may not know the newest."""
    cause = f"it needs an x86 CPU with AVX2, and this {platform.machine()} CPU has none"
    for name in supported():
        try:
            return built(VARIANTS[name].flags)
        except OSError as error:
            cause = f"its {name} kernel cannot be built: {error}"
            _log.info("%s%s.", cause[0].upper(), cause[1:])
    raise UsageError(f"cannot use --dtype int16: {cause}")


def built(flags: Sequence[str]) -> ctypes.CDLL:
    """From the cache, or else compiled now. Any number of processes may do this at once."""
    flags = [*_FLAGS.split(), *flags]
    key = hashlib.sha256(repr((_SOURCE.read_bytes(), flags, platform.libc_ver())).encode())
    name = f"int16-{key.hexdigest()[:16]}.so"
    with suppress(OSError):
        return _load(_cache_folder() / name)
    with tempfile.TemporaryDirectory(prefix="prefixscore-") as folder:
        _compile(flags, fresh := Path(folder, name))
        with suppress(OSError):  # with nowhere to keep it, each process builds its own
            _keep(fresh, kept := _cache_folder() / name)
            return _load(kept)
        return _load(fresh)


def _cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not home.is_absolute():  # never run code from whichever folder is current
        raise FileNotFoundError(home)
    return home / "prefixscore"


def _compile(flags: Sequence[str], target: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or ["gcc" if shutil.which("gcc") else "cc"]
    if not shutil.which(compiler[0]):
        raise OSError(f"there is no C compiler named {compiler[0]}; install gcc, or set CC")
    command = [*compiler, *flags, str(_SOURCE), "-o", str(target)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = done.stderr.splitlines() or [f"it exited with {done.returncode}"]
        gist = next((line for line in said if "error" in line.lower()), said[0])
        raise OSError(f"{compiler[0]} failed: {gist}")
    code = target.read_bytes()
    target.write_bytes(code + hashlib.sha256(code).digest())


def _keep(fresh: Path, kept: Path) -> None:
    """Other processes see the whole file or none of it."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
        os.replace(shutil.copy(fresh, folder), kept)


def _load(file: Path) -> ctypes.CDLL:
    """A library that was cut short would crash the process, so each ends with its own digest."""
    content = file.read_bytes()
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        raise OSError(f"{file} is damaged")
    library = ctypes.CDLL(str(file))  # its calls release the interpreter
    address, size = ctypes.c_void_p, ctypes.c_long
    library.packed_bytes.argtypes, library.packed_bytes.restype = [size, size], size
    library.pack.argtypes = [*[address] * 4, size, size, ctypes.c_int]
    library.product.argtypes = [*[address] * 5, size, size, size, ctypes.c_int]
    return library
