import json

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
AS_TEXT = "The parcel is", " late", " about billing"
ROWS = [
    (dict(zip(("prompt", "chosen", "rejected"), AS_TEXT, strict=True)), AS_TEXT),
    ({"chosen": "The parcel is late", "rejected": "The parcel is about billing"}, AS_TEXT),
    ({"prompt": "", "chosen": "The parcel is late", "rejected": "".join(AS_TEXT[::2])}, AS_TEXT),
    ({"chosen": "yes", "rejected": "I play"}, ("", "yes", "I play")),
    ({"prompt": ASKED, "chosen": YES, "rejected": NO}, AS_CHAT),
    ({"chosen": ASKED + YES, "rejected": ASKED + NO}, AS_CHAT),
    ({"prompt": ASKED[0]["content"], "chosen": ASKED + YES, "rejected": ASKED + NO}, AS_CHAT),
    ({"prompt": ASKED[0]["content"], "chosen": YES, "rejected": json.dumps(NO)}, AS_CHAT),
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
    scorer = Scorer(tiny_model, task=PairsTask(), prefix_cache_mb=0)
    scorer(pa.table({"prompt": [TEXT], "chosen": [" yes"], "rejected": [" no"]}))
    assert scorer.stats.computed_tokens < 0.55 * scorer.stats.path_tokens
    other = json.dumps([{"role": "user", "content": "Other"}, *NO])
    table = pa.table(
        {"chosen": ["a", "a b", None, json.dumps(ASKED + YES)], "rejected": ["a", "a", "b", other]}
    )
    causes = [error.partition(":")[0] for error in scorer(table)["error"].to_pylist()]
    assert causes == ["empty reply", "empty reply", "null chosen", "bad pair"]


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
            ids = tokenizer(texts[0] + reply, add_special_tokens=texts is not AS_CHAT)["input_ids"]
            assert row[f"{side}_score"] == near(module(input_ids=torch.tensor([ids])).logits.item())


def test_other_heads_are_refused(tmp_path):
    with pytest.raises(UsageError, match="has 3 labels"):
        Scorer(save_model(tmp_path / "a", classifier(num_labels=3)), task=PairsTask())
    with pytest.raises(UsageError, match=r"is an encoder \(bert\).*nothing can be shared"):
        Scorer(save_model(tmp_path / "b", classifier("bert")))
    with pytest.raises(UsageError, match="suits pairs and rerank"):
        Scorer(save_model(tmp_path / "c", classifier())).score("a", ["b"])
