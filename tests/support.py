"""Tiny random models, and a reference that shares no code with the engine."""

import json
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
VOCABULARY = 320
TEXT = (
    "The parcel is late and the customer would like a refund. Which team should answer the "
    "message? It is about billing, delivery or the account. I play football on 12 days; yes or no"
)
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large enough that a wrong mask moves scores by whole nats
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}


def tiny_tokenizer():
    """Byte-level BPE with a chat template, which adds no special token by itself."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return tokenizer


def tiny_module(kind="llama", seed=0, **settings):
    """A random model that runs eager attention. A setting of None is left out."""
    torch.manual_seed(seed)
    settings = {name: value for name, value in (SMALL | settings).items() if value is not None}
    config = AutoConfig.for_model(kind, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_model(folder, module, tokenizer=None):
    module.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)


@torch.inference_mode()
def eager_log_probs(module, tokens, start):
    """The log-probability of each of tokens[start:], from one forward of that path alone."""
    ids = torch.tensor([list(map(int, tokens))])
    log_probs = module(input_ids=ids, use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return log_probs.gather(1, ids[0, 1:, None])[start - 1 :, 0].tolist()


def near(expected):
    """Within the float32 tolerance."""
    return None if expected is None else pytest.approx(expected, abs=1e-3, rel=1e-4)


def read_cases(name):
    return [json.loads(line) for line in (CASES / name).read_text("utf-8").splitlines()]
