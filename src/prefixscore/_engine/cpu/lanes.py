"""How planned passes run: one after another, or side by side on CPU cores of their own.

Cores that split every operation wait for each other after it, and for Python before the next.
Cores that each run a whole pass do not.
"""

import copy
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from prefixscore._engine.hf.attention import Pass
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.trie.ragged import Indices
from prefixscore._errors import first_line

_log = logging.getLogger(__name__)
_MOST_LANES = 8  # they take turns in Python, which is about 2% of a pass on a 135M model
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass
class Step:
    """A planned pass. It changes nothing in its run, so one that fails can be planned again."""

    nodes: Indices
    kept_nodes: Indices
    reads: Indices
    forest_pass: Pass
    forward: Callable[[Backbone], Tensor | None]
    values: Tensor | None = None
    """A row for each read, once the step has run."""

    def run(self, backbone: Backbone) -> None:
        with closing(self.forest_pass):
            self.values = self.forward(backbone)
        self.forest_pass.release()


def run_in_turn(steps: Iterable[Step], backbone: Backbone) -> Generator[Step, None, None]:
    for step in steps:
        step.run(backbone)
        yield step


class Lanes:
    """Threads that each use `cores` cores, and have their own modules over the model's weights."""

    def __init__(self, backbone: Backbone, count: int, cores: int = 1) -> None:
        self.count, self.threads = count, torch.get_num_threads()
        self._own = threading.local()
        self._pool = ThreadPoolExecutor(count, "prefixscore-lane")
        twins = [_twin(backbone) for _ in range(count)]
        everyone = threading.Barrier(count)

        def settle(twin: Backbone) -> None:
            everyone.wait()  # so that no thread takes two twins
            self._own.backbone = twin
            torch.get_num_threads()  # torch sets a thread up on first use, undoing the next line
            torch.set_num_threads(cores)

        try:
            list(self._pool.map(settle, twins))
        finally:
            everyone.abort()
            torch.set_num_threads(self.threads)  # the last call is the default for new threads

    def run(self, steps: Iterable[Step]) -> Generator[Step, None, None]:
        """Give each step back in order, once it has run. None is still running after `close`."""
        started: deque[tuple[Step, Future[None]]] = deque()

        def oldest() -> Step:
            started[0][1].result()
            return started.popleft()[0]

        try:
            for step in steps:
                started.append((step, self._pool.submit(self._run, step)))
                if len(started) > self.count:
                    yield oldest()
            while started:
                yield oldest()
        finally:
            for step, _ in started:
                step.forest_pass.close()
            wait([future for _, future in started])

    def map(
        self, work: Callable[[Backbone, _Item], _Result], items: Iterable[_Item]
    ) -> list[_Result]:
        """For items that do not wait for each other. `work` is given its lane's own modules."""
        run = torch.inference_mode()(lambda item: work(self._own.backbone, item))
        return list(self._pool.map(run, items))

    @torch.inference_mode()
    def _run(self, step: Step) -> None:
        step.run(self._own.backbone)


def open_lanes(backbone: Backbone) -> Lanes | None:
    """A lane for each of torch's threads or, with many of those, for each few."""
    threads = torch.get_num_threads()
    if backbone.device.type != "cpu" or threads == 1:
        return None
    try:
        cores = -(-threads // _MOST_LANES)
        return Lanes(backbone, threads // cores, cores)
    except Exception as error:  # unknown model code may hold something that cannot be copied
        _log.info("Passes will run one at a time: %s.", first_line(error))
        return None


def _twin(backbone: Backbone) -> Backbone:
    # Modules are patched during a pass, and some keep state of their own.
    tensors = (*backbone.model.parameters(), *backbone.model.buffers())
    return Backbone(copy.deepcopy(backbone.model, {id(tensor): tensor for tensor in tensors}))
