import gc
import os
import secrets
import shutil
import signal
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings

from prefixscore._cli.app import run
from prefixscore._cluster.startup import QUIET_ENVIRONMENT, connected
from prefixscore._model import quiet_libraries
from prefixscore._text.cuts import find_cuts

# Before anything imports Ray: no test may listen on, or talk to, anything but 127.0.0.1.
os.environ.update(QUIET_ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_DATASETS_OFFLINE="1")
os.environ.pop("RAY_ADDRESS", None)
if not shutil.which("nvidia-smi"):  # Triton reads this when it is imported
    os.environ.setdefault("TRITON_INTERPRET", "1")
quiet_libraries()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

_cluster = ExitStack()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Idle threads of torch, NumPy and tokenizers would spin on the other workers' cores."""
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive", RAYON_NUM_THREADS="1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a cluster, a real model or a file's fixtures go to one parallel worker."""
    for item in items:
        if _needs_ray(item):
            group = "ray"
        elif {"smollm", "smollm_instruct"} & set(item.fixturenames):
            group = "smollm"
        else:
            group = "report" if item.path.parent.name == "report" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    # The longest group starts first, and those in it that share a cluster run in a row.
    items.sort(key=lambda item: (_needs_ray(item), _shares_ray(item)), reverse=True)


def pytest_collection_finish():
    gc.freeze()  # or every later search for garbage would go through all that was imported


def _shares_ray(item):
    return "shared_ray" in item.fixturenames


def _needs_ray(item):
    return _shares_ray(item) or bool(item.get_closest_marker("own_ray"))


def pytest_runtest_setup(item):
    if _shares_ray(item):  # before any fixture can change what its workers inherit
        _cluster.enter_context(connected(logical_gpus=1))
    elif "PYTEST_XDIST_WORKER" in os.environ and not _needs_ray(item):
        os.setpriority(os.PRIO_PROCESS, 0, 19)  # Ray's tests often wait, and leave these room


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """Even an idle cluster takes CPU time, so the shared one ends with its last test."""
    with nullcontext() if nextitem and _shares_ray(nextitem) else _cluster:
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _each_tokenizer_tried_once():
    """Hundreds of tests load the same tokenizer, and finding its cuts is a fifth of each load."""
    known = {}

    def cuts_of(backend):
        if backend.get_vocab_size() > 1000:  # too long to write out, and seldom loaded
            return find_cuts(backend)
        if (text := backend.to_str()) not in known:
            known[text] = find_cuts(backend)
        return known[text]

    with mock.patch("prefixscore._text.tokenizer.find_cuts", cuts_of):
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_word_of_waiting():
    """On a busy machine any job may be slow enough to say so, which would change its stderr."""
    with mock.patch("prefixscore._batch.progress._SECONDS_OF_SILENCE", 3600):
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer Llama with a context of 512 tokens."""
    from tests.support import save_model, tiny_module

    return save_model(tmp_path_factory.mktemp("tiny"), tiny_module())


@pytest.fixture(scope="session")
def _reusing_engines(tiny_model):
    from tests.engines import reusing_engines

    return mock.patch("prefixscore._model.model.Model.engine", reusing_engines(tiny_model))


@pytest.fixture(scope="module", autouse=True)
def _engines(request):
    """The tests of the engine and of loading get no used engine, and leave none."""
    is_exempt = request.path.parent.name in ("engine", "model")
    with nullcontext() if is_exempt else request.getfixturevalue("_reusing_engines"):
        yield


@pytest.fixture(scope="session")
def scorer(tiny_model):
    from prefixscore import Scorer

    return Scorer(tiny_model)


@pytest.fixture(scope="session")
def smollm():
    from prefixscore import Scorer

    return Scorer("HuggingFaceTB/SmolLM2-135M", prefix_cache_mb=16)


@pytest.fixture(scope="session")
def smollm_instruct():
    from prefixscore import Scorer

    return Scorer("HuggingFaceTB/SmolLM2-135M-Instruct", prefix_cache_mb=16)


@pytest.fixture
def shared_ray():
    """The suite's one Ray instance. A job in this process joins it, and must leave it as it was.

    Its GPU is only logical, so a job that is to succeed needs `--device cpu`.
    """
    import ray.data

    before = repr(ray.data.DataContext.get_current())
    yield
    assert ray.is_initialized() and repr(ray.data.DataContext.get_current()) == before


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[offline])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hugging Face Hub on 127.0.0.1, with an empty cache."""
    from tests.hub import Hub

    with Hub(monkeypatch, tmp_path / "hub cache") as server:
        yield server


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and gives its status, out and err."""

    def invoke(*arguments):
        capsys.readouterr()
        status = run(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return invoke


@pytest.fixture
def score(cli, tiny_model, tmp_path):
    """Runs `score --no-ray` into tmp_path/out."""

    def run(source, *flags, output=tmp_path / "out", model=tiny_model):
        return cli("score", source, output, "--model", model, "--no-ray", *flags)

    return run
