"""How transformers is asked to load each scheme of quantisation."""

import copy
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

_PACKAGES = {
    "fp8": [],
    "mxfp4": [],
    "compressed-tensors": ["compressed_tensors"],
    "bitsandbytes": ["bitsandbytes"],
    "gptq": ["gptqmodel", "optimum"],
    "awq": ["gptqmodel"],
}
_HUB_KERNELS = ("fp8", "mxfp4")  # they run packed only by kernels that are fetched from the Hub
_PLAIN_BACKENDS = {"gptq": "torch", "awq": "torch_awq"}  # the others compute in half precision


@dataclass(frozen=True)
class Quantization:
    settings: dict[str, Any]

    @classmethod
    def of(cls, config: Any) -> "Quantization | None":
        settings = getattr(_owner(config), "quantization_config", None)
        return cls(dict(settings)) if settings else None

    @property
    def scheme(self) -> str:
        # bitsandbytes' oldest checkpoints do not name it.
        name = self.settings.get("quant_method", "bitsandbytes")
        return getattr(name, "value", name)

    def check(self) -> None:
        if self.scheme not in _PACKAGES:
            raise ValueError(f"only these schemes can be run: {', '.join(_PACKAGES)}")
        needed = ["accelerate", *_PACKAGES[self.scheme]]
        if missing := " ".join(name for name in needed if not find_spec(name)):
            raise ValueError(f"that needs more packages: pip install {missing}")
        if self.settings.get("transform_config"):
            raise ValueError("transformers would ignore its transform_config")

    def packed_bits(self, *, on_gpu: bool) -> int | None:
        """The fewest bits that a layer's weight takes on the device. None if it is unpacked."""
        if self.scheme == "compressed-tensors" or (self.scheme in _HUB_KERNELS and not on_gpu):
            return None
        is_narrow = self.scheme == "mxfp4" or self.settings.get("load_in_4bit")
        return self.settings.get("bits") or (4 if is_narrow else 8)

    def options(self, config: Any, device: Any, dtype: Any, *, has_room: bool) -> dict[str, Any]:
        """For `from_pretrained`. `has_room` says whether the weights would fit unpacked."""
        name, on_gpu = str(dtype).removeprefix("torch."), device.type == "cuda"
        changes: dict[str, Any] = {}
        if self.scheme in _HUB_KERNELS:
            changes["dequantize"] = has_room
        elif self.scheme == "bitsandbytes":
            changes["bnb_4bit_compute_dtype"] = name
        elif self.scheme == "awq" and on_gpu and name == "bfloat16":
            raise ValueError("a GPU cannot run that in bfloat16; use --dtype float16 or float32")
        elif self.scheme in _PLAIN_BACKENDS and (name == "float32" or not on_gpu):
            changes["backend"] = _PLAIN_BACKENDS[self.scheme]
        config = copy.deepcopy(config)
        _owner(config).quantization_config = self.settings | changes
        # Packed layers are laid out for the device that they load on.
        placed = {} if changes.get("dequantize") else {"device_map": {"": str(device)}}
        return {"config": config, **placed}

    def settle(self, module: Any, config: Any, dtype: Any) -> None:
        """Finish what transformers' loader has left undone."""
        if self.scheme == "bitsandbytes":
            _compute_in(module, dtype, saved=config.dtype)
        elif self.scheme == "compressed-tensors":
            _decompress(module, to_plain=not self._rounds_more_than_weights)

    @property
    def _rounds_more_than_weights(self) -> bool:
        groups = (self.settings.get("config_groups") or {}).values()
        return bool(self.settings.get("kv_cache_scheme")) or any(
            group.get("input_activations") or group.get("output_activations") for group in groups
        )


def _compute_in(module: Any, dtype: Any, saved: Any) -> None:
    for layer in module.modules():
        # Where a CPU has bfloat16 instructions, bitsandbytes would use them whatever the dtype.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    for weight in module.parameters():
        # transformers leaves those that are not quantised in the type that they were saved in.
        if weight.dtype == saved and not hasattr(weight, "quant_state"):
            weight.data = weight.data.to(dtype)


def _decompress(module: Any, *, to_plain: bool) -> None:
    """compressed-tensors does so on the first call, and wraps every module to offload it."""
    import torch
    from compressed_tensors.offload import remove_dispatch

    with torch.no_grad():
        module(input_ids=torch.zeros((1, 2), dtype=torch.long, device=module.device))
    remove_dispatch(module)
    if to_plain:
        module.is_quantized = False
        for layer in module.modules():
            vars(layer).pop("forward", None)


def _owner(config: Any) -> Any:
    return config if hasattr(config, "quantization_config") else config.get_text_config()
