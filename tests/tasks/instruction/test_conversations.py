import json

import pyarrow as pa
import pytest
import torch

from prefixscore import Scorer, UsageError
from prefixscore.samples import InstructionDataset
from prefixscore.tasks import InstructionSamplesTask, LossTask
from tests.support import CASES, TEXT, near, read_cases, tiny_module, tiny_tokenizer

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
    with pytest.raises(UsageError, match="--ifd is for one response"):
        LossTask(ifd=True, chat=True, turns="all")


BRIEF = {"role": "system", "content": "Be brief"}
CALLS = (CASES / "faults/tool_calls.jinja").read_text()


@pytest.mark.parametrize("template", [MASKED, FORGETFUL])
@pytest.mark.parametrize(
    ("row", "options", "messages", "turns"),
    [
        ({}, {}, talk("Say", " it "), "last"),
        ({}, {"append_eos": True}, talk("Say", " it "), "last"),
        ({"input": "now"}, {}, talk("Say\nnow", " it "), "last"),
        ({"output": "<think>a</think>b"}, {}, talk("Say", "<think>a</think>b"), "last"),
        (
            {"system": "Be brief"},
            {"template": "{instruction}!"},
            [BRIEF, *talk("Say!", " it ")],
            "all",
        ),
        ({"history": [["a", "b"]]}, {}, talk("a", "b", "Say", " it "), "last"),
        ({"history": talk("a", "b")}, {"turns": "all"}, talk("a", "b", "Say", " it "), "all"),
    ],
)
def test_an_instruction_under_chat_is_the_same_row_as_messages(
    row, options, messages, turns, template, scorer
):
    task = InstructionSamplesTask(chat=True, chat_template=template, **options)
    [found] = scorer([{"instruction": "Say", "output": " it "} | row], task=task)
    task = InstructionSamplesTask(chat_template=template, turns=turns)
    [expected] = scorer([{"messages": messages}], task=task)
    assert (found["input_ids"], found["labels"]) == (expected["input_ids"], expected["labels"])
    assert "<|end|>" in labelled_runs(found)[-1]


def test_a_response_may_continue_a_reply_and_eos_closes_an_open_turn(scorer):
    bare = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    task = InstructionSamplesTask(chat=True, chat_template=bare, append_eos=True)
    [found] = scorer([{"instruction": talk("Late?", "It is"), "output": " late"}], task=task)
    assert labelled_runs(found) == [" late<|end|>"]


def test_a_chat_can_be_cut_and_has_an_ifd(scorer):
    rows = [{"instruction": TEXT * times, "output": "yes"} for times in (20, 2000)]
    long, huge = scorer(rows, task=LossTask(chat=True, truncate="left", ifd=True))
    assert huge["loss"] == near(long["loss"]) and "characters and" in huge["warnings"][0]
    [alone] = scorer.score("", ["yes"])
    assert long["unconditional_loss"] == near(-alone.length_normalized_log_prob)
    assert scorer(rows, task=LossTask(chat=True))[1]["error"].startswith("too long")


def test_a_real_model_reads_system_history_and_calls(smollm_instruct):
    rows = json.loads((CASES / "faults/alpaca_history.json").read_text())
    [row] = smollm_instruct(rows, task=LossTask(chat=True))
    assert row["loss"] == pytest.approx(0.633, abs=1e-3)
    [row] = smollm_instruct(rows, task=LossTask(chat=True, turns="all"))
    assert row["turn_losses"] == pytest.approx([2.359, 0.514], abs=1e-3)
    rows = smollm_instruct(
        read_cases("faults/tool_calls.jsonl"), task=LossTask(chat_template=CALLS)
    )
    assert [row["loss"] for row in rows] == pytest.approx([2.391] * 2, abs=1e-3)


@pytest.mark.parametrize(
    "arguments",
    ["c.function.arguments|tojson", "c.function.arguments", "'' + c.function.arguments + ''"],
)
def test_arguments_are_written_once_however_the_template_takes_them(arguments, scorer):
    template = CALLS.replace("c.function.arguments|tojson", arguments)
    call = {"name": "tide", "arguments": {"port": "Bergen"}}
    turns = [("human", "Tide?"), ("function_call", json.dumps(call)), ("observation", "6")]
    rows = [
        read_cases("faults/tool_calls.jsonl")[0],
        {"messages": [{"from": a, "value": b} for a, b in turns]},
    ]
    for row in scorer(rows, task=InstructionSamplesTask(chat_template=template)):
        assert labelled_runs(row) == [
            '<call>{"name": "tide", "arguments": {"port": "Bergen"}}</call></turn>\n'
        ]
    [row] = scorer(rows[:1], task=LossTask())
    assert row["error"].startswith("message lost: the chat template leaves out a tool call")


def test_a_conversations_system_column_weights_and_thoughts(scorer):
    messages = talk("one", "skipped", "two", "kept")
    messages[1]["weight"], messages[3]["reasoning_content"] = 0, "because "
    template = MASKED.replace("{{ m.content | trim }}", "{{ m.reasoning_content }}{{ m.content }}")
    rows = [{"system": "Be brief", "messages": messages}, {"messages": [BRIEF, *messages]}]
    rows.append({"system": "Other", **rows[1]})
    column, own, both = scorer(rows, task=InstructionSamplesTask(chat_template=template))
    assert column["input_ids"] == own["input_ids"] == both["input_ids"]
    assert labelled_runs(own) == ["because kept<|end|>\n"]
    assert not column["warnings"] and both["warnings"][0].startswith("system not used")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"tools": [{"name": "track"}]}, {}, "not a chat: the row's tools need --chat"),
        ({"instruction": TEXT * 2000}, {"chat": True}, "no labels: the prompt has over"),
        ({"output": ""}, {"chat": True}, "empty response"),
        ({"history": [{"role": "assistant", "tool_calls": [1]}]}, {}, "bad tool call in message 0"),
    ],
)
def test_a_row_that_makes_no_sample_names_the_cause(row, options, message, scorer):
    rows = [{"instruction": "Say", "output": "it"} | row]
    assert scorer(rows, task=InstructionSamplesTask(**options))[0]["error"].startswith(message)
