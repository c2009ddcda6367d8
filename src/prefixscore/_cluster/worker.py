"""What a worker does first. A task that needs no more than this is spared Ray Data's imports."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, Generic, TypeVar

import ray

from prefixscore._errors import UsageError
from prefixscore._inputs.spread import Item, Result
from prefixscore._inputs.stores.access import DeniedError, advice_if_denied
from prefixscore._model import Model, ModelOptions, quiet_libraries

_Value = TypeVar("_Value")


class Shared(Generic[_Value]):
    """What many tasks need, such as the list of all the files. A process unpickles it only once."""

    def __init__(self, value: _Value) -> None:
        self._reference = ray.put(value)

    @property
    def value(self) -> _Value:
        return _fetched(self._reference)


@lru_cache(1)
def _fetched(reference: Any) -> Any:
    return ray.get(reference)


@contextmanager
def naming_the_node() -> Iterator[None]:
    """An error gets this node's address in `node`. What one node lacks, the others may have."""
    try:
        yield
    except Exception as error:
        vars(error)["node"] = ray.util.get_node_ip_address()
        raise


@naming_the_node()
def apply(work: Shared[Callable[[Item], Result]], items: Sequence[Item]) -> list[Result]:
    quiet_libraries()
    return list(map(work.value, items))


def check_in_reach(model: ModelOptions) -> None:
    """For a model that the command has found, so that any failure is this node's."""
    try:
        Model(model)
    except UsageError as error:
        for name in (model.model, model.adapter or ""):
            if os.path.isabs(name) and not os.path.exists(name):
                raise UsageError(
                    f"a worker cannot see the model {name}; use a name on the Hub, or a folder "
                    "that is at the same path on every node"
                ) from error
        # The Hub answers a stranger as if a private model did not exist, which leaves no cause.
        if error.__cause__ and not advice_if_denied("hf", error.__cause__):
            raise
        raise DeniedError(
            f"{error}. A token for the Hub comes from HF_TOKEN, or the file in HF_TOKEN_PATH"
        ) from error


def settle(model: ModelOptions) -> ModelOptions:
    """Keep to the CPUs and the share of a GPU that Ray gave us. Gives the options to load with."""
    quiet_libraries()
    import torch

    resources = ray.get_runtime_context().get_assigned_resources()
    threads, gpus = max(1, int(resources.get("CPU", 1))), resources.get("GPU", 0)
    torch.set_num_threads(threads)  # an inherited OMP_NUM_THREADS=1 would win otherwise
    os.environ["RAYON_NUM_THREADS"] = str(threads)  # the tokenizer's
    if not gpus or model.device == "cpu":
        return model
    if not torch.cuda.is_available():
        cause = (
            f"its driver is missing, or too old for CUDA {torch.version.cuda}"
            if torch.version.cuda
            else f"its torch, {torch.__version__}, is built without CUDA"
        )
        raise UsageError(
            f"Ray gave an actor a GPU, but the node {ray.util.get_node_ip_address()} finds no "
            f"CUDA device: {cause}. To compute on the CPU, pass --device cpu"
        )
    if gpus < 1:  # Ray only counts shares; each actor would size itself for the whole GPU
        torch.cuda.set_per_process_memory_fraction(float(gpus))
    return replace(model, device="cuda") if model.device == "auto" else model
