"""A model that the caller holds, and goes on training."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import MethodType

import datasets
import peft
import pytest
import torch

from prefixscore import Scorer, UsageError
from prefixscore.tasks import ScoreTask
from tests.support import TEXT, eager_log_probs, near, tiny_module, tiny_tokenizer
from tests.tasks.test_pairs import classifier

CANDIDATES = [" yes", " a refund"]
IDS = torch.arange(3, 40)[None]
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}


def expected(module, prompt=TEXT):
    modes = {part: part.training for part in module.modules()}
    start, *paths = tiny_tokenizer()([prompt, *(prompt + c for c in CANDIDATES)])["input_ids"]
    totals = [sum(eager_log_probs(module.eval(), path, len(start))) for path in paths]
    for part, training in modes.items():
        part.training = training
    return near(totals)


def found(scorer):
    return [score.log_prob for score in scorer.score(TEXT, CANDIDATES)]


def train(module):
    optimizer = torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr=0.5)
    module(input_ids=IDS, labels=IDS).loss.backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"attention_dropout": 0.5}),
        ("gpt2", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_it_trains_and_generates_between_calls(kind, settings):
    module, twin = (tiny_module(kind, **settings).train() for _ in range(2))
    for one in (module, twin):
        one.get_input_embeddings().eval()
    weights = [p.data_ptr() for p in module.parameters()]
    scorer = Scorer(module, tokenizer=tiny_tokenizer())
    for step in range(3):
        with torch.autocast("cpu"):
            scores = found(scorer)
        assert scores == expected(module) and scorer.mode == "shared"
        assert [p.training for p in module.modules()] == [p.training for p in twin.modules()]
        for one in (module, twin):
            torch.manual_seed(step)
            train(one)
    assert weights == [p.data_ptr() for p in scorer._model.engine.backbone.model.parameters()]
    ours, theirs = (
        one.eval().generate(IDS, max_new_tokens=4, do_sample=False) for one in (module, twin)
    )
    assert ours.equal(theirs) and all(map(torch.equal, module.parameters(), twin.parameters()))


def test_two_scorers_and_the_owner_use_one_model_at_once():
    module = tiny_module()
    right, logits = expected(module), module(IDS).logits
    first, second = (Scorer(module, tokenizer=tiny_tokenizer()) for _ in range(2))
    checks = [
        lambda: found(first) == right,
        lambda: found(second) == right,
        lambda: torch.allclose(module(IDS).logits, logits, atol=1e-4),
    ]
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda check: all(check() for _ in range(40)), checks))


def test_the_owners_modules_are_never_touched_and_its_patches_are_followed():
    module, seen = tiny_module(attention_dropout=0.5).train(), set()
    layer, mlp = module.model.layers

    def doubled(own, states):
        seen.add((module.training, module.config._attn_implementation, "forward" in vars(module)))
        return 2 * type(own).forward(own, states)

    scorer, mlp = Scorer(module, tokenizer=tiny_tokenizer()), mlp.mlp
    mlp.forward = MethodType(doubled, mlp)  # as Liger patches a module
    layer.forward = partial(type(layer).forward, layer)  # as accelerate does
    scores = found(scorer)
    assert seen == {(True, "eager", False)} and scores == expected(module)


def test_no_result_outlives_a_change_that_leaves_no_trace():
    module, task = tiny_module(), ScoreTask(baseline="Answer")
    scorer = Scorer(module, tokenizer=tiny_tokenizer(), task=task)
    for _ in range(2):
        [row] = scorer([{"prompt": TEXT, "candidates": CANDIDATES}])
        assert [s["log_prob"] for s in row["scores"]] == expected(module)
        assert [s["baseline_log_prob"] for s in row["scores"]] == expected(module, "Answer")
        module.model.layers[0].self_attn.v_proj.weight.data.mul_(-2)


def test_replaced_weights_an_adapter_and_another_dtype_are_followed():
    module = tiny_module()
    scorer = Scorer(module, tokenizer=tiny_tokenizer())
    module.load_state_dict(tiny_module(seed=1).state_dict(), assign=True)
    assert found(scorer) == expected(tiny_module(seed=1))
    settings = peft.LoraConfig(target_modules=["v_proj", "lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(module, settings)
    assert found(scorer) == found(Scorer(adapted, tokenizer=tiny_tokenizer())) == expected(adapted)
    with adapted.disable_adapter():
        assert found(scorer) == expected(tiny_module(seed=1))
    module.bfloat16()
    assert found(scorer) and scorer.info.dtype == "bfloat16"


def test_the_callers_truncation_and_a_grown_rope_do_no_harm():
    module = tiny_module(max_position_embeddings=16, rope_parameters=DYNAMIC)
    tokenizer = tiny_tokenizer()
    scorer = Scorer(torch.nn.DataParallel(module), tokenizer=tokenizer)
    before = found(scorer)
    tokenizer(TEXT, truncation=True, max_length=3)
    assert found(scorer) == near(before)
    assert not any(buffer.is_inference() for buffer in module.buffers())


def test_a_reward_model_in_memory_follows_its_head():
    module = classifier()
    scorer = Scorer(module, tokenizer=tiny_tokenizer())
    [before] = scorer.rerank("Where?", ["Here"])
    module.score.weight.data.neg_()
    assert scorer.rerank("Where?", ["Here"]) == near([1 - before])


def test_what_cannot_hold_is_refused(tiny_model):
    module, tokenizer = tiny_module(), tiny_tokenizer()
    prompted = peft.get_peft_model(
        tiny_module(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    for model, options, message in (
        (module, {"tokenizer": None}, "needs its tokenizer"),
        (module, {"dtype": "bfloat16"}, "move it yourself"),
        (module, {"adapter": "any"}, "--adapter cannot be used"),
        (module.model, {}, "not a causal language model"),
        (prompted, {}, "virtual tokens"),
        (torch.nn.Linear(1, 1), {}, "not Linear"),
    ):
        with pytest.raises(UsageError, match=message):
            Scorer(model, **{"tokenizer": tokenizer} | options)
    assert found(Scorer(module, tokenizer=Path(tiny_model))) == expected(module)


def test_the_cache_of_datasets_keeps_no_result_of_earlier_weights(tmp_path):
    datasets.Dataset.from_list([{"prompt": TEXT, "candidates": CANDIDATES}]).save_to_disk(tmp_path)
    module, rows = tiny_module(), datasets.load_from_disk(tmp_path)
    scorer = Scorer(module, tokenizer=tiny_tokenizer())
    for _ in range(2):
        scores = rows.map(scorer, batched=True)[0]["scores"]
        assert [score["log_prob"] for score in scores] == expected(module)
        train(module)
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(scorer)
