"""Triton compiles for a named GPU without one, and reports the shared memory that it will need."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support import ROOT

pytest.importorskip("triton")

# Compute capability, the KiB of shared memory that one program may use, and head widths.
GPUS = {
    "L4": (89, 99, [64, 128, 256]),
    "A100": (80, 163, [64, 128, 256]),
    "H100": (90, 227, [64, 128, 256, 512]),
}


@pytest.mark.parametrize("gpu", GPUS)
def test_the_programs_fit_and_are_compiled_once_for_all_shapes_and_models(gpu):
    capability, kibibytes, widths = GPUS[gpu]
    command = [sys.executable, "-m", "tests.engine.compile_for", capability, kibibytes << 10]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    compiled = json.loads(
        subprocess.check_output(map(str, [*command, *widths]), env=environment, cwd=ROOT)
    )
    assert max(kernel["shared_memory"] for kernel in compiled) <= kibibytes << 10

    half = [kernel for kernel in compiled if kernel["dtype"] == "torch.bfloat16"]
    assert all(kernel["tensor_cores"] for kernel in half if kernel["program"] != "pick_logits")
    expected = [("attend", width) for width in widths]
    expected += [("attend", 256), ("reduce_logits", None), ("pick_logits", None)]  # 256 with a cap
    assert Counter((kernel["program"], kernel["width"]) for kernel in half) == Counter(expected)
