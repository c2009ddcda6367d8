"""Compiles the fused kernel for GPUs that are not here, and prints what came of it as JSON.

python -m tests.engine.compile_for '{"NAME": [CAPABILITY, SHARED_KIB, [WIDTH, ...], OTHERS]}'

It needs a process of its own, since Triton either interprets or compiles for a whole process.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from prefixscore._engine.kernels import fused, triton_programs
from prefixscore._engine.kernels.head import LinearHead
from prefixscore._engine.kernels.interface import LayerRule
from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.forest import scoring_forest


def compile_for(capability, kibibytes, widths, others):
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps a target for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled = {}

    def compile_only(program, grid, *arguments, **constants):
        kernel = getattr(triton_programs, program).warmup(*arguments, grid=grid, **constants)
        for tensor in arguments:
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.zero_()
        compiled[kernel.hash] = {
            "program": program,
            "width": constants.get("WIDTH"),
            "dtype": str(arguments[0].dtype),
            "shared_memory": kernel.metadata.shared,
            "tensor_cores": "mma" in kernel.asm["ptx"],
        }

    fused._launch, fused._shared_memory = compile_only, lambda _: kibibytes << 10
    cases = [(width, torch.bfloat16) for width in widths] + [(128, torch.float32)] * others
    # Forests of every awkward size, on models of other heads, windows, sinks and vocabularies.
    for tokens, heads, key_heads, window in [(1, 1, 1, 9), (16, 16, 8, 4), (333, 9, 3, 999)]:
        forest = scoring_forest([Fan.of_path(np.zeros(tokens + 1, np.int32), 1)])
        nodes = np.arange(tokens)
        kernel = fused.FusedKernel(forest, nodes, nodes, torch.device("cpu"))
        sinks = torch.zeros(heads) if heads == 9 else None
        rule = LayerRule(lambda b, h, q, k, size=window: k > q - size, 1 / heads, None, sinks)
        for width, dtype in cases:
            query, key = (torch.zeros(tokens, n, width, dtype=dtype) for n in (heads, key_heads))
            kernel(query, key, key, rule)
            head = LinearHead(torch.zeros(1000 + heads, heads * 64, dtype=dtype), None, 1 / heads)
            if others:
                kernel.read(head, torch.zeros(tokens, heads * 64, dtype=dtype), nodes, nodes)
    if others:
        query = torch.zeros(tokens, 1, 256, dtype=torch.bfloat16)  # as Gemma 2 has it
        kernel(query, query, query, LayerRule(rule.predicate, 1.0, 50.0, None))
    return list(compiled.values())


if __name__ == "__main__":
    print(json.dumps({name: compile_for(*gpu) for name, gpu in json.loads(sys.argv[1]).items()}))
