"""One rendering for every command: the reply goes where the template puts a reply's content."""

import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixscore import RowError, Scorer, UsageError
from prefixscore._text.chat import Chat
from prefixscore.tasks import DecideTask, LossTask, ScoreTask
from prefixscore.tasks._echo import EchoTask
from tests.batch.jobs import log_probs
from tests.support import CASES, near, read_cases, tiny_tokenizer

QUESTION = "Is the parcel late?"
ASKED = [{"role": "user", "content": QUESTION}]
PLAIN = f"<user>{QUESTION}</turn>\n<assistant>"


def template(name):
    return (CASES / "chat_templates" / f"{name}.jinja").read_text()


def totals(scores):
    return [score.log_prob for score in scores]


@pytest.mark.parametrize("case", read_cases("chat.jsonl"), ids=lambda case: case["case"])
def test_cases(case, scorer, monkeypatch):
    monkeypatch.setattr(scorer._model, "job_began", datetime(2026, 3, 1))
    options = {"chat_template": template(case["template"]), "chat": True}
    options |= {key: case.get(key) for key in ("chat_options", "tools")}
    if "error" in case["expected"]:
        with pytest.raises(RowError, match=case["expected"]["error"]):
            scorer.score(case["prompt"], ["yes", "no"], **options)
    else:
        expected = scorer.score(case["expected"]["text"], ["yes", "no"])
        assert totals(scorer.score(case["prompt"], ["yes", "no"], **options)) == near(
            totals(expected)
        )


@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        ("plain", repr(ASKED), PLAIN),
        (
            "plain",
            [{"from": "Human", "value": QUESTION}, {"role": "Assistant ", "content": ""}],
            PLAIN,
        ),
        ("plain", "[1] is a citation", "<user>[1] is a citation</turn>\n<assistant>"),
        ("plain", [ASKED[0] | {"name": None, "tool_calls": None}], PLAIN),
        ("plain", [{"role": "user", "content": ["Is the ", {"text": "parcel late?"}]}], PLAIN),
        (
            "plain",
            [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "It "}],
            PLAIN + "It ",
        ),
        ("thinking", [*ASKED, {"role": "assistant", "content": "It"}], PLAIN + "<think></think>It"),
        ("parts_only", [*ASKED, {"role": "assistant", "content": "It"}], PLAIN + "It"),
    ],
)
def test_other_shapes_of_message(name, prompt, text):
    slot = Chat(tiny_tokenizer(), template(name)).slot(prompt)
    assert (slot.prompt, slot.end) == (text, "</turn>\n")


@pytest.mark.parametrize(
    ("source", "prompt", "message"),
    [
        (template("no_system"), [*ASKED, {"role": "tool", "content": "4"}], r"message 1 \(tool\)"),
        ("{% for m in messages %}{{ [{'text': m.content}] }}{% endfor %}", ASKED, "Python list"),
        (template("plain"), json.dumps(ASKED)[:-2], "not valid JSON"),
        (template("plain"), [{"role": "user"}], "message 0 needs a role, and text"),
        (template("plain"), [{"role": "user", "content": [{"image_url": "a"}]}], "image_url"),
        ("{{ raise_exception('no system role') }}", ASKED, "no system role"),
    ],
)
def test_nothing_vanishes(source, prompt, message):
    with pytest.raises(RowError, match=message):
        Chat(tiny_tokenizer(), source).slot(prompt)


def test_a_long_chat_is_checked_message_by_message():
    messages = [*ASKED * 20_000, {"role": "tool", "content": "4"}]
    with pytest.raises(RowError, match=r"leaves out message 20000 \(tool\)"):
        Chat(tiny_tokenizer(), template("no_system")).slot(messages)


def test_the_flags(score, scorer, tmp_path):
    row = {"prompt": QUESTION, "candidates": ["no"], "tools": '[{"function": {"name": "f"}}]'}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    (tmp_path / "own.jinja").write_text("{{ mood }}{{ level + 1 }}" + template("tools"))
    flags = ["--chat", "--end-turn", "--system", "Hi", "--chat-template", tmp_path / "own.jinja"]
    run = score(
        tmp_path / "in.jsonl", *flags, "--chat-option", "mood=calm", "--chat-option=level=2"
    )
    expected = scorer.score(f"calm3<tool>f</tool>\n<system>Hi</turn>\n{PLAIN}", ["no</turn>\n"])
    assert log_probs(pq.read_table(tmp_path / "out")) == near(totals(expected)), run.err
    assert "--system needs --chat" in score(tmp_path / "in.jsonl", "--system", "Hi").err
    (tmp_path / "own.jinja").write_text("{% for %}")
    assert "not valid Jinja: line 1" in score(tmp_path / "in.jsonl", *flags).err
    unused = scorer.score(QUESTION, ["no"], chat=True, tools=[{"function": {"name": "f"}}])
    assert unused.warnings[0].startswith("tools not used")
    with pytest.raises(UsageError, match="cannot set tokenize"):
        ScoreTask(chat=True, chat_options={"tokenize": True})


def test_a_resumed_job_prints_the_date_on_which_it_began(score, scorer, tmp_path, monkeypatch):
    class March(datetime):
        now = classmethod(lambda _: datetime(2026, 3, 1))

    pq.write_table(
        pa.table({"prompt": [QUESTION] * 2, "candidates": [["no"]] * 2}), tmp_path / "in"
    )
    flags = "--chat", "--chat-template", CASES / "chat_templates/dated.jinja", "--rows-per-part=1"
    with monkeypatch.context() as patch:
        patch.setattr("prefixscore._batch.job.datetime", March)
        score(tmp_path / "in", *flags)
    (tmp_path / "out/part-00001.parquet").unlink()
    assert "1 of these in an earlier run" in score(tmp_path / "in", *flags).out
    expected = totals(scorer.score(f"Today is 2026-03-01.\n{PLAIN}", ["no"]))
    assert log_probs(pq.read_table(tmp_path / "out")) == near(expected * 2)


def test_loss_and_decide_use_the_same_rendering(tiny_model, scorer):
    options = {"chat_template": template("channels"), "system": "Hi"}
    task = LossTask(chat=True, append_eos=True, **options)
    [row] = Scorer(tiny_model, task=task)(
        pa.table({"instruction": [json.dumps(ASKED)], "response": ["no"]})
    ).to_pylist()
    [expected] = scorer.score(QUESTION, ["no"], chat=True, end_turn=True, **options)
    assert -row["loss"] == near(expected.length_normalized_log_prob)

    decider = Scorer(tiny_model, task=DecideTask(baseline="none", **options))
    [answer] = decider.decide("Late", [{"question": "Which?", "options": ["a", "b"]}])
    expected = scorer.score(
        "Late\n\nQuestion: Which?", ["a</turn>", "b</turn>"], chat=True, **options
    )
    assert answer["distribution"]["0"] == near(expected[0].probability)


def test_a_real_model_continues_a_begun_reply(smollm_instruct):
    begun = [
        {"role": "user", "content": "What is the capital of Spain?"},
        {"role": "assistant", "content": "The capital of Spain is"},
    ]
    [score] = smollm_instruct.score(begun, [" Madrid"], chat=True)
    assert score.log_prob > -1


@pytest.mark.parametrize(
    ("option", "asks"), [("enable_thinking", True), ("preserve_thinking", False)]
)
def test_only_an_option_that_asks_for_thinking_leaves_the_thoughts_open(option, asks):
    slot = Chat(tiny_tokenizer(), template("thinking"), options={option: True}).slot(ASKED)
    assert ("</think>" not in slot.prompt) == asks


def test_a_space_before_the_reply_is_left_to_its_first_token(scorer):
    spaced = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    rows = [{"messages": ASKED}, {"messages": [*ASKED, {"role": "assistant", "content": "It "}]}]
    found = scorer.prepare(EchoTask(chat_template=spaced), rows)
    assert [row.prompts[0].text.split("\n")[-1] for row in found] == [
        "assistant:",
        "assistant: It ",
    ]
