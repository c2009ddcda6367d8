from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from prefixscore._engine.trie.fans import Compile
from prefixscore._errors import UsageError
from prefixscore._options import Options, option

DType = Literal["auto", "float32", "half", "bfloat16", "float16", "int16"]
Sharing = Literal["auto", "off"]

GPUS_PER_ACTOR_HELP = (
    "0 to 1. Default: 1 if the cluster has a GPU now, else 0. With --device cpu, it rehearses: "
    "Ray's GPUs are reserved, but the CPU computes."
)


@dataclass(frozen=True)
class ModelOptions(Options):
    """Which model to run, and how."""

    model: str = option(help="A Hugging Face Hub name, a folder, or a GGUF file.")
    revision: str | None = option(None, help="The model's branch, tag or commit on the Hub.")
    gguf_file: str | None = option(None, help="The GGUF file to load from the model's repository.")
    adapter: str | None = option(None, help="A PEFT adapter to merge in: a Hub name or a folder.")
    adapter_revision: str | None = option(None, help="The adapter's branch, tag or commit.")
    trust_remote_code: bool = option(False, help="Allow the model's repository to run its code.")
    device: str = option("auto", help="cpu, cuda, cuda:N, or auto for a GPU where there is one.")
    dtype: DType = option(
        "auto",
        help="auto is float32 on a CPU and half on a GPU: float16 if that is safe, else bfloat16. "
        "int16 is faster than float32 on an x86 CPU, and slightly less exact.",
    )
    compile: Compile = option(
        "auto", help="Compile the layers. auto does on a GPU, when serving or for a long job."
    )
    sharing: Sharing = option("auto", help="off computes every candidate's path whole.")
    max_batch_tokens: int | None = option(
        None,
        minimum=1,
        help="Tokens in the model at once. Default: what fits, to 4096 on a CPU or 16384 on a GPU.",
    )
    prefix_cache_mb: float | None = option(
        None,
        minimum=0,
        help="MiB for prompts kept across batches; 0 turns that off. "
        "Default: a fifth of the free memory, and on a CPU 512 at most.",
    )
    processor_options: Mapping[str, Any] | None = option(
        None, help="For the model's image processor, such as do_image_splitting=false. Repeatable."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapter_revision and not self.adapter:
            raise UsageError("--adapter-revision needs --adapter")


def check_gpu_share(share: float | None) -> None:
    if (share or 0) > 1:
        raise UsageError("--gpus-per-actor can be 1 at most: a model runs on one GPU")


def default_dtype(*, on_gpu: bool) -> DType:
    # Never the checkpoint's own: half precision is several times slower than float32 on most CPUs.
    return "half" if on_gpu else "float32"
