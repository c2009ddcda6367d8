"""The four shapes of work, generated from a seed, and random-weight models to run them on."""

import random
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

WORDS = (  # noqa: SIM905
    "account answer bank before bright card change city close cold country day door early field "
    "friend garden give green hand help house keep large late letter light make market money "
    "morning move music night number open order paper people place plan question read river road "
    "school send small start station story street table take think time train travel water window"
).split()


@dataclass(frozen=True)
class RowCounts:
    """The baselines share nothing between rows, so fewer rows give their rate."""

    ours: int = 32
    kv_fork: int = 32
    lm_eval: int = 32


SHAPES = {
    "labels": RowCounts(32, 4, 1),
    "fewshot": RowCounts(128, 16, 16),
    "endings": RowCounts(48, 48, 48),
    "solo": RowCounts(40, 40, 40),
}


def read(path: Path, rows: int) -> pa.Table:
    return pq.read_table(path, columns=["prompt", "candidates"]).slice(0, rows)


def tables(files: list[Path], rows: int) -> dict[str, pa.Table]:
    """The first rows of each file or, with no file, that many of each shape."""
    if files:
        return {file.stem: read(file, rows) for file in files}
    return {shape: generate(shape, rows) for shape in SHAPES}


def lone_calls() -> pa.Table:
    """Rows of about seven new tokens, each to be scored in a call of its own."""
    prompts = [f"{number}. The capital of Italy is" for number in range(10, 42)]
    return pa.table({"prompt": prompts, "candidates": [[" Rome", " Paris"]] * len(prompts)})


def generate(shape: str, rows: int) -> pa.Table:
    draw = random.Random(shape)

    def words(least: int, most: int) -> str:
        return "".join(f" {word}" for word in draw.choices(WORDS, k=draw.randint(least, most)))

    if shape == "labels":  # one long header, a short message, 77 labels
        header, labels = words(345, 345), [words(2, 4) for _ in range(77)]
        made = [(f"{header}\nMessage:{words(8, 20)}\nIntent:", labels) for _ in range(rows)]
    elif shape == "fewshot":  # one of two headers, a question, 4 one-token answers
        headers, letters = [words(300, 300), words(420, 420)], [" A", " B", " C", " D"]
        made = [(f"{draw.choice(headers)}\n{words(40, 80)}\nAnswer:", letters) for _ in range(rows)]
    elif shape == "endings":  # a short context, 4 long endings
        made = [(words(20, 70), [words(15, 40) for _ in range(4)]) for _ in range(rows)]
    else:  # one response a row: almost nothing to share
        made = [(words(15, 70), [words(10, 110)]) for _ in range(rows)]
    return pa.table(list(map(list, zip(*made, strict=True))), names=["prompt", "candidates"])


QWEN3_06B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN3_8B = QWEN3_06B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
QWEN35_08B = {  # three linear-attention layers in every four
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
HYBRID_130M = {  # the same at half its width
    "model_type": "qwen3_5_text",
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}
TINY = {
    "vocab_size": 1024,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}

TINY_HYBRID = TINY | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def config_of(shape: dict, **settings):
    """A Qwen3's, unless the shape names another type."""
    from transformers import AutoConfig

    return AutoConfig.for_model(**{"model_type": "qwen3"} | shape | settings)


def save_random_model(folder: Path, shape: dict, texts: list[str]) -> str:
    """A Qwen3 with random weights, and a tokenizer trained on `texts`. Nothing is downloaded."""
    import torch
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    Qwen3ForCausalLM(Qwen3Config(**shape)).save_pretrained(folder)
    trained_tokenizer(texts, shape["vocab_size"]).save_pretrained(folder)
    return str(folder)


def trained_tokenizer(texts: list[str], most_tokens: int):
    from transformers import Qwen2Tokenizer

    size = min(most_tokens, 32768)
    return Qwen2Tokenizer().train_new_from_iterator(texts, size, show_progress=False)


def save_with_tokenizer(folder: Path, tokenizer: str, shape: dict = TINY) -> str:
    """A model with random weights, by default a tiny Qwen3, and the tokenizer of a real model."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(tokenizer)
    loaded.save_pretrained(folder)
    torch.manual_seed(0)
    config = config_of(shape, vocab_size=len(loaded))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
