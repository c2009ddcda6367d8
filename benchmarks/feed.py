"""How busy a whole batch job keeps a simulated GPU, from reading rows to storing parts.

python -m benchmarks.feed [--rate TOKENS_A_SECOND]

The device is a clock. Each pass first costs the host a real 28-layer forward of one token, which
stands for launching its kernels, and then joins the device's queue. Reading results waits for it.
"""

import argparse
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import torch
from transformers import Qwen3Config, Qwen3Model

from benchmarks import host, workloads
from prefixscore._batch import stages
from prefixscore._cli.app import run
from prefixscore._engine import run as engine_run
from prefixscore._model import quiet_libraries

ROWS = {"labels": 24_000, "fewshot": 56_000, "endings": 24_000, "solo": 36_000}


class Device:
    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._launcher = Qwen3Model(Qwen3Config(**workloads.TINY | {"num_hidden_layers": 28}))
        self.first = self.free = self.busy = self._last_start = 0.0

    def queue(self, tokens: int) -> None:
        _sleep_until(self._last_start)  # CUDA's queue has room for the kernels of about one pass
        self._launcher(torch.zeros(1, 1, dtype=torch.long), use_cache=False)
        self._last_start = start = max(self.free, time.perf_counter())
        self.first, self.free = self.first or start, start + tokens / self._rate
        self.busy += tokens / self._rate

    def download(self, tensor):
        ready = self.free
        return lambda: _sleep_until(ready) or tensor


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.perf_counter()))


def busy_share(file: Path, model: str, rate: float, *flags: str) -> float:
    """Of the time from the device's first pass to its last."""
    device, load = Device(rate), stages.PartScorer.__init__

    def stubbed(scorer, *arguments, **keywords):
        load(scorer, *arguments, **keywords)
        host.stub(scorer, device.queue)

    with (
        tempfile.TemporaryDirectory() as output,
        mock.patch.object(stages.PartScorer, "__init__", stubbed),
        mock.patch.object(engine_run, "download", device.download),
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()) as said,
    ):
        command = ["score", str(file), output, "--model", model, "--no-ray", "--device", "cpu"]
        if run([*command, "--strict", f"--max-batch-tokens={host.GPU_PASS}", *flags]):
            raise SystemExit(said.getvalue())
    return device.busy / (device.free - device.first)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rate", type=float, default=250_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    quiet_libraries()
    torch.set_num_threads(1)
    print("| | one part at a time | two at a time, as on a GPU |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        model = workloads.save_with_tokenizer(Path(name, "model"), arguments.tokenizer)
        for shape, rows in ROWS.items():
            pq.write_table(workloads.generate(shape, rows), file := Path(name, "rows.parquet"))
            shares = [
                busy_share(file, model, arguments.rate, f"--rows-per-part={rows // 6}", *flags)
                for flags in ([], ["--gpus-per-actor=1"])
            ]
            print(f"| `{shape}` | {shares[0]:.0%} | {shares[1]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
