import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel

from prefixscore import RowError, Scorer, UsageError
from prefixscore.tasks import ScoreTask
from tests.batch.jobs import log_probs
from tests.support import (
    CASES,
    SMALL,
    eager_log_probs,
    near,
    save_model,
    tiny_module,
    tiny_tokenizer,
)

TEXTS = st.lists(st.sampled_from([" the", " par", "cel", " ", "é"]), max_size=4).map("".join)
CANDIDATES = st.lists(TEXTS.filter(bool), min_size=1, max_size=6)


@given(st.lists(st.tuples(TEXTS, CANDIDATES), min_size=1, max_size=4))
def test_results_do_not_depend_on_the_batch_or_on_order(scorer, rows):
    table = pa.Table.from_pylist([{"prompt": p, "candidates": c} for p, c in rows])
    alone = [s.log_prob for p, c in rows for s in reversed(scorer.score(p, c[::-1]))]
    assert log_probs(scorer(table)) == near(alone)


@given(TEXTS, CANDIDATES, st.integers(1, 4))
def test_top_k_keeps_the_best_of_a_full_run(scorer, prompt, candidates, k):
    full, top = scorer.score(prompt, candidates), scorer.score(prompt, candidates, top_k=k)
    kept = sorted(range(len(full)), key=lambda index: -full[index].probability)[:k]
    share = sum(full[index].probability for index in kept)
    assert top.best == full.best
    for index, (ours, theirs) in enumerate(zip(top, full, strict=True)):
        expected = (theirs.log_prob, theirs.probability / share) if index in kept else (None, None)
        assert (ours.log_prob, ours.probability) == tuple(map(near, expected))
        assert ours.num_tokens == theirs.num_tokens


@pytest.mark.parametrize("normalize", ["token", "char"])
def test_normalize_changes_only_the_ranking(scorer, normalize):
    candidates = [" no", " the customer would like a refund"]
    plain, scores = (scorer.score("Say", candidates, normalize=n) for n in (None, normalize))
    sizes = [s.num_tokens for s in plain] if normalize == "token" else map(len, candidates)
    ranks = torch.tensor([s.log_prob / size for s, size in zip(plain, sizes, strict=True)])
    assert [s.probability for s in scores] == near(ranks.softmax(0).tolist())
    assert [s.log_prob for s in scores] == near([s.log_prob for s in plain])


def test_token_ids_are_joined_as_they_are(scorer):
    expected = sum(eager_log_probs(tiny_module(), [5, 6, 7, 8], 2))
    table = pa.table({"prompt": [[5, 6], [5, 9999]], "candidates": [[[7, 8]], [[7]]]})
    assert scorer.score([5, 6], [[7, 8]])[0].log_prob == near(expected)
    assert log_probs(scorer(table)) == near([expected])
    assert "id 9999 is outside" in scorer(table)["error"][1].as_py()


def test_truncation_is_asked_for_cuts_once_and_keeps_bos(scorer):
    prompt, candidates = [0, *range(10, 310), *range(10, 310)], [[7], [7, 8, 9]]
    with pytest.raises(RowError, match="604 tokens, but the model's context is 512"):
        scorer.score(prompt, candidates)
    cut = scorer.score(prompt, candidates, truncate="left")
    expected = scorer.score([0, *prompt[93:]], candidates)
    assert [s.log_prob for s in cut] == near([s.log_prob for s in expected])
    assert cut.warnings == ["truncated: 92 tokens were cut from the start of the prompt"]
    with pytest.raises(RowError, match="would not be enough"):
        scorer.score([5], [[7] * 512], truncate="left")


def test_a_token_across_the_join_gives_a_warning(scorer):
    assert scorer.score("I play th", ["e", " games"]).warnings[0].startswith("starts differ")
    assert scorer.score("I play", [" football", " games"]).warnings == []


@pytest.mark.parametrize(
    ("prompt", "candidates"),
    [
        ("a", "abc"),
        ("a", [1.5]),
        ("a", [[1]]),
        ([1], ["a"]),
        ([-1], [[1]]),
        (7, ["a"]),
        ("\ud800", ["a"]),
    ],
)
def test_a_row_of_the_wrong_types_is_a_row_error(scorer, prompt, candidates):
    with pytest.raises(RowError):
        scorer.score(prompt, candidates)


def test_a_non_finite_score_is_its_rows_error(tiny_model):
    scorer = Scorer(tiny_model)
    scorer._model.engine.backbone.body.embed_tokens.weight.data[4] = torch.inf
    table = scorer(pa.table({"prompt": [[3, 4], [3, 5]], "candidates": [[[6]], [[6]]]}))
    assert table["error"][0].as_py().startswith("non-finite score")
    assert log_probs(table) == near(eager_log_probs(tiny_module(), [3, 5, 6], 2))


def test_scoring_needs_no_ray_and_importing_needs_no_torch(tiny_model):
    program = (
        "import sys; sys.modules.update(ray=None, fastapi=None, pydantic=None);"
        "import prefixscore; assert 'torch' not in sys.modules;"
        "print(prefixscore.Scorer(sys.argv[1]).score('a', ['b']).best)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny_model]) == b"0\n"


def save_adapter(folder, base, seed=0):
    """Gives the adapted model's log-probability of token 7 after 5 and 6."""
    import peft

    module = tiny_module()
    torch.manual_seed(seed)
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(module, settings).eval()
    adapted.peft_config["default"].base_model_name_or_path = base
    adapted.save_pretrained(folder)
    return eager_log_probs(adapted, [5, 6, 7], 2)[0]


class TestLoading:
    @pytest.mark.parametrize(("kind", "name"), [("bert", "BertModel"), ("t5", "T5Model")])
    def test_other_kinds_of_model_are_refused_by_name(self, kind, name, tmp_path):
        AutoConfig.for_model(kind, architectures=[name]).save_pretrained(tmp_path)
        with pytest.raises(UsageError, match=f"is a {name}, not a causal language model"):
            Scorer(tmp_path)

    def test_an_audio_checkpoint_is_sent_to_its_own_command(self):
        with pytest.raises(UsageError, match="use it with audio-loss"):
            Scorer(CASES / "audio_tiny")

    def test_a_missing_head_is_never_made_up(self, tmp_path):
        save_model(tmp_path, AutoModel.from_config(AutoConfig.for_model("llama", **SMALL)))
        AutoConfig.for_model("llama", **SMALL).save_pretrained(tmp_path)
        with pytest.raises(UsageError, match=r"lm_head\.weight"):
            Scorer(tmp_path)

    def test_a_missing_tokenizer_or_chat_template_is_named(self, tmp_path):
        tiny_module("gpt2").save_pretrained(tmp_path)
        with pytest.raises(UsageError, match="cannot load the tokenizer"):
            Scorer(tmp_path)
        with pytest.raises(UsageError, match="needs a chat template"):
            Scorer("distilbert/distilgpt2", task=ScoreTask(chat=True))

    def test_an_adapter_is_merged(self, tiny_model, tmp_path):
        expected = save_adapter(tmp_path, tiny_model)
        assert [expected] != near(eager_log_probs(tiny_module(), [5, 6, 7], 2))
        for scorer in (Scorer(tiny_model, adapter=tmp_path), Scorer(tmp_path)):
            assert scorer.score([5, 6], [[7]])[0].log_prob == near(expected)

    def test_a_jobs_workers_load_the_adapters_revision(
        self, tiny_model, tmp_path, cli, monkeypatch
    ):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        repository, expected = tmp_path / "models--our--adapter", {}
        (repository / "refs").mkdir(parents=True)
        for seed, branch in enumerate(["main", "older"]):
            commit = str(seed) * 40
            (repository / "refs" / branch).write_text(commit)
            expected[branch] = save_adapter(repository / "snapshots" / commit, tiny_model, seed)
        assert expected["main"] != near(expected["older"])

        rows = tmp_path / "rows.jsonl"
        rows.write_text(json.dumps({"prompt": [5, 6], "candidates": [[7]]}))
        for flags in (
            ["--model", "our/adapter", "--revision", "older"],
            ["--model", tiny_model, "--adapter", "our/adapter", "--adapter-revision", "older"],
        ):
            run = cli("score", rows, tmp_path / "out", *flags, "--no-ray", "--overwrite")
            assert run.status == 0, run.err
            assert log_probs(pq.read_table(tmp_path / "out")) == near([expected["older"]])

    def test_remote_code_runs_only_when_trusted(self, tmp_path):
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

    def test_a_revision_is_pinned_to_its_commit(self):
        commit = Scorer("distilbert/distilgpt2", revision="main")._model.source.commit
        assert len(commit) == 40 and int(commit, 16)
