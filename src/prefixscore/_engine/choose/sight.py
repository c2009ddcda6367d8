"""The check before a model's first image: a prompt with two must give what its own forward does."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from prefixscore._engine.choose.probe import Comparison
from prefixscore._engine.device.memory import Budget
from prefixscore._engine.hf.backbone import replaced
from prefixscore._engine.hf.vision import Vision
from prefixscore._engine.kernels.check import checked
from prefixscore._engine.packed.mode import PackedMode
from prefixscore._engine.run import SharedMode
from prefixscore._engine.trie.fans import Fan, Stats
from prefixscore._engine.trie.forest import scoring_forest
from prefixscore._engine.unpacked.pictured import OwnForward
from prefixscore._errors import reworded


@dataclass(frozen=True)
class Trial:
    """One path with images, as we lay it out and as the model's processor does."""

    fan: Fan
    inputs: Mapping[str, Any]


def reason_not_to_share(vision: Vision, mode: SharedMode | None, trial: Trial) -> str | None:
    """Why paths with images cannot run in that mode. It raises if they cannot run at all."""
    stats, vision.stats = vision.stats, Stats()
    try:
        with suppress(Exception), _one_tower_layer(vision):
            return _ImageProbe(vision, trial).verdict(mode)
        with reworded(f"{type(vision.model).__name__} cannot be given images: ", Exception):
            return _ImageProbe(vision, trial).verdict(mode)
    finally:
        vision.stats = stats
        vision.forget()


class _ImageProbe(Comparison):
    def __init__(self, vision: Vision, trial: Trial) -> None:
        super().__init__(vision.backbone)
        self._vision, self._trial = vision, trial
        self._reference = self._unshared_values()

    def verdict(self, mode: SharedMode | None) -> str | None:
        fault: str | None = "its text does not run as a forest"
        if isinstance(mode, PackedMode):
            fault = self._fault("a test forest with images", lambda: self._packed(mode))
        if fault and (refusal := self._fault("a test with images", self._laid_out)):
            raise ValueError(refusal)
        return fault

    def _unshared_values(self) -> np.ndarray:
        found = OwnForward(self._vision).values(self._trial.inputs, len(self._trial.fan.stem), 0)
        return found[:, 0].double().cpu().numpy()

    def _packed(self, mode: PackedMode) -> np.ndarray:
        fan = self._trial.fan
        for picture in fan.pictures:
            self._vision.encoded(picture)  # which shows whether a pass may cut one
        tried = replace(
            mode,
            vision=self._vision,
            kernel=checked(mode.kernel),
            budget=Budget(min(fan.longest // 3 + 1, mode.budget.tokens)),
            stats=Stats(),
            cache=None,
        )
        return tried.start(scoring_forest([fan])).whole()().numpy()[:, 0]

    def _laid_out(self) -> np.ndarray:
        """With more tokens after it, which shows if text sees later text, as in PaliGemma."""
        fan = self._trial.fan
        path = fan.paths()[0]
        longer = replace(
            Fan.of_path(np.append(path, path[-4:]), len(fan.stem)), pictures=fan.pictures
        )
        return OwnForward(self._vision).read([longer], 0)().numpy()[:-4, 0]


@contextmanager
def _one_tower_layer(vision: Vision) -> Iterator[None]:
    """The tower is most of the work, and no part of what is tested. So its later layers only
    repeat the first one's output."""
    language = set(vision.backbone.body.modules())
    lists = (m for m in vision.model.modules() if isinstance(m, torch.nn.ModuleList))
    first, *later = max((m for m in lists if m not in language), key=_weights)
    outputs: dict[str, Any] = {}
    with ExitStack() as changes:
        hook = first.register_forward_hook(lambda *call: outputs.update(last=call[-1]))
        changes.enter_context(hook)
        for layer in later:
            changes.enter_context(replaced(layer, "forward", lambda *_, **__: outputs["last"]))
        yield


def _weights(layers: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in layers.parameters())
