"""Whether a model's weights fit a device, found from its config before they are downloaded."""

import copy

import torch
from transformers import AutoModel

from prefixscore._engine.device.memory import free_bytes
from prefixscore._errors import UsageError
from prefixscore._model.checkpoint import Checkpoint


def check_room(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> bool:
    """Refuse a model that cannot fit. Gives whether it would fit with no weight packed."""
    layers, tables = _counts(checkpoint)
    free, whole = free_bytes(device), (layers + tables) * dtype.itemsize
    quantization = checkpoint.quantization
    bits = quantization and quantization.packed_bits(on_gpu=device.type == "cuda")
    least = layers * bits // 8 + tables * dtype.itemsize if bits else whole
    if least > free:
        name = str(dtype).removeprefix("torch.")
        advice = "; --dtype half would halve that" * (dtype == torch.float32 and not bits)
        raise UsageError(
            f"{checkpoint.name} does not fit on {device}: its weights take {least / 2**30:,.1f} "
            f"GiB in {name}, and {free / 2**30:,.1f} GiB is free{advice}"
        )
    return whole <= free


def _counts(checkpoint: Checkpoint) -> tuple[int, int]:
    """The language model's weights in its layers, and in its embeddings and output head."""
    try:
        config = copy.deepcopy(checkpoint.config.get_text_config())
        with checkpoint.loading("config"), torch.device("meta"):
            body = AutoModel.from_config(config, trust_remote_code=False)
        table = body.get_input_embeddings().weight.numel()
    except (UsageError, AttributeError, NotImplementedError):
        return 0, 0  # only its own class can build it, and loading will tell
    classes = "".join(checkpoint.config.architectures or ())
    has_head = "Classification" not in classes and not getattr(config, "tie_word_embeddings", True)
    return body.num_parameters() - table, table * (1 + has_head)
