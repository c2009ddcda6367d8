"""The kernels that one layer launches, and the bytes that they move, eager and compiled.

python -m benchmarks.kernels [--device cuda]

The layer has Qwen3-0.6B's shape, in float16. Nothing is timed.

Eager, a kernel is a call of a torch operator that is no view, and it moves all of its inputs and
outputs. Compiled, a kernel is a node of Inductor's schedule after fusion, and it moves what
Inductor says that it reads and writes. On both sides attention is one kernel, and the bytes leave
out the products, which are attention and the linear layers.
"""

import argparse
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
import transformers
from torch._inductor import config as inductor
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks import workloads
from prefixscore._engine.device.transfers import upload
from prefixscore._engine.hf.attention import Pass
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.hf.compiled import CompiledLayers
from prefixscore._model import quiet_libraries

PRODUCTS = ("mm", "addmm", "linear", "attend")


@dataclass
class Count:
    kernels: list[str] = field(default_factory=list)
    moved: int = 0

    def add(self, name: str, moved: int) -> None:
        self.kernels.append(name)
        self.moved += 0 if name in PRODUCTS else moved


class EagerCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = Count()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        inputs, outputs = (list(filter(torch.is_tensor, tree_leaves(v))) for v in (args, result))
        given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        is_view = all(tensor.untyped_storage().data_ptr() in given for tensor in outputs)
        if (operator._schema.is_mutable or not is_view) and any(t.numel() for t in outputs):
            self.count.add(operator._opname, sum(tensor.nbytes for tensor in inputs + outputs))
        return result


def run_layer(backbone: Backbone, tokens: int, on_attend=lambda: None, compiled=None) -> None:
    def attend(query, key, value, rule):
        on_attend()
        with _disable_current_modes():
            return torch.zeros_like(query)

    places = upload(np.arange(tokens), backbone.device)
    one_pass = Pass(attend, [], places[:0], None, places[:2])
    backbone.run_pass(places % 7, places, one_pass, skip=False, compiled=compiled)


def count_eager(backbone: Backbone, tokens: int) -> Count:
    [layer], counter = backbone.layers, EagerCounter()
    with mock.patch.object(layer, "forward", contextmanager(_within)(counter)(layer.forward)):
        run_layer(backbone, tokens, lambda: counter.count.add("attend", 0))
    return counter.count


def _within(mode):
    with mode:
        yield


def count_compiled(backbone: Backbone) -> tuple[Count, int]:
    count, compiled = Count(), CompiledLayers()

    def note(schedule):
        for node in schedule:
            if node.is_extern():
                if operator := getattr(node.node, "op_overload", None):
                    count.add(operator._opname, node.get_read_write_buffers_sizes())
            elif not isinstance(node, NopKernelSchedulerNode):
                count.add("fused", node.get_read_write_buffers_sizes())
        return schedule

    with (
        inductor.patch(_post_fusion_custom_pass=note, fx_graph_cache=False),
        compiled.warming_up(512) as tokens,
    ):
        run_layer(backbone, tokens, compiled=compiled)
    return count, tokens


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    quiet_libraries()
    shape = workloads.QWEN3_06B | {"num_hidden_layers": 1, "vocab_size": 8}
    module = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**shape))
    backbone = Backbone(module.to(device, torch.float16))
    compiled, tokens = count_compiled(backbone)
    eager = count_eager(backbone, tokens)

    print(f"| One Qwen3-0.6B layer, {device.type} | Eager | Compiled | Share |\n|---|--:|--:|--:|")
    figures = {
        "Kernels": lambda count: len(count.kernels),
        "Products among them": lambda count: sum(name in PRODUCTS for name in count.kernels),
        "KB a token outside the products": lambda count: count.moved / tokens / 1000,
    }
    for label, of in figures.items():
        print(
            f"| {label} | {of(eager):.0f} | {of(compiled):.0f} | {of(compiled) / of(eager):.0%} |"
        )


if __name__ == "__main__":
    main()
