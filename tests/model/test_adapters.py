import json

import peft
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import tiny
from prefixscore import Scorer, UsageError
from tests.batch.jobs import log_probs
from tests.support import eager_log_probs, near, save_model, tiny_module, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(folder, base, seed=0, *, module=None, tokens=(5, 6, 7), saving=None, **settings):
    """Gives the log-probability of the last of `tokens`, by PEFT's own forward."""
    module = module or tiny_module()
    torch.manual_seed(seed)
    settings = {"target_modules": ["v_proj"], "init_lora_weights": False} | settings
    adapted = peft.get_peft_model(module, peft.LoraConfig(**settings)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:  # as training would
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.peft_config["default"].base_model_name_or_path = base
    adapted.save_pretrained(folder, **saving or {})
    return eager_log_probs(adapted, tokens, len(tokens) - 1)[0]


def test_an_adapter_is_merged(tiny_model, tmp_path):
    expected = save_adapter(tmp_path, tiny_model)
    assert [expected] != near(eager_log_probs(tiny_module(), [5, 6, 7], 2))
    for scorer in (Scorer(tiny_model, adapter=tmp_path), Scorer(tmp_path)):
        assert scorer.score([5, 6], [[7]])[0].log_prob == near(expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_small_adapter_keeps_its_whole_effect_in_half_precision(dtype, tmp_path):
    """Each change to a weight is under half of its last digit, so merging would erase it."""
    module = tiny_module().to(getattr(torch, dtype))
    for layer in module.model.layers:
        layer.mlp.down_proj.weight.data.sign_().mul_(0.1875)
    base = save_model(tmp_path / "base", module)
    settings = peft.LoraConfig(r=1, lora_alpha=1, target_modules=["down_proj"])
    adapted = peft.get_peft_model(module, settings).eval()
    for layer in module.model.layers:
        layer.mlp.down_proj.lora_A["default"].weight.data.fill_(1)
        layer.mlp.down_proj.lora_B["default"].weight.data.fill_(torch.finfo(module.dtype).eps / 17)
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = Scorer(base, adapter=tmp_path / "adapter", dtype=dtype)._model.engine.backbone.model
    states = torch.ones(1, 48, dtype=module.dtype) * torch.arange(1, 49) % 7
    ours, theirs = (m.model.layers[0].mlp.down_proj for m in (loaded, module))
    with torch.no_grad():
        states = states.to(module.dtype)
        assert ours(states).equal(theirs(states)) and not ours(states).equal(
            theirs.base_layer(states)
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [5, 7]},
        {"use_dora": True},
    ],
    ids=str,
)
def test_an_unmerged_adapter_is_shared_and_gives_pefts_result(settings, tmp_path):
    module = tiny_module(tie_word_embeddings=True).half()
    base = save_model(tmp_path / "base", module)
    expected = save_adapter(tmp_path / "adapter", base, module=module, **settings)
    scorer = Scorer(tmp_path / "adapter", dtype="half")
    assert scorer.mode_reason.startswith("forest") and scorer.info.dtype == "float16"
    assert scorer.score([5, 6], [[7]])[0].log_prob == pytest.approx(expected, abs=0.01)


def test_an_adapter_on_another_adapter_is_refused(tiny_model, tmp_path):
    save_adapter(tmp_path / "first", tiny_model)
    save_adapter(tmp_path / "second", str(tmp_path / "first"))
    for model, adapter in (("first", tmp_path / "second"), ("second", None)):
        with pytest.raises(UsageError, match=r"first is itself an adapter, so .*second cannot"):
            Scorer(tmp_path / model, adapter=adapter)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("rows", [330, 310])
def test_both_tables_saved_whole_after_a_resize_give_pefts_result(rows, tied, tmp_path):
    module = tiny_module(tie_word_embeddings=tied)
    base = module.config.name_or_path = save_model(tmp_path / "base", module)
    module.name_or_path, tokens = base, (5, rows - 2, rows - 1)
    module.resize_token_embeddings(rows)
    both = ["embed_tokens", "lm_head"]
    expected = save_adapter(
        tmp_path / "a", base, module=module, tokens=tokens, modules_to_save=both
    )
    assert Scorer(tmp_path / "a").score(tokens[:2], [tokens[2:]])[0].log_prob == near(expected)


def test_a_jobs_workers_load_the_adapters_revision(tiny_model, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, expected = tmp_path / "models--our--adapter", {}
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(["main", "older"]):
        commit = str(seed) * 40
        (repository / "refs" / branch).write_text(commit)
        expected[branch] = save_adapter(repository / "snapshots" / commit, tiny_model, seed)
    assert expected["main"] != near(expected["older"])

    from prefixscore.harness import PrefixScoreLM

    harness = PrefixScoreLM(tiny_model, peft="our/adapter", revision="older")
    assert harness._loglikelihood_tokens([(None, [5, 6], [7])])[0][0] == near(expected["older"])
    assert harness.get_model_info()["peft_sha"] == "1" * 40

    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"prompt": [5, 6], "candidates": [[7]]}))
    for flags in (
        ["--model", "our/adapter", "--revision", "older"],
        ["--model", tiny_model, "--adapter", "our/adapter", "--adapter-revision", "older"],
    ):
        run = cli("score", rows, tmp_path / "out", *flags, "--no-ray", "--overwrite")
        assert run.status == 0, run.err
        assert log_probs(pq.read_table(tmp_path / "out")) == near([expected["older"]])


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [5, 7]},
        {"use_dora": True},
    ],
    ids=str,
)
def test_an_adapter_on_the_embeddings_or_the_head_gives_pefts_result(settings, tied, tmp_path):
    module = tiny_module(tie_word_embeddings=tied)
    base = save_model(tmp_path / "base", module)
    expected = save_adapter(tmp_path / "adapter", base, module=module, **settings)
    assert Scorer(tmp_path / "adapter").score([5, 6], [[7]])[0].log_prob == near(expected)


@pytest.mark.parametrize("tied", [True, False])
def test_an_adapters_tokenizer_added_tokens_and_template_win(tied, tmp_path):
    module, tokenizer = tiny_module(tie_word_embeddings=tied), tiny_tokenizer()
    base = save_model(tmp_path / "base", module)
    tokenizer.add_tokens(["<ask>", "<yes>"])
    tokenizer.chat_template = "{% for m in messages %}<ask>{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "adapter")
    module.resize_token_embeddings(len(tokenizer))
    tokens = tokenizer("<ask>late<ask><yes>")["input_ids"]
    saving = {"save_embedding_layers": True}
    expected = save_adapter(tmp_path / "adapter", base, module=module, tokens=tokens, saving=saving)
    scorer = Scorer(base, adapter=tmp_path / "adapter")
    assert scorer.score("<ask>late<ask>", ["<yes>"])[0].log_prob == near(expected)
    assert scorer._model.tokenizer.hf.chat_template == tokenizer.chat_template


def test_added_tokens_with_no_rows_in_the_head_are_refused(tiny_model, tmp_path):
    module = tiny_module()
    module.resize_token_embeddings(330)
    saving = {"save_embedding_layers": False}
    save_adapter(
        tmp_path, tiny_model, module=module, saving=saving, modules_to_save=["embed_tokens"]
    )
    with pytest.raises(UsageError, match="it adds tokens, but not their rows"):
        Scorer(tmp_path)


def test_weights_that_match_no_module_are_refused(tiny_model, tmp_path):
    save_adapter(tmp_path, tiny_model)
    file = tmp_path / "adapter_model.safetensors"
    save_file({k.replace(".layers.", ".blocks."): v for k, v in load_file(file).items()}, file)
    with pytest.raises(UsageError, match=r"match no module of the model: .*blocks\.0"):
        Scorer(tmp_path)


def test_virtual_tokens_are_refused(tiny_model, tmp_path):
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(tiny_module(), settings).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="PROMPT_TUNING adds virtual tokens"):
        Scorer(tiny_model, adapter=tmp_path)


def test_an_adapter_trained_on_a_vision_wrapper_finds_its_modules(tmp_path):
    module = tiny.tiny_model("qwen3_5")
    tiny.save(module, tmp_path / "base")
    expected = save_adapter(tmp_path / "adapter", str(tmp_path / "base"), module=module)
    assert Scorer(tmp_path / "adapter").score([5, 6], [[7]])[0].log_prob == near(expected)
