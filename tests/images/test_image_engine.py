"""Paths with images give what the model's own processor and forward give, however they run."""

import copy
import platform
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks import tiny_vision
from benchmarks.architectures import TRACING_ONLY, largest_image_error
from benchmarks.tiny_vision import noise
from prefixscore import RowError, Scorer, UsageError
from prefixscore._engine.hf.vision import Vision
from prefixscore._engine.kernels.fused import FusedKernel
from prefixscore._engine.kernels.interface import CannotShareError
from prefixscore.tasks import ScoreTask
from tests.support import near

A, B, TALL = noise(0), noise(1), noise(2, 40, 90)
REPLIES = ["a cat", "a dog"]


def totals(scores):
    return [score.log_prob for score in scores]


def expected(own, text, images, **options):
    return near([own.own(text, images, reply, **options) for reply in REPLIES])


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "llava"])
def test_each_family_shares_its_images(family, kind):
    own = family(kind)
    scorer = Scorer(own.folder, max_batch_tokens=23)  # so that passes end within images
    assert largest_image_error(scorer, own.model, own.processor) <= 1
    assert scorer.stats.encoded_images == 3 and scorer.stats.cached_tokens
    assert "alone" not in scorer.mode_reason


def test_unlike_images_with_the_same_text_never_share(smol):
    scorer, task = Scorer(smol.folder), ScoreTask(image_column="image", candidates=REPLIES)
    right = [[smol.own("What?", [image], reply) for reply in REPLIES] for image in (A, B, TALL)]
    assert np.abs(np.subtract(right[0], right[1])).min() > 0.01

    rows = scorer([{"prompt": "What?", "image": image} for image in (A, B, A)], task=task)
    for row, own in zip(rows, [*right[:2], right[0]], strict=True):
        assert [score["log_prob"] for score in row["scores"]] == near(own)
    assert scorer.stats.encoded_images == 2

    for image, own in ((B, right[1]), (A, right[0]), (TALL, right[2]), (B, right[1])):
        before = scorer.stats.cached_tokens
        assert totals(scorer.score("What?", REPLIES, images=[image])) == near(own)
        assert scorer.stats.cached_tokens - before > (0 if image is TALL else 20)
    assert scorer.stats.encoded_images == 3


def test_an_image_is_encoded_once_wherever_it_stands(family):
    own = family("qwen3_vl")
    scorer = Scorer(own.folder, prefix_cache_mb=0)
    asked = [(["Is ", None, " like ", None, "?"], [A, A]), (["Or ", None, "?"], [A])]
    rows = []
    for content, images in asked:
        parts = [{"type": "text", "text": t} if t else {"type": "image"} for t in content]
        rows.append({"prompt": [{"role": "user", "content": parts}], "image": images})
    found = scorer(rows, task=ScoreTask(image_column="image", candidates=REPLIES))
    for row, one in zip(found, asked, strict=True):
        assert [score["log_prob"] for score in row["scores"]] == expected(own, *one)
    assert scorer.stats.encoded_images == 1


def test_a_processor_that_treats_two_images_otherwise_than_one(family):
    own = family("llava_onevision")
    scorer = Scorer(own.folder)
    for images in ([A], [A, TALL], [A]):
        assert totals(scorer.score("So?", REPLIES, images=images)) == expected(own, "So?", images)


@pytest.mark.parametrize(("kind", "sharing"), [("mllama", "auto"), ("gemma3", "off")])
def test_unshared_images_go_through_the_models_own_forward(family, kind, sharing):
    own = family(kind)
    scorer = Scorer(own.folder, sharing=sharing)
    for content in ([None, None, "So?"], [None, " or ", None]):  # Llama 3.2 tells these apart
        parts = [{"type": "text", "text": t} if t else {"type": "image"} for t in content]
        [found] = scorer.score([{"role": "user", "content": parts}], ["a cat"], images=[A, TALL])
        assert found.log_prob == near(own.own(content, [A, TALL], "a cat"))
    assert scorer.stats.encoded_images == 4
    assert ("paths with images run alone" in scorer.mode_reason) == (sharing == "auto")


def test_an_image_that_the_forest_cannot_follow_runs_alone(family):
    own = family("gemma3")
    scorer = Scorer(own.folder, task=ScoreTask(image_column="image", candidates=REPLIES))
    rows = [{"prompt": "So?", "image": [A]}, {"prompt": "So?", "image": []}]
    with mock.patch.object(Vision, "_blocks", side_effect=CannotShareError):
        pictured, text = ([score["log_prob"] for score in row["scores"]] for row in scorer(rows))
    assert pictured == expected(own, "So?", [A])
    assert text == near(totals(scorer.score("So?", REPLIES, chat=True)))


def test_the_fused_kernel_and_compiled_layers_see_both_ways(family):
    own = family("gemma3")
    with TRACING_ONLY:
        scorer = Scorer(own.folder, compile="on")
    assert totals(scorer.score("So?", REPLIES, images=[A])) == expected(own, "So?", [A])
    engine = scorer._model.engine
    assert scorer.info.compiled and not engine.shared.compiled.misses
    fused = replace(engine.shared, kernel=FusedKernel, compiled=None, lanes=None)
    engine._rung = replace(engine._rung, shared=fused)
    assert totals(scorer.score("So?", REPLIES, images=[B])) == expected(own, "So?", [B])


def test_passes_side_by_side_and_top_k(family):
    own, threads = family("qwen3_vl"), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        scorer = Scorer(own.folder)
        scorer._model.engine.shared.fewest_in_a_lane = 1
        assert scorer._model.engine.shared.lanes
        found = scorer.score("So?", REPLIES, images=[A, TALL], top_k=1)
    finally:
        torch.set_num_threads(threads)
    assert found[found.best].log_prob == near(max(own.own("So?", [A, TALL], r) for r in REPLIES))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int16"])
def test_narrow_types_stay_close(smol, dtype):
    if dtype == "int16" and platform.machine() != "x86_64":
        pytest.skip("needs an x86 CPU")
    scorer = Scorer(smol.folder, dtype=dtype)
    found = totals(scorer.score("So?", REPLIES, images=[A]))
    assert found == pytest.approx([smol.own("So?", [A], reply) for reply in REPLIES], abs=0.2)
    assert "alone" not in scorer.mode_reason


def test_text_leaves_the_tower_out_until_an_image_comes(smol):
    scorer, whole = Scorer(smol.folder), smol.model.num_parameters()
    before = totals(scorer.score("So?", REPLIES, chat=True))
    assert scorer.info.parameters < whole - smol.model.model.vision_model.num_parameters()
    scorer.score("So?", REPLIES, images=[A])
    assert scorer.info.parameters == whole
    assert totals(scorer.score("So?", REPLIES, chat=True)) == near(before)


def test_processor_options_reach_the_processor(smol, tiny_model):
    options = {"do_image_splitting": False}
    found = Scorer(smol.folder, processor_options=options).score("So?", REPLIES, images=[A])
    assert totals(found) == expected(smol, "So?", [A], **options) != expected(smol, "So?", [A])
    with pytest.raises(UsageError, match="no 'do_image_spliting'; it has do_image_splitting"):
        Scorer(smol.folder, processor_options={"do_image_spliting": False})
    with pytest.raises(UsageError, match="cannot be given images"):
        Scorer(smol.folder, processor_options={"size": {"wide": 3}})
    with pytest.raises(UsageError, match="takes no images"):
        Scorer(tiny_model, processor_options=options)


def test_a_text_model_refuses_images(scorer):
    with pytest.raises(UsageError, match="takes no images"):
        scorer.score("So?", REPLIES, images=[A])
    with pytest.raises(RowError, match=r"not text: the row has an image, and .* takes no images"):
        scorer.score(
            [{"role": "user", "content": [{"type": "image", "image": A}]}], ["a"], chat=True
        )


def test_a_model_in_memory_is_followed_as_it_trains(smol):
    model, chat = copy.deepcopy(smol.model), [{"role": "user", "content": [{"type": "image"}]}]
    scorer = Scorer(model, tokenizer=smol.processor)
    for _ in range(2):
        own = tiny_vision.own_log_probs(model, smol.processor, chat, [A], " a cat")
        assert scorer.score("", ["a cat"], images=[A])[0].log_prob == near(sum(own[1:]))
        next(model.model.connector.parameters()).data.neg_()


def test_an_adapter_reaches_the_tower(family, tmp_path):
    import peft

    own = family("qwen3_5")  # whose text would load as another class
    config = peft.LoraConfig(target_modules=["qkv", "q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(own.model), config).eval()
    adapted.save_pretrained(tmp_path)
    chat = [{"role": "user", "content": [{"type": "image"}]}]
    right = sum(tiny_vision.own_log_probs(adapted, own.processor, chat, [A], " a cat")[1:])
    assert Scorer(own.folder, adapter=tmp_path).score("", ["a cat"], images=[A])[
        0
    ].log_prob == near(right)
