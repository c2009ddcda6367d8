import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModel

from benchmarks import tiny
from prefixscore import RowError, Scorer, UsageError
from prefixscore.tasks import ScoreTask
from tests.batch.jobs import save_rows
from tests.support import (
    CASES,
    SMALL,
    eager_log_probs,
    near,
    save_model,
    tiny_module,
    tiny_tokenizer,
)


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("kind", "name"), [("bert", "BertModel"), ("t5", "T5Model")])
def test_other_kinds_of_model_are_refused_by_name(kind, name, tmp_path):
    AutoConfig.for_model(kind, architectures=[name]).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=f"is a {name}, not a causal language model"):
        Scorer(tmp_path)


def test_an_audio_checkpoint_is_sent_to_its_own_command():
    with pytest.raises(UsageError, match="use it with audio-loss"):
        Scorer(CASES / "audio_tiny")


def test_a_missing_head_is_never_made_up(tmp_path):
    save_model(tmp_path, AutoModel.from_config(AutoConfig.for_model("llama", **SMALL)))
    AutoConfig.for_model("llama", **SMALL).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"lm_head\.weight"):
        Scorer(tmp_path)


def test_a_missing_tokenizer_or_chat_template_is_named(tmp_path):
    tiny_module("gpt2").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="cannot load the tokenizer"):
        Scorer(tmp_path)
    with pytest.raises(UsageError, match="needs a chat template"):
        Scorer("distilbert/distilgpt2", task=ScoreTask(chat=True))


def test_remote_code_runs_only_when_trusted(tmp_path):
    save_model(tmp_path, tiny_module(), tiny_tokenizer())
    Path(tmp_path, "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig): model_type = 'own'\n"
        "class Own(LlamaForCausalLM): config_class = Config\n"
    )
    config = json.loads((tmp_path / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(UsageError, match="--trust-remote-code"):
        Scorer(tmp_path)
    assert Scorer(tmp_path, trust_remote_code=True).mode == "shared"


def test_a_revision_is_pinned_to_its_commit():
    commit = Scorer("distilbert/distilgpt2", revision="main").info.revision
    assert len(commit) == 40 and int(commit, 16)


def test_weights_that_the_model_does_not_use_are_named(score, tmp_path, caplog):
    folder = save_model(tmp_path / "model", tiny_module())
    file = Path(folder, "model.safetensors")
    save_file(load_file(file) | {"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}, file)
    run = score(save_rows(tmp_path / "in.parquet", 2), model=folder)
    note = "has weights that the model does not use: model.layers.0.self_attn.q_proj.bias"
    assert run.status == 0 and note in caplog.text


@pytest.mark.parametrize("prompt", ["The parcel is", "<a>The parcel is", "<a><b>The parcel is"])
def test_two_opening_tokens_are_both_added_once(prompt, tmp_path):
    module, tokenizer = tiny_module(vocab_size=330, max_position_embeddings=16), tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<a>", "<b>"]})
    special = [("<a>", 320), ("<b>", 321), ("<|end|>", 0)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<a> <b> $A <|end|>", special_tokens=special
    )
    scorer = Scorer(save_model(tmp_path, module, tokenizer))
    tokens, late = (tokenizer(text)["input_ids"][:-1] for text in ("The parcel is", " late"))
    assert tokens[:2] == [320, 321]
    expected = sum(eager_log_probs(module, tokens + late[2:], len(tokens)))
    assert scorer.score(prompt, [" late"])[0].log_prob == near(expected)
    assert scorer.score("", [" late"])[0].log_prob == near(sum(eager_log_probs(module, late, 2)))
    whole = tokenizer("The parcel is" * 9 + " late")["input_ids"][:-1]
    expected = sum(eager_log_probs(module, whole[:2] + whole[-14:], 18 - len(late)))
    [cut] = scorer.score(prompt + "The parcel is" * 8, [" late"], truncate="left")
    assert cut.log_prob == near(expected)


def test_a_tekken_tokenizer_gives_mistrals_own_tokens(tmp_path):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    module = tiny_module("mistral", vocab_size=131072)
    module.save_pretrained(tmp_path)
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    theirs, scorer = MistralTokenizer.from_file(tmp_path / "tekken.json"), Scorer(tmp_path)
    encode = theirs.instruct_tokenizer.tokenizer.encode
    tokens = encode("'The' 12 cafés, McDonald's late", bos=True, eos=False)
    [score] = scorer.score("'The' 12 cafés, McDonald's", [" late"])
    assert [score.log_prob] == near(eager_log_probs(module, tokens, len(tokens) - 1))

    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Late?"}])
    tokens = theirs.encode_chat_completion(request).tokens + encode("Yes", bos=False, eos=False)
    [score] = scorer.score("Late?", ["Yes"], chat=True)
    assert [score.log_prob] == near(eager_log_probs(module, tokens, len(tokens) - 1))


def test_yarn_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
    module = tiny_module("qwen2", max_position_embeddings=32, rope_parameters=rope)
    scorer, tokens = Scorer(save_model(tmp_path, module)), list(range(3, 131))
    [score] = scorer.score(tokens[:-1], [tokens[-1:]])
    assert [score.log_prob] == near(eager_log_probs(module, tokens, 127))
    with pytest.raises(RowError, match="129 tokens, but the model's context is 128"):
        scorer.score(tokens, [[5]])


@pytest.mark.parametrize(
    "file", ["config.json", "temperatures.json", "chat_template.jinja", "tokenizer_config.json"]
)
def test_a_hubs_error_is_not_a_missing_file(file, hub, tiny_model):
    hub.add("our/model", tiny_model)
    hub.failing = file
    with pytest.raises(UsageError, match=f"cannot fetch {file} of 'our/model': .*500"):
        Scorer("our/model")
    hub.failing = None
    assert Scorer("our/model").score("Late?", ["yes"], chat=True).best == 0
    hub.stop()
    assert Scorer("our/model").mode == "shared"


@pytest.mark.parametrize("kept", [0, 4, 100, -100])
@pytest.mark.parametrize("command", ["score", "decide"])
def test_a_truncated_file_of_weights_is_named(kept, command, tiny_model, tmp_path, cli):
    source = tiny_model if command == "score" else CASES / "decision_tiny"
    file = shutil.copytree(source, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    rows = tmp_path / "in.jsonl"
    rows.write_text('{"prompt": "a", "candidates": ["b"], "state": "a", "questions": []}')
    run = cli(command, rows, tmp_path / "out", "--model", file.parent, "--no-ray")
    assert run.status == 2 and "cut short or damaged" in run.err, run.err


@pytest.mark.parametrize("where", ["", "    def forward(self, *_, **__):\n        "])
def test_a_missing_package_is_named(where, tmp_path):
    save_model(tmp_path, tiny_module())
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM):\n    pass\n"
        f"{where}__import__('fast_kernels')\n"
    )
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Own"})
    with pytest.raises(UsageError, match="No module named 'fast_kernels'"):
        Scorer(tmp_path, trust_remote_code=True)


def test_a_vision_tower_takes_no_memory_and_its_placeholder_is_a_row_error(tmp_path):
    wrapper = tiny.tiny_model("gemma4")
    tiny.save(wrapper, tmp_path / "gemma4")
    with pytest.raises(RowError, match="media placeholder"):
        Scorer(tmp_path / "gemma4").score([5, wrapper.config.image_token_id], [[6]])

    wrapper = tiny.tiny_model("mistral3")
    tiny.save(wrapper, tmp_path / "mistral3")
    loaded = Scorer(tmp_path / "mistral3")._model.engine.backbone.model
    text = {*wrapper.model.language_model.parameters(), *wrapper.lm_head.parameters()}
    assert loaded.num_parameters() == sum(map(torch.numel, text)) < wrapper.num_parameters()


def test_threads_that_load_in_different_dtypes_leave_the_default_alone(tiny_model):
    dtypes = ["bfloat16", "float16", "float32"] * 2
    with ThreadPoolExecutor(3) as pool:
        scorers = list(pool.map(lambda dtype: Scorer(tiny_model, dtype=dtype), dtypes))
    assert torch.get_default_dtype() == torch.float32
    assert [str(s._model.engine.backbone.dtype) for s in scorers] == [f"torch.{d}" for d in dtypes]


def test_results_do_not_depend_on_the_default_dtype_that_another_load_has_set(scorer):
    decider, question = (
        Scorer(CASES / "decision_tiny"),
        {"question": "Late?", "options": ["a", "b"]},
    )

    def results():
        [answer] = decider.decide("It is late.", [question])
        return [scorer.score([5, 6], [[7, 8]])[0].log_prob, answer["top_probability"]]

    before = results()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert results() == pytest.approx(before, abs=1e-5)
    finally:
        torch.set_default_dtype(torch.float32)
