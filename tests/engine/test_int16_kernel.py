"""The int16 kernel against exact integer arithmetic, and how it is built and kept."""

import ctypes
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from prefixscore import UsageError
from prefixscore._engine.cpu.int16 import build, linear
from prefixscore._engine.cpu.int16.linear import Int16Linear

pytestmark = pytest.mark.skipif(not build.supported(), reason="needs an x86 CPU with AVX2")

WIDE_TILES = "AVX-512's tiles in plain C"
PLAIN_STEP = """
    for (int half = 0; half < 2; half++)
        sums[half] += (input >> 16) * (weights[half] >> 16)
                    + (input << 16 >> 16) * (weights[half] << 16 >> 16);
"""
ODD_ROWS = {
    "zeros": lambda row: row * 0,
    "an outlier": lambda row: np.r_[row[1:], 1e6],
    "huge": lambda row: row * 1e30,
    "tiny": lambda row: row * 1e-40,
    "level": np.ones_like,  # two of these give the largest sum there is
    "level, negative": lambda row: -np.ones_like(row),
    "two peaks": lambda row: np.r_[1, 1, row * 0][: len(row)],
    "NaN": lambda row: np.r_[row[1:], np.nan],
    "infinite": lambda row: np.r_[-np.inf, row[1:]],
}


@pytest.fixture(scope="module", params=[*build.VARIANTS, WIDE_TILES])
def variant(request, tmp_path_factory):
    if request.param == WIDE_TILES:
        source = tmp_path_factory.mktemp("plain") / "kernel.c"
        source.write_text(re.sub(r"__asm__\(STEP[^;]*;", PLAIN_STEP, build._SOURCE.read_text()))
        with mock.patch.multiple(build, _SOURCE=source, _cache_folder=lambda: source.parent):
            return build.built(["-DLANES=16", "-O0"])
    if request.param not in build.supported():
        pytest.skip(f"this CPU has no {request.param}")
    return build.built(build.VARIANTS[request.param].flags)


def using(library):
    return mock.patch.object(linear, "kernel", lambda: library)


def layer_of(weight, bias=None, factors=None):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = torch.nn.Parameter(torch.as_tensor(weight))
    layer.bias = None if bias is None else torch.nn.Parameter(torch.as_tensor(bias))
    factors = torch.ones(weight.shape[1]) if factors is None else torch.as_tensor(factors)
    Int16Linear.take_over(layer, factors)
    return layer


def rounded(rows):
    """The integers, as int64, and each row's unit."""
    wide, finite = rows.astype(np.float64), np.isfinite(rows).all(1)
    by_norm = (46339 - rows.shape[1] ** 0.5 / 2) / np.linalg.norm(wide, axis=1)
    scale = np.fmin(np.fmin(by_norm, 32767 / np.abs(wide).max(1)), 2.0**126).astype(np.float32)
    integers = np.where(finite[:, None], np.rint(rows * scale[:, None]), 0).astype(np.int64)
    return integers, np.where(finite, 1 / scale, np.float32("nan"))


@np.errstate(all="ignore")
def exactly(states, weight, bias, factors):
    (left, row_units), (right, column_units) = rounded(states * factors), rounded(weight / factors)
    sums = left @ right.T
    assert np.abs(sums).max(initial=0) < 2**31 and np.abs(left).max(initial=0) < 2**15
    return sums.astype(np.float32) * column_units * row_units[:, None] + bias


def matrix(draw, rows, width, oddities):
    values = draw.standard_normal((rows, width))
    for row, oddity in zip(draw.permutation(rows), oddities, strict=False):
        values[row] = ODD_ROWS[oddity](values[row])
    return values.astype(np.float32)


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(0, 27), st.integers(1, 70), st.integers(1, 70)),
    oddities=st.lists(st.sampled_from(list(ODD_ROWS)), unique=True),
    threads=st.integers(1, 3),
)
@example(shape=(0, 1, 1), oddities=[], threads=1)
@example(shape=(12, 33, 2), oddities=list(ODD_ROWS), threads=1)
@example(shape=(131, 9, 4099), oddities=list(ODD_ROWS), threads=2)  # several blocks of rows
@example(shape=(2, 2, linear.MOST_INPUTS), oddities=["level", "level, negative"], threads=2)
def test_every_bit_is_that_of_exact_integer_arithmetic(variant, shape, oddities, threads):
    (rows, columns, width), draw = shape, np.random.default_rng(shape)
    states, weight = (matrix(draw, count, width, oddities) for count in (rows, columns))
    bias, factors = draw.standard_normal(columns, np.float32), np.ones(width, np.float32)
    if threads == 3:
        factors = np.ldexp(factors, -draw.integers(0, 7, width))
    torch.set_num_threads(threads)
    with using(variant):
        found = layer_of(weight, bias, factors)(torch.from_numpy(states)).numpy()
    np.testing.assert_array_equal(found, exactly(states, weight, bias, factors))
    assert np.isnan(found[~np.isfinite(states).all(1)]).all()


def test_it_is_near_the_float_product_in_any_layout_and_block(variant):
    torch.manual_seed(0)
    states, weight, bias = torch.randn(101, 5, 3).permute(2, 1, 0), *torch.randn(2, 77, 101)
    with using(variant):
        layer = layer_of(weight, bias[:, 0])
        whole = layer(states)
        blocks = [layer.columns(states, slice(first, first + 32)) for first in (0, 32, 64)]
    assert_close(whole, F.linear(states, weight, bias[:, 0]), atol=0.005, rtol=0)
    assert torch.equal(torch.cat(blocks, -1), whole)


@pytest.mark.parametrize("width", [1, 8, 21])
def test_a_gate_is_silu_at_every_size(variant, width):
    sizes = (
        torch.logspace(-20, 20, 50 * width).tolist() + torch.linspace(0, 30, 50 * width).tolist()
    )
    gate = torch.tensor([*sizes, *(-size for size in sizes)]).view(-1, width)
    gate[:3, -1] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    states = torch.full_like(gate, 3)
    with using(variant):
        layer = layer_of(torch.eye(width))
        found = linear._product(states, layer.factors, layer.packed, width, gate)[3:]
        spoiled = linear._product(states[:3], layer.factors, layer.packed, width, gate[:3])
    exact = (F.silu(gate.double()) * states)[3:]
    allowed = (1e-5 if width == 1 else 1e-4) * exact.abs().amax(1, keepdim=True) + 1e-30
    assert ((found - exact).abs() <= allowed).all() and spoiled.isnan().all()


@pytest.mark.parametrize(
    "states", [torch.ones(2, 3), torch.ones(2, 4).half(), torch.ones(2, 4, device="meta")]
)
def test_the_kernel_is_never_given_memory_that_it_would_misread(states):
    with pytest.raises(RuntimeError, match="expected rows of 4 floats"):
        layer_of(torch.ones(5, 4))(states)


def test_a_product_releases_the_interpreter():
    assert not build.kernel().product._flags_ & ctypes._FUNCFLAG_PYTHONAPI


@pytest.mark.parametrize("name", [name for name in build.VARIANTS if name not in build.supported()])
def test_the_variants_that_this_cpu_cannot_run_still_build(name):
    assert build.built(build.VARIANTS[name].flags).packed_bytes(32, 2) == 32 * (4 + 4 + 2 * 2)


class TestBuilding:
    @pytest.fixture
    def compiler(self, monkeypatch, tmp_path):
        """Sets a script as the compiler, with an empty cache. `finish` writes a real kernel."""
        real = shutil.copy(build.kernel()._name, tmp_path / "real.so")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        (calls := tmp_path / "calls").touch()

        def install(script="finish"):
            start = f'echo "$*" >> {calls}; for out; do :; done; finish() {{ cp {real} $out; }}'
            (tmp_path / "cc.sh").write_text(f"{start}\n{script}\n")
            monkeypatch.setenv("CC", f"sh {tmp_path / 'cc.sh'}")
            return lambda: calls.read_text().splitlines()

        return install

    def load(self):
        with using(library := build.kernel.__wrapped__()):
            assert_close(layer_of(torch.eye(3))(torch.eye(3)), torch.eye(3))
        return library

    def test_it_is_built_once_and_then_needs_no_compiler(self, compiler, monkeypatch):
        calls = compiler()
        first = self.load()
        monkeypatch.setenv("CC", "no-such-compiler")
        assert self.load()._name == first._name and len(calls()) == 1

    def test_another_source_is_built_anew(self, compiler, monkeypatch, tmp_path):
        calls = compiler()
        first = self.load()
        (tmp_path / "next.c").write_text(build._SOURCE.read_text() + "\n")
        monkeypatch.setattr(build, "_SOURCE", tmp_path / "next.c")
        assert self.load()._name != first._name and len(calls()) == 2

    def test_many_may_build_at_once(self, compiler, tmp_path):
        compiler("echo partial > $out; sleep 0.05; finish")

        def start(number):
            time.sleep(0.01 * number)
            return build.kernel.__wrapped__()._name

        with ThreadPoolExecutor(8) as pool:
            [name] = set(pool.map(start, range(8)))
        assert [str(file) for file in (tmp_path / "cache").glob("*/*")] == [name]

    def test_a_build_that_is_killed_leaves_nothing(self, compiler, tmp_path):
        compiler("echo partial > $out; kill -9 $$")
        with pytest.raises(UsageError, match="sh failed: it exited with -9"):
            self.load()
        assert not list(tmp_path.rglob("int16-*"))
        compiler()
        self.load()

    def test_a_kept_file_that_was_cut_short_is_built_again(self, compiler, tmp_path):
        calls = compiler()
        self.load()
        [kept] = tmp_path.rglob("int16-*")
        whole = kept.read_bytes()
        kept.unlink()  # this process has it mapped
        kept.write_bytes(whole[:5000])
        self.load()
        assert kept.read_bytes() == whole and len(calls()) == 2

    @pytest.mark.parametrize("cache", ["/dev/null/cache", "relative"])
    def test_it_runs_with_nowhere_to_keep_it(self, cache, compiler, monkeypatch, tmp_path):
        compiler()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
        self.load()
        assert not list(tmp_path.rglob("int16-*"))

    def test_an_old_compiler_gets_an_older_variant(self, compiler, monkeypatch):
        calls = compiler('case "$*" in *VNNI*) exit 1;; esac; finish')
        has = dict.fromkeys(["avx2", "fma3", "avx_vnni"], True)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
        self.load()
        assert ["-DVNNI" in call for call in calls()] == [True, False]

    def test_each_refusal_names_its_cause(self, compiler, monkeypatch):
        compiler("echo 'In file k.c:' >&2; echo 'fatal error: no omp.h' >&2; exit 1")
        with pytest.raises(UsageError, match="cannot be built: sh failed: fatal error: no omp"):
            self.load()
        monkeypatch.setenv("CC", "no-such-compiler")
        with pytest.raises(UsageError, match="no C compiler named no-such-compiler; install gcc"):
            self.load()
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"neon": True})
        with pytest.raises(UsageError, match="--dtype int16: it needs an x86 CPU with AVX2"):
            self.load()
