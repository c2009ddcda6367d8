"""lm-eval's own command line gives the same numbers with `prefixscore` as with `hf`."""

import json
from functools import partialmethod
from types import SimpleNamespace

import pytest

from prefixscore import UsageError
from tests.support import TEXT, near

QUESTIONS = [
    "Which team?",
    "",
    "Trailing space ",
    "Two newlines\n\n",
    TEXT * 2,
    TEXT + " ",
    "<|end|>Go",
]
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
TASKS = {
    "choice": CHOICE,
    "shots": CHOICE | {"num_fewshot": 2, "fewshot_split": "test"},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}} end",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


@pytest.fixture
def evaluate(cli, tiny_model, tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    # Indexing lm-eval's thousands of own tasks would take most of the time.
    only_ours = partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", only_ours)
    rows = [
        {"text": text, "choices": ["billing", "a refund", "a"], "label": 1} for text in QUESTIONS
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {
        "data_files": {"test": str(tmp_path / "rows.jsonl")},
        "cache_dir": str(tmp_path / "data"),
    }
    source = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))

    def run(model, arguments, *flags):
        out = tmp_path / model
        tasks = ",".join(str(tmp_path / f"{name}.yaml") for name in TASKS)
        arguments = f"pretrained={tiny_model},dtype=float32,{arguments}"
        common = ["--tasks", tasks, "--device", "cpu", "--log_samples", "--output_path", out]
        assert (
            cli("lm-eval", "--model", model, "--model_args", arguments, *common, *flags).status == 0
        )
        metrics = json.loads(next(out.glob("*/results*")).read_text())["results"]
        lines = [line for file in sorted(out.glob("*/samples*")) for line in file.open()]
        return metrics, [answer for line in lines for answer in json.loads(line)["filtered_resps"]]

    return run


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [("max_length=80", []), ("max_length=300,add_bos_token=False", ["--apply_chat_template"])],
)
def test_metrics_and_samples_equal_those_of_hf(evaluate, arguments, flags):
    (hf_metrics, theirs), (metrics, ours) = (
        evaluate(m, arguments, *flags) for m in ("hf", "prefixscore")
    )
    assert metrics.keys() == TASKS.keys() and len(ours) == 7 * len(QUESTIONS)
    for task in TASKS:
        numbers = {k: near(v) for k, v in hf_metrics[task].items() if isinstance(v, float)}
        assert numbers and metrics[task] == hf_metrics[task] | numbers
    for our, their in zip(ours, theirs, strict=True):
        if isinstance(their, list):
            assert (float(our[0]), our[1]) == (near(float(their[0])), their[1])
        else:
            assert float(our) == near(float(their))


@pytest.mark.parametrize("add_bos_token", [None, True])
def test_bos_and_a_full_context_on_a_real_tokenizer(add_bos_token, tmp_path):
    from lm_eval.models.huggingface import HFLM
    from transformers import AutoTokenizer

    from prefixscore.harness import PrefixScoreLM
    from tests.support import save_model, tiny_module

    module = tiny_module("gpt2", vocab_size=50257, max_position_embeddings=60)
    folder = save_model(tmp_path, module, AutoTokenizer.from_pretrained("distilbert/distilgpt2"))
    requests = [SimpleNamespace(args=(text, end)) for text in QUESTIONS for end in (" a b", " c")]
    theirs = HFLM(folder, add_bos_token=add_bos_token, device="cpu").loglikelihood(requests)
    for sharing in ("auto", "off"):
        model = PrefixScoreLM(folder, add_bos_token=add_bos_token, sharing=sharing)
        ours = model.loglikelihood(requests)
        assert [total for total, _ in ours] == near([total for total, _ in theirs])


def test_the_request_cache_is_filled_and_generation_is_refused(tiny_model, tmp_path):
    from lm_eval.api.model import CachingLM

    from prefixscore.harness import PrefixScoreLM

    model = PrefixScoreLM(tiny_model)
    cached = CachingLM(model, str(tmp_path / "cache.db"))
    request = SimpleNamespace(args=("Which", " team"), task_name="story")
    [answer] = model.loglikelihood([request])
    computed = model._model.stats.computed_tokens
    assert cached.loglikelihood([request]) == [answer]
    assert model._model.stats.computed_tokens == computed
    with pytest.raises(UsageError, match=r"story needs generated text.*--model hf"):
        model.generate_until([request])


def test_it_takes_a_tokenizer_and_template_arguments_and_describes_itself_as_hf_does(tmp_path):
    from lm_eval.models.huggingface import HFLM

    from prefixscore.harness import PrefixScoreLM
    from tests.support import tiny_module, tiny_tokenizer

    tiny_module().save_pretrained(tmp_path / "weights")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{{ enable_thinking }} {{ effort }}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    arguments = {"enable_thinking": False, "chat_template_args": {"effort": "low"}, "device": "cpu"}
    arguments |= {"pretrained": str(tmp_path / "weights"), "tokenizer": str(tmp_path / "tokenizer")}
    ours, theirs = PrefixScoreLM(**arguments), HFLM(**arguments)
    chat = [{"role": "user", "content": "Which team?"}]
    prompt = theirs.apply_chat_template(chat)
    assert ours.apply_chat_template(chat) == prompt and prompt.endswith("False low")
    requests = [SimpleNamespace(args=(prompt, " billing"))]
    assert ours.loglikelihood(requests)[0][0] == near(theirs.loglikelihood(requests)[0][0])
    assert ours.get_model_info() == theirs.get_model_info() | {"model_dtype": "torch.float32"}
    assert PrefixScoreLM(**arguments | {"tokenizer": tokenizer}).apply_chat_template(chat) == prompt
    with pytest.raises(UsageError, match="enable_thinking=True is for generated text"):
        PrefixScoreLM(**arguments | {"enable_thinking": True})
