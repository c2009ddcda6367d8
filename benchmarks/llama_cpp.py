"""llama.cpp as a contender, with flash attention, for a model of Llama's design."""

import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa


class LlamaCpp(ExitStack):
    """`prefix` has its bin, include and lib. `split` gives a row's paths and where each starts."""

    def __init__(self, prefix: Path, module, split: Callable, folder: Path) -> None:
        super().__init__()
        self._split, self._program = split, folder / "llama_cpp"
        source, lib = Path(__file__).with_suffix(".c"), prefix.resolve() / "lib"
        flags = f"-O3 -march=native -ffast-math -I{prefix}/include -L{lib} -Wl,-rpath,{lib}"
        command = ["cc", source, "-o", self._program, *flags.split(), "-lllama", "-lggml", "-lm"]
        subprocess.run(command, check=True)
        self._files = {dtype: folder / f"{dtype}.gguf" for dtype in ("float32", "int8")}
        _write_gguf(module, self._files["float32"])
        command = [prefix / "bin" / "llama-quantize", *self._files.values(), "Q8_0"]
        subprocess.run(command, check=True, capture_output=True)

    def scorer(self, dtype: str, workers: int, threads: int) -> Callable:
        command = [self._program, self._files[dtype], str(threads)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        processes = [
            self.enter_context(subprocess.Popen(command, text=True, **pipes))
            for _ in range(workers)
        ]
        return lambda table: self._score(processes, table)

    def _score(self, processes: list, table: pa.Table) -> list[float]:
        paths = [one for row in table.to_pylist() for one in zip(*self._split(**row), strict=True)]
        shares = [[] for _ in processes]
        for number in sorted(range(len(paths)), key=lambda n: -len(paths[n][0])):
            min(shares, key=lambda share: sum(len(paths[n][0]) for n in share)).append(number)
        for process, share in zip(processes, shares, strict=True):
            numbers = [len(share)]
            for path, start in map(paths.__getitem__, share):
                numbers += len(path), start, *path
            print(*numbers, file=process.stdin, flush=True)
        totals = {}
        for process, share in zip(processes, shares, strict=True):
            totals.update(zip(share, map(float, process.stdout.readline().split()), strict=True))
        return [totals[number] for number in range(len(paths))]


def _write_gguf(module, file: Path) -> None:
    """With no tokenizer, since it is given token ids."""
    import gguf

    config, writer = module.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in module.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
