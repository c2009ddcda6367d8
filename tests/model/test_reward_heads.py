"""Reward models, in each of the layouts that trainers save."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_file

from prefixscore import Scorer, UsageError
from prefixscore.tasks import PairsTask
from tests.support import near, save_model, tiny_module, tiny_tokenizer
from tests.tasks.test_pairs import classifier

ASKED = [{"role": "user", "content": "Is it late?"}]
ROW = {
    side: [*ASKED, {"role": "assistant", "content": text}]
    for side, text in (("chosen", "yes"), ("rejected", "I play"))
}


def ids_of(side):
    return tiny_tokenizer().apply_chat_template(ROW[side], return_tensors="pt")["input_ids"]


def rewards(folder, **options):
    scorer = Scorer(folder, task=PairsTask(), **options)
    [row] = scorer([ROW])
    assert not scorer._model.notes
    return [row[f"{side}_score"] for side in ROW]


@pytest.mark.parametrize("layout", ["own file", "own .bin", "adapter", "in the weights", "shards"])
def test_a_value_head_gives_its_reward_at_the_very_last_token(layout, tmp_path):
    module, head = tiny_module(pad_token_id=int(ids_of("chosen")[0, -1])), torch.nn.Linear(32, 1)
    weights = {f"v_head.summary.{name}": value for name, value in head.state_dict().items()}
    folder = tmp_path / "model"
    if layout in ("in the weights", "shards"):
        size = {"max_shard_size": "40KB"} if layout == "shards" else {}
        module.save_pretrained(folder, state_dict=module.state_dict() | weights, **size)
        tiny_tokenizer().save_pretrained(folder)
    elif layout == "adapter":
        settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        module.name_or_path = save_model(tmp_path / "base", module)
        peft.get_peft_model(module, settings).save_pretrained(folder)
    else:
        save_model(folder, module)
    if layout == "own .bin":
        torch.save(weights, folder / "value_head.bin")
    elif layout in ("own file", "adapter"):
        save_file(weights, folder / "value_head.safetensors")
    states = (module(ids_of(side), output_hidden_states=True).hidden_states[-1] for side in ROW)
    assert rewards(folder) == near([head(state[0, -1]).item() for state in states])


def test_a_value_head_of_another_kind_is_refused(tmp_path):
    save_model(tmp_path, tiny_module())
    save_file({"head.weight": torch.ones(1, 32)}, tmp_path / "value_head.safetensors")
    with pytest.raises(UsageError, match=r"value_head.safetensors has no v_head.summary.weight"):
        rewards(tmp_path)


def test_the_heads_own_shape_decides_where_the_config_names_no_labels(tmp_path):
    for labels in (1, 2):
        save_model(
            tmp_path / str(labels), module := classifier(num_labels=labels, pad_token_id=319)
        )
        config = json.loads((file := tmp_path / str(labels) / "config.json").read_text())
        file.write_text(json.dumps({k: v for k, v in config.items() if "label" not in k}))
        if labels == 1:
            assert rewards(file.parent) == near([module(ids_of(s)).logits.item() for s in ROW])
    with pytest.raises(UsageError, match="has 2 labels"):
        rewards(file.parent)


def test_a_classification_adapter_works_in_half_precision(tmp_path):
    module = classifier(pad_token_id=319)
    module.name_or_path = save_model(tmp_path / "base", module)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(module, lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    expected = [adapted(ids_of(side)).logits.item() for side in ROW]
    assert rewards(tmp_path / "adapter", dtype="half") == pytest.approx(expected, abs=0.02)


def test_weights_of_the_wrong_shape_are_named(tmp_path):
    save_model(tmp_path, tiny_module())
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 40}))
    with pytest.raises(UsageError, match=r"down_proj.weight has the shape \[32, 48\], but its"):
        Scorer(tmp_path)
