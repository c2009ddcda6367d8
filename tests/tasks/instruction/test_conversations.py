import json

import pyarrow as pa
import pytest
import torch

from prefixscore import Scorer, UsageError
from prefixscore.samples import InstructionDataset
from prefixscore.tasks import InstructionSamplesTask, LossTask
from tests.support import CASES, near, tiny_module, tiny_tokenizer

MASKED = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content | trim }}{% for call in m.tool_calls %}call {{ call.name }}{% endfor %}<|end|>\n"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>\n{% endif %}{% endfor %}"
)
FORGETFUL = (
    "{% for m in messages %}<{{ m.role }}>\n{{ '' }}{% if loop.last and '</think>' in m.content %}"
    "{{ m.content }}{% else %}{{ m.content.split('</think>')[-1].lstrip() }}{% endif %}"
    "<|end|>{% if loop.last %}<stop>{% endif %}{% endfor %}"
)


def talk(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


TALKS = [
    talk("yes", "yes", "Is the parcel late?", " It is late. \n"),
    [{"role": "system", "content": "Be brief"}, *talk("Say é", "é 日本", "Thanks")],
    [*talk("Track it"), {"role": "assistant", "content": "", "tool_calls": [{"name": "track"}]},
     {"role": "tool", "content": "late"}, {"role": "assistant", "content": "Late"}],
]  # fmt: skip


def labelled_runs(sample):
    marked = [token if token >= 0 else 1 for token in sample["labels"]]
    return [run for run in tiny_tokenizer().decode(marked).split("!") if run]


def run(model, task, talks, column="messages"):
    return Scorer(model, task=task)(pa.table({column: list(map(json.dumps, talks))})).to_pylist()


def test_labels_are_the_templates_own_mask_and_the_loss_is_transformers(tiny_model):
    samples = run(tiny_model, InstructionSamplesTask(chat_template=MASKED, max_length=128), TALKS)
    losses, module = run(tiny_model, LossTask(chat_template=MASKED), TALKS), tiny_module()
    for messages, sample, loss in zip(TALKS, samples, losses, strict=True):
        own = tiny_tokenizer().apply_chat_template(
            messages, chat_template=MASKED, return_dict=True, return_assistant_tokens_mask=True
        )
        labels = [
            t if m else -100 for t, m in zip(own["input_ids"], own["assistant_masks"], strict=True)
        ]
        assert sample["input_ids"][: len(labels)] == own["input_ids"]
        assert sample["labels"] == labels + [-100] * (128 - len(labels))
        tensors = {
            key: torch.tensor([sample[key]]) for key in ("input_ids", "attention_mask", "labels")
        }
        assert loss["loss"] == near(module(**tensors).loss.item())
        assert loss["num_tokens"] == sum(own["assistant_masks"])
    last = run(tiny_model, LossTask(chat_template=MASKED, turns="last"), TALKS)
    assert [len(row["turn_losses"]) for row in losses] == [2, 1, 2]
    assert [row["loss"] for row in last] == near([row["turn_losses"][-1] for row in losses])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (FORGETFUL, ["one<|end|>", "<think>b</think>\ntwo<|end|><stop>"]),
        (
            (CASES / "chat_templates/channels.jinja").read_text(),
            ["<think>a</think>\none</turn>\n", "<think>b</think>\ntwo</turn>\n"],
        ),
    ],
)
def test_a_template_that_rewrites_earlier_turns(template, expected, tiny_model):
    messages = talk("one", "<think>a</think>\none", "two", "<think>b</think>\ntwo")
    [sample] = run(tiny_model, InstructionSamplesTask(chat_template=template), [messages])
    assert labelled_runs(sample) == expected


def test_sharegpt_rows_bad_rows_and_the_dataset(tiny_model, tmp_path):
    shared = [{"from": "human", "value": "Late?"}, {"from": "gpt", "value": "Yes"}]
    task = InstructionSamplesTask(chat_template=MASKED)
    good, silent, text = run(tiny_model, task, [shared, shared[:1], "Hello"], "conversations")
    assert labelled_runs(good) == ["Yes<|end|>\n"]
    assert silent["error"].startswith("no labels") and text["error"].startswith("bad messages")
    (tmp_path / "in.json").write_text(json.dumps([{"conversations": shared}]))
    [item] = InstructionDataset(tmp_path / "in.json", tiny_model, chat_template=MASKED)
    assert item["labels"].tolist() == good["labels"]
    with pytest.raises(UsageError, match="--ifd is for instructions"):
        run(tiny_model, LossTask(ifd=True), TALKS)
