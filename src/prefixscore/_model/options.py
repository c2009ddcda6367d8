from dataclasses import dataclass
from typing import Literal

from prefixscore._errors import UsageError
from prefixscore._options import check_options, option

DType = Literal["auto", "float32", "bfloat16", "float16"]
Sharing = Literal["auto", "off"]


@dataclass(frozen=True)
class ModelOptions:
    """Which model to run, and how."""

    model: str = option(help="A Hugging Face Hub name, or a folder.")
    revision: str | None = option(None, help="The model's branch, tag or commit on the Hub.")
    adapter: str | None = option(None, help="A PEFT adapter to merge in: a Hub name or a folder.")
    adapter_revision: str | None = option(None, help="The adapter's branch, tag or commit.")
    trust_remote_code: bool = option(False, help="Allow the model's repository to run its code.")
    device: str = option("auto", help="cpu, cuda, cuda:N, or auto for a GPU where there is one.")
    dtype: DType = option("auto", help="auto is bfloat16 on a GPU and float32 on a CPU.")
    sharing: Sharing = option("auto", help="off runs one forward for each candidate.")
    max_batch_tokens: int | None = option(
        None,
        minimum=1,
        help="Tokens in the model at once. Default: 1024 to 2048 on a CPU, 16384 on a GPU.",
    )
    prefix_cache_mb: float = option(
        512, minimum=0, help="Memory for prompts kept across batches, in MiB. 0 turns it off."
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.adapter_revision and not self.adapter:
            raise UsageError("--adapter-revision needs --adapter")


def default_dtype(*, on_gpu: bool) -> DType:
    # Never the checkpoint's own: bfloat16 is several times slower than float32 on most CPUs.
    return "bfloat16" if on_gpu else "float32"
