"""How many actors to run, and what each one gets."""

import math
from dataclasses import dataclass, replace

from prefixscore._batch.options import JobOptions
from prefixscore._errors import UsageError
from prefixscore._model import ModelOptions

_CPUS_PER_ACTOR = 8  # one for each lane
_BYTES_BESIDE_WEIGHTS = 2 << 30
_CPUS_BESIDE_AN_UNSEEN_GPU = 4  # what the smallest GPU machines of the large clouds have


@dataclass(frozen=True)
class Pool:
    initial: int
    largest: int | None
    """None lets the pool grow with the cluster."""
    cpus: float
    gpus: float

    @property
    def room(self) -> dict[str, float]:
        """One actor's resources, as Ray names them."""
        return {name: amount for name, amount in (("GPU", self.gpus), ("CPU", self.cpus)) if amount}

    def placed(self, model: ModelOptions) -> ModelOptions:
        """An actor with no GPU of its own keeps off its node's."""
        return replace(model, device="cpu") if model.device == "auto" and not self.gpus else model


def plan_pool(
    nodes: list[dict[str, float]],
    device: str,
    options: JobOptions,
    weight_bytes: float = 0,
    *,
    can_grow: bool,
) -> Pool:
    """`nodes` holds each live node's resources."""
    if device.startswith("cuda:"):
        raise UsageError("Ray gives each actor a GPU; choose among them with CUDA_VISIBLE_DEVICES")
    gpus = options.gpus_per_actor
    if gpus is None:
        present = any(node.get("GPU") for node in nodes)
        gpus = float(device == "cuda" or (device == "auto" and present))
    if device not in ("auto", "cpu") and (device == "cuda") != (gpus > 0):
        raise UsageError(f"--device {device} does not go with --gpus-per-actor {gpus:g}")

    if gpus:
        # An actor's tokenizer gets the CPUs that go with its share of a node's GPUs.
        slots = [int(node.get("GPU", 0)) * int(1 / gpus) for node in nodes]
        shares = [node.get("CPU", 0) / n for node, n in zip(nodes, slots, strict=True) if n]
        share = min(shares, default=_CPUS_BESIDE_AN_UNSEEN_GPU * gpus)
        cpus, room = _rounded_down(min(share, _CPUS_PER_ACTOR)), sum(slots)
        if not can_grow and room < (options.actors or 1):
            raise UsageError(
                f"this machine's GPUs have room for {room} actors, not {options.actors or 1}"
            )
    else:
        sizes = [node["CPU"] for node in nodes if node.get("CPU")] or [_CPUS_PER_ACTOR]
        wanted = options.actors or max(len(sizes), int(sum(sizes) // _CPUS_PER_ACTOR))
        per_node = -(-wanted // len(sizes))
        if not options.actors:  # each has its own weights, so a large model gets fewer, wider ones
            memory = min(
                (n.get("memory", math.inf) for n in nodes if n.get("CPU")), default=math.inf
            )
            per_node = int(max(1, min(per_node, memory / (weight_bytes + _BYTES_BESIDE_WEIGHTS))))
        cpus = _rounded_down(min(sizes) / per_node)
        room = sum(int(size / cpus) for size in sizes)
    largest = options.actors or (None if can_grow else room)
    return Pool(max(1, min(room, largest or room)), largest, cpus, gpus)


def rehearsed_gpus(device: str, gpus_per_actor: float | None, actors: int | None = None) -> int:
    """How many logical GPUs a rehearsal needs, or 0 if this is none."""
    if device != "cpu" or not gpus_per_actor:
        return 0
    return math.ceil((actors or 1) / int(1 / gpus_per_actor))


def _rounded_down(cpus: float) -> float:
    return int(cpus) or int(cpus * 1000) / 1000
