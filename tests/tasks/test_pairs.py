import json
import re

import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification

from prefixscore import Scorer, UsageError
from prefixscore.tasks import PairsTask
from tests.support import (
    CASES,
    TEXT,
    eager_log_probs,
    near,
    read_cases,
    save_model,
    tiny_module,
    tiny_tokenizer,
)

PLAIN = (CASES / "chat_templates/plain.jinja").read_text()
ASKED = [{"role": "user", "content": "Is the parcel late?"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("It is late", "It is not"))
AS_CHAT = (
    "<user>Is the parcel late?</turn>\n<assistant>",
    "It is late</turn>\n",
    "It is not</turn>\n",
)
TEXTS = "The parcel is", " late", " about billing"
AS_TEXT = "The parcel is", " late<|end|>", " about billing<|end|>"
BRIEF, EARLIER = {"role": "system", "content": "Be brief"}, [["Hi", "Hello"]]
REPLIES = {"chosen": "It is late", "rejected": "It is not"}
SHAREGPT = {side: {"from": "gpt", "value": text} for side, text in REPLIES.items()}
WITH_SYSTEM = "<system>Be brief</turn>\n" + AS_CHAT[0], *AS_CHAT[1:]
ROWS = [
    (dict(zip(("prompt", "chosen", "rejected"), TEXTS, strict=True)), AS_TEXT),
    ({"chosen": "The parcel is late", "rejected": "The parcel is about billing"}, AS_TEXT),
    ({"prompt": "", "chosen": "The parcel is late", "rejected": "".join(TEXTS[::2])}, AS_TEXT),
    ({"chosen": "yes", "rejected": "I play"}, ("", "yes<|end|>", "I play<|end|>")),
    ({"prompt": "I", "chosen": " play<|end|>", "rejected": ""}, ("I", " play<|end|>", "<|end|>")),
    ({"chosen": "I", "rejected": "I play"}, ("I", "<|end|>", " play<|end|>")),
    ({"prompt": ASKED, "chosen": YES, "rejected": NO}, AS_CHAT),
    ({"chosen": ASKED + YES, "rejected": ASKED + NO}, AS_CHAT),
    ({"prompt": ASKED[0]["content"], "chosen": ASKED + YES, "rejected": ASKED + NO}, AS_CHAT),
    ({"prompt": ASKED[0]["content"], "chosen": YES, "rejected": json.dumps(NO)}, AS_CHAT),
    ({"instruction": ASKED[0]["content"], "input": "", **REPLIES}, AS_CHAT),
    ({"input": ASKED[0]["content"], "history": [], **REPLIES}, AS_CHAT),
    ({"system": "Be brief", "question": ASKED[0]["content"], **REPLIES}, WITH_SYSTEM),
    ({"system": "Be brief", "chosen": ASKED + YES, "rejected": ASKED + NO}, WITH_SYSTEM),
    ({"system": "Be brief", "prompt": [BRIEF, *ASKED], **REPLIES}, WITH_SYSTEM),
    ({"conversations": [{"from": "human", "value": ASKED[0]["content"]}], **SHAREGPT}, AS_CHAT),
    ({"messages": repr(ASKED), **{side: repr(one) for side, one in SHAREGPT.items()}}, AS_CHAT),
    ({"prompt": ASKED, "chosen": repr([{"name": None} | YES[0]]), "rejected": NO}, AS_CHAT),
    (
        {"instruction": "Say", "input": "it", "history": EARLIER, **REPLIES},
        (
            "<user>Hi</turn>\n<assistant>Hello</turn>\n<user>Say\nit</turn>\n<assistant>",
            *AS_CHAT[1:],
        ),
    ),
    (
        {"system": "The", "instruction": "parcel", "prompt": "The parcel is"}
        | {"chosen": " late", "rejected": " about billing"},
        AS_TEXT,
    ),
]


@pytest.fixture
def pairs(cli, tmp_path):
    def run(model, rows, *flags):
        (tmp_path / "in.json").write_text(json.dumps(rows))
        arguments = tmp_path / "in.json", tmp_path / "out", "--model", model, "--no-ray"
        done = cli("pairs", *arguments, "--overwrite", *flags)
        assert done.status == 0, done.err
        return pq.read_table(tmp_path / "out").to_pylist(), done.out

    return run


def chatting():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = PLAIN
    return tokenizer


def test_every_shape_of_pair_gives_eager_log_probabilities(pairs, tmp_path):
    module, tokenizer = tiny_module(), chatting()
    found, out = pairs(save_model(tmp_path / "model", module, tokenizer), [row for row, _ in ROWS])
    for row, (_, (prompt, *replies)) in zip(found, ROWS, strict=True):
        before = tokenizer(prompt)["input_ids"] or [0]
        for side, reply in zip(("chosen", "rejected"), replies, strict=True):
            expected = eager_log_probs(module, before + tokenizer(reply)["input_ids"], len(before))
            assert (row[f"{side}_score"], row[f"{side}_tokens"]) == (
                near(sum(expected)),
                len(expected),
            )
        assert ("no prompt" in str(row["warnings"])) == (not prompt)
        assert row["margin"] == row["chosen_score"] - row["rejected_score"]
    assert f"({sum(row['margin'] > 0 for row in found)} of {len(ROWS)};" in out


def test_the_prompt_is_computed_once_and_bad_pairs_fail_alone(tiny_model):
    scorer = Scorer(tiny_model, task=PairsTask(no_end_turn=True), prefix_cache_mb=0)
    scorer(pa.table({"prompt": [TEXT], "chosen": [" yes"], "rejected": [" no"]}))
    assert scorer.stats.computed_tokens < 0.55 * scorer.stats.path_tokens
    other = json.dumps([{"role": "user", "content": "Other"}, *NO])
    table = pa.table(
        {"chosen": ["a", "a b", None, json.dumps(ASKED + YES)], "rejected": ["a", "a", "b", other]}
    )
    causes = [error.partition(":")[0] for error in scorer(table)["error"].to_pylist()]
    assert causes == ["empty reply", "empty reply", "null chosen", "bad pair"]


@pytest.mark.parametrize(
    ("file", "options", "expected"),
    [
        ("system_dpo.jsonl", {"chat": True}, [-11.43, -8.65]),
        ("cut_reply.jsonl", {}, [-7.65, -14.62]),
        ("cut_reply.jsonl", {"no_end_turn": True}, [-3.03, -2.33]),
    ],
)
def test_a_real_model_reads_the_system_column_and_the_end(
    file, options, expected, smollm, smollm_instruct
):
    scorer = smollm_instruct if "chat" in options else smollm
    [row] = scorer(read_cases(f"faults/{file}"), task=PairsTask(**options))
    assert [row["chosen_score"], row["rejected_score"]] == pytest.approx(expected, abs=0.01)


def test_a_real_model_reads_alpacas_and_sharegpts_pairs(smollm_instruct):
    rows = [
        json.loads((CASES / f"faults/{n}_dpo.json").read_text())[0] for n in ("alpaca", "sharegpt")
    ]
    twin = {"prompt": [{"role": "user", "content": "Is the shop open?"}]}
    twin |= {"chosen": "Yes, until six.", "rejected": "No."}
    alpaca, sharegpt, twin = smollm_instruct([*rows, twin], task=PairsTask())
    assert alpaca["margin"] == pytest.approx(11.68, abs=0.01)
    assert sharegpt["margin"] == near(twin["margin"])


def test_a_model_with_no_chat_template_gets_alpacas_prompt(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    scorer = Scorer(save_model(tmp_path, tiny_module(), tokenizer), task=PairsTask())
    row = {"system": "Be brief", "history": EARLIER, "instruction": "Say", "input": "it"}
    prompt = (
        "Be brief\n\n### Instruction:\nHi\n\n### Response:\nHello<|end|>\n\n"
        "### Instruction:\nSay\n\n### Input:\nit\n\n### Response:\n"
    )
    found, expected = scorer([row | REPLIES, {"prompt": prompt} | REPLIES])
    assert found["chosen_score"] == near(expected["chosen_score"]) and not found["error"]


def test_a_tokenizer_with_no_eos_needs_no_end_turn():
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = None
    scorer = Scorer(tiny_module(), tokenizer=tokenizer, task=PairsTask())
    assert "use --no-end-turn" in scorer([REPLIES])[0]["error"]
    assert scorer([REPLIES], task=PairsTask(no_end_turn=True))[0]["error"] is None


def test_no_end_turn_leaves_a_message_open_too(scorer):
    task = PairsTask(no_end_turn=True, chat_template=PLAIN)
    [row] = scorer([{"prompt": ASKED, **REPLIES}], task=task)
    expected = [score.log_prob for score in scorer.score(AS_CHAT[0], list(REPLIES.values()))]
    assert [row["chosen_score"], row["rejected_score"]] == near(expected)


@pytest.mark.parametrize(
    ("cells", "message", "settled_by"),
    [
        ({"system": "Be brief"}, "system needs --chat", {"chat": True}),
        ({"history": EARLIER}, "history needs --chat", {"chat": True}),
        ({"instruction": "Other"}, "two prompts.*--prompt-column", {"prompt_column": "prompt"}),
        ({"input": "Other"}, "two prompts", {"prompt_column": "input"}),
        ({"images": ["cat.png"]}, "not text", None),
        ({"history": [["Hi"]]}, "bad history", None),
    ],
)
def test_no_column_of_a_layout_is_ignored(cells, message, settled_by, scorer):
    rows = [{"prompt": "Say it", **REPLIES, **cells}]
    assert re.search(message, scorer(rows, task=PairsTask())[0]["error"])
    if settled_by:
        assert scorer(rows, task=PairsTask(**settled_by))[0]["error"] is None


def classifier(kind="llama", **settings):
    config = tiny_module(kind, **{"num_labels": 1} | settings).config
    return AutoModelForSequenceClassification.from_config(config).eval()


@pytest.mark.parametrize("form", ["whole", "adds EOS", "adapter", "pad ends the turn"])
def test_a_reward_model_gives_its_heads_value_for_the_whole_text(form, pairs, tmp_path):
    tokenizer, model = chatting(), tmp_path / "model"
    module = classifier(pad_token_id=tokenizer("\n")["input_ids"][0] if "pad" in form else 319)
    if form == "adds EOS":
        closing = TemplateProcessing(single="$A <|end|>", special_tokens=[("<|end|>", 0)])
        tokenizer.backend_tokenizer.post_processor = closing
    if form == "adapter":
        base = save_model(tmp_path / "base", tiny_module(), tokenizer)
        module = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        settings = peft.LoraConfig(
            task_type="SEQ_CLS", target_modules=["v_proj"], init_lora_weights=False
        )
        module = peft.get_peft_model(module, settings).eval()
        module.save_pretrained(model)
    else:
        save_model(model, module, tokenizer)
    found, out = pairs(model, [row for row, _ in ROWS])
    assert "shared" in out
    for row, (_, texts) in zip(found, ROWS, strict=True):
        for side, reply in zip(("chosen", "rejected"), texts[1:], strict=True):
            ids = tokenizer(texts[0] + reply, add_special_tokens=False)["input_ids"]
            assert row[f"{side}_score"] == near(module(input_ids=torch.tensor([ids])).logits.item())


@pytest.mark.parametrize("end", ["<|end|>", ""])
def test_a_reward_model_scores_a_text_that_starts_the_other(end, tmp_path):
    module, tokenizer = classifier(pad_token_id=319), tiny_tokenizer()
    scorer = Scorer(save_model(tmp_path, module), task=PairsTask(no_end_turn=not end))
    for row in scorer(read_cases("faults/nested_replies.jsonl")):
        for side in ("chosen", "rejected"):
            reward = module(**tokenizer(row[side] + end, return_tensors="pt")).logits.item()
            assert row[f"{side}_score"] == near(reward)


def test_other_heads_are_refused(tmp_path):
    with pytest.raises(UsageError, match="has 3 labels"):
        Scorer(save_model(tmp_path / "a", classifier(num_labels=3)), task=PairsTask())
    with pytest.raises(UsageError, match=r"is an encoder \(bert\).*suits only rerank"):
        Scorer(save_model(tmp_path / "b", classifier("bert")), task=PairsTask())
    with pytest.raises(UsageError, match="suits pairs and rerank"):
        Scorer(save_model(tmp_path / "c", classifier())).score("a", ["b"])
