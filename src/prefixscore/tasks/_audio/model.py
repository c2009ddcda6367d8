"""An OmniVoice checkpoint: a transformers backbone with attention both ways, and audio heads."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig

from prefixscore._engine.device.transfers import without_cudnn_attention
from prefixscore._engine.device.widening import InFloat32
from prefixscore._engine.trie.fans import Limits
from prefixscore._errors import UsageError
from prefixscore._model import Model
from prefixscore._model.source import Source
from prefixscore._model.weights import load_body
from prefixscore.tasks._audio.config import read_audio_config
from prefixscore.tasks._audio.sample import AudioSample


class AudioModel:
    def __init__(self, model: Model) -> None:
        if model.options.dtype == "int16":
            raise UsageError("--dtype int16 is for models that read text, and not for audio-loss")
        self.config = read_audio_config(model)
        self._device, self._stats = model.device, model.stats
        on_cpu = self._device.type == "cpu"
        self._budget = model.options.max_batch_tokens or (1024 if on_cpu else 16384)
        with model.checkpoint.loading("weights"):
            weights = _read_weights(model.checkpoint.source)
            config, loader = AutoConfig.for_model(**self.config.backbone), model.loader
            backbone = loader.with_headroom(
                lambda: load_body(config, weights, "llm.", dtype=loader.dtype)[0]
            )
            self._backbone = backbone.to(self._device)
            self._embeddings = self._table(weights, "audio_embeddings.weight")
            self._heads = self._table(weights, "audio_heads.weight")
        model.limits = Limits(
            getattr(self._backbone.config, "max_position_embeddings", None),
            len(self._backbone.get_input_embeddings().weight),
        )
        self._lock = threading.Lock()

    @torch.inference_mode()
    def loss_sums(self, samples: Sequence[AudioSample]) -> NDArray[np.float64]:
        """[samples, codebooks]: the cross-entropy, summed over the labelled cells."""
        sums = np.zeros((len(samples), self.config.codebooks))
        lengths = {i: len(s.audio_mask) for i, s in enumerate(samples) if (s.labels >= 0).any()}

        def compute(chosen: dict[int, int], budget: int) -> None:
            for batch in batches_within(chosen, budget):
                states = self._hidden_states([samples[index] for index in batch])
                for i, hidden in zip(batch, states, strict=True):
                    sums[i] = self._cross_entropy(hidden[: lengths[i]], samples[i].labels)

        with self._lock, without_cudnn_attention():
            compute(lengths, self._budget)
            if self._heads.dtype == torch.float16:
                overflowed = {i: n for i, n in lengths.items() if not np.isfinite(sums[i]).all()}
                with InFloat32():
                    compute(overflowed, self._budget // 2)
            self._stats.path_tokens += sum(lengths.values())
            self._stats.computed_tokens += sum(lengths.values())
        return sums

    def _hidden_states(self, samples: Sequence[AudioSample]) -> Tensor:
        embedded = [self._embed(sample) for sample in samples]
        inputs = pad_sequence(embedded, batch_first=True)
        count, longest, _ = inputs.shape
        # A 4-D mask takes the place of the causal one. It hides only the padding.
        mask = inputs.new_zeros(count, 1, 1, longest)
        for row, sequence in zip(mask, embedded, strict=True):
            row[..., len(sequence) :] = torch.finfo(mask.dtype).min
        return self._backbone(
            inputs_embeds=inputs, attention_mask=mask.expand(-1, -1, longest, -1), use_cache=False
        ).last_hidden_state

    def _embed(self, sample: AudioSample) -> Tensor:
        """[length, hidden]. A sample's text comes before its audio."""
        text = torch.as_tensor(sample.input_ids[0, ~sample.audio_mask], device=self._device)
        audio = torch.as_tensor(sample.input_ids[:, sample.audio_mask], device=self._device)
        codebooks = torch.arange(len(audio), device=self._device)[:, None]
        frames = self._embeddings[codebooks, audio].sum(0)
        return torch.cat([self._backbone.get_input_embeddings()(text), frames])

    def _cross_entropy(self, hidden: Tensor, labels: NDArray[np.int64]) -> list[float]:
        sums = []
        for head, row in zip(self._heads, labels, strict=True):
            positions = np.flatnonzero(row >= 0)
            logits = functional.linear(hidden[torch.from_numpy(positions)].float(), head.float())
            targets = torch.as_tensor(row[positions], device=self._device)
            sums.append(functional.cross_entropy(logits, targets, reduction="sum"))
        return torch.stack(sums).tolist()

    def _table(self, weights: dict[str, Tensor], name: str) -> Tensor:
        """[codebooks, vocabulary, hidden], from the codebooks' rows laid end to end."""
        like = self._backbone.get_input_embeddings().weight
        shape = self.config.codebooks * self.config.vocabulary, like.shape[1]
        if name not in weights or weights[name].shape != shape:
            raise ValueError(f"the checkpoint has no {name} of shape {shape}")
        return weights[name].to(like).unflatten(0, (self.config.codebooks, -1))


def batches_within(lengths: dict[int, int], budget: int) -> Iterator[list[int]]:
    """Keys of like length, as many as fit the budget with padding. A longer one goes alone."""
    batch: list[int] = []
    for key in sorted(lengths, key=lambda key: lengths[key]):
        if batch and (len(batch) + 1) * lengths[key] > budget:
            yield batch
            batch = []
        batch.append(key)
    if batch:
        yield batch


def _read_weights(source: Source) -> dict[str, Tensor]:
    names = ["model.safetensors"]
    if not source.file(names[0]) and (index := source.read_json("model.safetensors.index.json")):
        names = sorted(set(index["weight_map"].values()))
    weights: dict[str, Tensor] = {}
    for name in names:
        if (path := source.file(name)) is None:
            raise ValueError(f"it has no {name}")
        weights |= load_file(path)
    return weights
