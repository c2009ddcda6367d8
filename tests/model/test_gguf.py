import json
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

from prefixscore import Scorer, UsageError
from prefixscore.harness import PrefixScoreLM
from tests.model.schemes import dense_module, gguf
from tests.support import TEXT, eager_log_probs, near, tiny_tokenizer

TOKENS = list(range(5, 105))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf"
    gguf(path, dense_module())
    return path


def own_forward(file):
    options = {"gguf_file": file.name, "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(file.parent, **options)


def token_scores(scorer):
    [score] = scorer.score(TOKENS[:1], [TOKENS[1:]], token_logprobs=True)
    return [token.log_prob for token in score.tokens]


def test_a_file_matches_transformers_whatever_lies_beside_it(file, tmp_path):
    (copy := tmp_path / file.name).write_bytes(file.read_bytes())
    for name in ("config.json", "tokenizer.json", "adapter_config.json"):
        (tmp_path / name).write_text('{"base_model_name_or_path": "another/model"}')
    scorer = Scorer(copy)
    assert (scorer.info.name, scorer.info.quantization) == (str(copy), "gguf")
    assert scorer.info.kernel == "tiled"
    assert token_scores(scorer) == near(eager_log_probs(own_forward(file), TOKENS, 1))
    tokenizer, original = scorer._model.tokenizer.hf, tiny_tokenizer()
    assert tokenizer.encode(f"{TEXT}<|end|>") == original.encode(f"{TEXT}<|end|>")
    assert tokenizer.chat_template == original.chat_template


def test_a_job_takes_one_file_of_a_repository_and_does_not_resume_with_another(
    file, hub, score, tmp_path
):
    (folder := tmp_path / "repository" / "Q8").mkdir(parents=True)
    for name in ("a.gguf", "b.gguf"):
        (folder / name).write_bytes(file.read_bytes())
    hub.add("acme/tiny-GGUF", folder.parent)
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "The", "candidates": [" parcel"]}')

    def run(*flags):
        return score(rows, *flags, model="acme/tiny-GGUF")

    assert "needs --gguf-file" in run().err
    assert "the Hub gave no c.gguf" in run("--gguf-file", "c.gguf").err
    assert run("--gguf-file", "Q8/a.gguf").status == 0
    [[found]] = pq.read_table(tmp_path / "out")["scores"].to_pylist()
    assert found["log_prob"] == near(Scorer(file).score("The", [" parcel"])[0].log_prob)
    manifest = json.loads(next((tmp_path / "out").glob("_manifest*")).read_text())
    assert manifest["model"] == "acme/tiny-GGUF/Q8/a.gguf"
    other = run("--gguf-file", "Q8/b.gguf")
    assert other.status == 2 and "--overwrite" in other.err


def test_lm_eval_takes_the_arguments_of_its_own_backend(file):
    model = PrefixScoreLM(str(file.parent), gguf_file=file.name)
    [(found, _)] = model._loglikelihood_tokens([(None, TOKENS[:5], TOKENS[5:])])
    assert found == near(sum(eager_log_probs(own_forward(file), TOKENS, 5)))


@pytest.mark.parametrize(
    ("rope", "keys"),
    [
        ({"rope_type": "llama3", **LLAMA3, **TRAINED}, None),
        ({"rope_type": "linear", "factor": 8.0}, {"type": "linear", "factor": 8.0}),
        (
            {"rope_type": "yarn", "factor": 8.0, **TRAINED},
            {"type": "yarn", "factor": 8.0, "original_context_length": 64},
        ),
    ],
)
def test_rope_scaling_is_applied(rope, keys, tmp_path):
    scaled, plain = dense_module(rope_parameters=rope | {"rope_theta": 1e4}), dense_module()
    if keys:
        extras = {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    else:
        divisors = plain.model.rotary_emb.inv_freq / scaled.model.rotary_emb.inv_freq
        extras = {"rope_freqs.weight": divisors.numpy()}
    gguf(file := tmp_path / "scaled.gguf", plain, **extras)
    unscaled = own_forward(file)
    scaled.load_state_dict(unscaled.state_dict())
    scorer, expected = Scorer(file), eager_log_probs(scaled, TOKENS, 1)
    assert scorer.mode == "shared"
    assert token_scores(scorer) == near(expected) != eager_log_probs(unscaled, TOKENS, 1)


def test_a_file_that_asks_for_bos_gets_it_unless_lm_eval_is_told_otherwise(tmp_path):
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 0}
    file, own = gguf(tmp_path / "a.gguf", dense_module(), **keys), tiny_tokenizer().encode("The")
    assert Scorer(file)._model.tokenizer.hf.encode("The") == [0, *own]
    assert PrefixScoreLM(file, add_bos_token=False).tokenizer.encode("The") == own


def test_digits_are_split_as_the_file_says(tmp_path):
    tokenizer = tiny_tokenizer()
    assert len(tokenizer.encode("12")) == 1
    scorer = Scorer(gguf(tmp_path / "a.gguf", dense_module(), pre="smollm"))
    assert scorer.score("The", ["12"])[0].num_tokens == 2


@pytest.mark.parametrize(
    ("extras", "cause"),
    [
        ({"pre": "deepseek-coder"}, "splits text by the rule 'deepseek-coder'"),
        ({"rope_factors_long.weight": np.ones(8, np.float32)}, "ignore its RoPE scaling"),
        ({"llama.rope.scaling.type": "longrope"}, "ignore its RoPE scaling"),
    ],
)
def test_what_transformers_would_misread_is_refused(extras, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        Scorer(gguf(tmp_path / "a.gguf", dense_module(), **extras))


@pytest.mark.parametrize("kept", [0, 100, -1000])
def test_a_file_that_is_cut_short_is_refused(kept, file, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UsageError, match="cut short or damaged"):
        Scorer(cut)


def test_a_missing_file_or_package_is_named(file, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"none\.gguf': there is no such file"):
        Scorer(tmp_path / "none.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UsageError, match="needs the gguf extra"):
        Scorer(file)
