"""Triton compiles for a named GPU without one, and reports the shared memory that it will need."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support import ROOT

pytest.importorskip("triton")

# Compute capability, the KiB of shared memory that one program may use, head widths, and whether to
# compile the other programs. Those ask the same of every GPU, and the smallest must fit them.
GPUS = {
    "L4": (89, 99, [64, 128, 256], True),
    "A100": (80, 163, [128, 256], False),
    "H100": (90, 227, [128, 256, 512], False),
}

# Shared memory and tensor cores are settled before the assembler optimises, which is slow.
COMPILING = {"TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}


def test_the_programs_fit_and_are_compiled_once_for_all_shapes_and_models():
    command = [sys.executable, "-m", "tests.engine.compile_for", json.dumps(GPUS)]
    compiled = json.loads(subprocess.check_output(command, env=os.environ | COMPILING, cwd=ROOT))
    for gpu, (_, kibibytes, widths, others) in GPUS.items():
        assert max(kernel["shared_memory"] for kernel in compiled[gpu]) <= kibibytes << 10
        half = [kernel for kernel in compiled[gpu] if kernel["dtype"] == "torch.bfloat16"]
        assert all(kernel["tensor_cores"] for kernel in half if kernel["program"] != "pick_logits")
        expected = [("attend", width) for width in widths]
        if others:  # the second 256 has a cap
            expected += [("attend", 256), ("reduce_logits", None), ("pick_logits", None)]
        assert Counter((kernel["program"], kernel["width"]) for kernel in half) == Counter(expected)
