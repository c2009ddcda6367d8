"""The check at load: a small branching forest must give what separate forwards give."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from prefixscore._engine.choose.witness import Witness
from prefixscore._engine.device.memory import Budget
from prefixscore._engine.device.widening import HALF, InFloat32
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.hf.precision import float32_tolerance, half_tolerance, usual_drift
from prefixscore._engine.hf.recurrence import state_bytes
from prefixscore._engine.kernels.check import checked
from prefixscore._engine.kernels.interface import CannotShareError, Kernel
from prefixscore._engine.packed.cache import PrefixCache, bytes_per_token
from prefixscore._engine.packed.mode import Layouts, PackedMode
from prefixscore._engine.packed.states import StatePool
from prefixscore._engine.run import SharedMode
from prefixscore._engine.trie.fans import Fan, Stats
from prefixscore._engine.trie.forest import scoring_forest
from prefixscore._engine.unpacked.forked import ForkedMode
from prefixscore._engine.unpacked.plain import OneByOne, PaddedBatches
from prefixscore._engine.unpacked.plan import Costs
from prefixscore._engine.unpacked.states import StateCache, StateSize, state_distance
from prefixscore._errors import first_line

_AMPLE = 1 << 62
_DRAWS = 3
_STATES = 3  # the prompts end or part in three places


class Comparison(ABC):
    """Judges a way of running some paths by what the model's own forward gives for them."""

    _reference: np.ndarray

    def __init__(self, backbone: Backbone) -> None:
        self._backbone, self._is_half = backbone, backbone.dtype in HALF
        self._rounds = self._is_half or backbone.int16_errors is not None

    @abstractmethod
    def _unshared_values(self) -> np.ndarray: ...

    def _fault(self, trial: str, measure: Callable[[], np.ndarray]) -> str | None:
        try:
            found = measure()
            difference = np.abs(found - self._reference)
        except CannotShareError as error:
            return str(error)
        except Exception as error:  # whatever unknown model code raises, its own forward works
            error = getattr(error, "inner_exception", error)  # a compiler's, within torch's own
            return f"{trial} fails with {type(error).__name__}: {first_line(error)}"
        if (difference <= float32_tolerance(self._reference)).all():
            return None
        if self._rounds and self._is_only_rounding(found):
            return None
        return f"{trial} differs from separate forwards by {difference.max():.2g}"

    def _is_only_rounding(self, found: np.ndarray) -> bool:
        """The worst token allows much, so the middle one must be about as close as unshared."""
        ours, own = np.abs(found - self._reference), self._plain_errors
        return all(of(ours) <= half_tolerance(of(own), 1) for of in (np.max, np.median))

    @cached_property
    def _plain_errors(self) -> np.ndarray:
        if self._backbone.int16_errors is not None:  # its float32 weights are gone
            return self._backbone.int16_errors
        try:
            with InFloat32():
                exact = self._unshared_values()
        except Exception:  # no room for one layer in float32, or code that needs its dtype
            return np.array(usual_drift(self._backbone.dtype))
        return np.abs(self._reference - exact)


class Probe(Comparison):
    """Its paths take every shortcut that real rows do. They have unread prompts and unequal
    lengths, they are cut into several passes, and they run again from the prefix cache."""

    layouts: Layouts
    """Of the forest that was tried last."""

    def __init__(self, backbone: Backbone, longest: int) -> None:
        super().__init__(backbone)
        self._top = None if backbone.head is None else 0  # with no head, states are compared
        # On a GPU the forest spans several of the fused kernel's blocks.
        length = min(192 if backbone.device.type == "cuda" else 16, longest)
        self._budget = min(2 * length, longest)
        start, fork = max(1, length * 3 // 8), length * 3 // 4
        self._read_in_common = fork - start
        for seed in range(_DRAWS):  # one token that overflows says nothing about sharing
            self._fans = self._drawn(seed, length, start, fork)
            self._reference = self._unshared_values()
            if np.isfinite(self._reference).all():
                break

    def _drawn(self, seed: int, length: int, start: int, fork: int) -> list[Fan]:
        backbone = self._backbone
        usable = np.setdiff1d(np.arange(backbone.vocabulary), backbone.placeholders)
        tokens = np.random.default_rng(seed).choice(usable, size=(5, length)).astype(np.int32)
        if isinstance(pad := getattr(backbone.config, "pad_token_id", None), int) and pad in usable:
            tokens[0, 1] = pad  # some models leave it out when they count positions
        tokens[1, :fork] = tokens[0, :fork]
        tokens[2, :4], tokens[4, :4] = tokens[0, :4], tokens[3, :4]
        shapes = [(length, start), (length, start), (length - 2, fork), (fork, 1), (6, 2)]
        return [
            Fan.of_path(row[: max(end, first + 1)], first)
            for row, (end, first) in zip(tokens, shapes, strict=True)
        ]

    def looks_ahead(self) -> bool:
        """Whether a token's score depends on the tokens after it."""
        if self._backbone.head is None:
            return False
        each = len(self._fans[0].branches.values)
        first, second = self._reference[: 2 * each].reshape(2, -1)[:, : self._read_in_common]
        return bool(np.abs(first - second).max(initial=0) > (0.5 if self._rounds else 1e-2))

    def packing_fault(self, mode: PackedMode) -> str | None:
        """Why sharing in this way is wrong on this model, or None if it is right."""
        return self._fault("a test forest", lambda: self._packed(mode, checked(mode.kernel)))

    def compiling_fault(self, mode: PackedMode) -> str | None:
        """Compile its layers, and say why they are not to be used."""

        def measure() -> np.ndarray:
            compiled = mode.compile()
            found = self._packed(mode, mode.kernel)
            if compiled.misses:
                raise CannotShareError("its graphs do not hold for other inputs")
            return found

        return self._fault("a compiled forest", measure)

    def forking_fault(self) -> str | None:
        def measure() -> np.ndarray:
            self._check_states()
            size = StateSize.of(self._backbone)
            mode = ForkedMode(
                self._backbone,
                Budget(self._budget),
                Stats(),
                cache=StateCache(_AMPLE, size),
                costs=Costs(2),  # so low that even these short paths are forked
                size=size,
                batch_bytes=_AMPLE,
            )
            return self._shared(mode)

        return self._fault("a test of forks", measure)

    def padding_fault(self) -> str | None:
        mode = PaddedBatches(self._backbone, Stats(), Costs(_AMPLE), Budget(_AMPLE), _AMPLE)
        return self._fault("a padded batch", lambda: self._unshared(mode))

    def _packed(self, mode: PackedMode, kernel: type[Kernel]) -> np.ndarray:
        tried = replace(mode, kernel=kernel, stats=Stats(), fewest_in_a_lane=1)
        tried.budget, self.layouts = Budget(self._budget), tried.layouts()
        layout, recurrent = self.layouts
        room = self._budget * (bytes_per_token(layout) + 64)
        if not recurrent:
            tried.cache = PrefixCache(room, layout)
            return self._shared(tried)

        # Short paths must also cross chunks, and be handed on both as states and as inputs.
        states = StatePool(_STATES * state_bytes(recurrent), recurrent, spacing=1)
        tried.cache, states.most_new = PrefixCache(room, layout, states), _STATES
        tried.budget = Budget(max(1, self._budget * 3 // 8))
        tried.chunk, tried.inputs_in_a_state = max(2, self._budget // 8), self._budget // 8
        if tried.compiled:  # a witness would not fit the graphs
            return self._shared(tried)
        witness = Witness(scoring_forest(self._fans, self._top))
        return self._shared(replace(tried, witness=witness.for_pass), witness.check)

    def _check_states(self) -> None:
        """A state that a model drops may barely move a short test's scores, so compare states."""
        backbone = self._backbone
        tokens = torch.from_numpy(self._fans[0].paths()[0]).to(backbone.device, torch.long)[None]
        _, whole = backbone.run_on(None, tokens, keep=True)
        in_pieces = None
        for piece in tokens.tensor_split([-3, -2], dim=1):
            _, in_pieces = backbone.run_on(in_pieces, piece, keep=True)
        if state_distance(whole, in_pieces) > (0.25 if self._is_half else 0.01):
            raise CannotShareError("its cache does not carry its whole state")

    def _unshared_values(self) -> np.ndarray:
        return self._unshared(OneByOne(self._backbone, Stats()))

    def _unshared(self, mode: OneByOne) -> np.ndarray:
        values = mode.read(self._fans, self._top)().numpy()
        return values if self._top is None else values[:, 0].astype(np.float64)

    def _shared(self, mode: SharedMode, check: Callable[[], None] = lambda: None) -> np.ndarray:
        forest, runs = scoring_forest(self._fans, self._top), []
        for _ in ("cold", "cached"):
            runs.append(mode.start(forest).whole()().numpy())
            check()
        values = np.stack(runs)
        return values if self._top is None else values[..., 0]
