"""How many actors to run, and what each one gets."""

from dataclasses import dataclass

from prefixscore._batch.job import JobOptions
from prefixscore._errors import UsageError

_CPUS_PER_ACTOR = 8  # beyond this, more actors do better than more threads


@dataclass(frozen=True)
class Pool:
    initial: int
    largest: int | None
    """None lets the pool grow with the cluster."""
    cpus: float
    gpus: float


def plan_pool(
    nodes: list[dict[str, float]], device: str, options: JobOptions, *, can_grow: bool
) -> Pool:
    """`nodes` holds each live node's resources."""
    if device.startswith("cuda:"):
        raise UsageError("Ray gives each actor a GPU; choose among them with CUDA_VISIBLE_DEVICES")
    gpus = options.gpus_per_actor
    if gpus is None:
        present = any(node.get("GPU") for node in nodes)
        gpus = float(device == "cuda" or (device == "auto" and present))
    if device != "auto" and (device == "cuda") != (gpus > 0):
        raise UsageError(f"--device {device} does not go with --gpus-per-actor {gpus:g}")

    if gpus:
        cpus = 0.0  # the GPU is what an actor waits for
        room = sum(int(node.get("GPU", 0)) * int(1 / gpus) for node in nodes)
        if not can_grow and room < (options.actors or 1):
            raise UsageError(
                f"this machine's GPUs have room for {room} actors, not {options.actors or 1}"
            )
    else:
        sizes = [node["CPU"] for node in nodes if node.get("CPU")] or [_CPUS_PER_ACTOR]
        wanted = options.actors or max(len(sizes), int(sum(sizes) // _CPUS_PER_ACTOR))
        per_node = -(-wanted // len(sizes))
        cpus = min(sizes) // per_node or int(min(sizes) / per_node * 1000) / 1000
        room = sum(int(size / cpus) for size in sizes)
    largest = options.actors or (None if can_grow else room)
    return Pool(max(1, min(room, largest or room)), largest, cpus, gpus)
