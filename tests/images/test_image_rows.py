"""The forms in which rows hold images, and what each task makes of them."""

import base64
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers.image_utils import load_image

from benchmarks.images import png_that_claims
from benchmarks.tiny_vision import noise
from prefixscore import RowError, Scorer
from prefixscore._images.files import ImageFile
from prefixscore.tasks import LossTask, PairsTask, ScoreTask
from tests.support import near

A, B = noise(0), noise(1)
TASK = ScoreTask(image_column="image", template="What?", candidates=["a cat"])


def user(*parts):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": parts}


def first_scores(rows):
    return [row["error"] or row["scores"][0]["log_prob"] for row in rows]


def test_every_form_of_a_cell_is_the_same_image(
    smol, seeing, as_file, as_url, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "é 1.png").write_bytes(data := as_file(A))
    cells = [A, data, bytearray(data), as_url(A), {"bytes": data, "path": "gone.png"}, [A]]
    cells += ["in/é 1.png", " in\\é 1.png ", tmp_path / "in/é 1.png", {"path": "in/é 1.png"}]
    cells += [
        (tmp_path / "in/é 1.png").as_uri(),
        '["in/é 1.png"]',
        str({"bytes": data, "path": None}),
    ]
    right = near(smol.own("What?", [A], "a cat"))
    assert first_scores(seeing([{"image": c} for c in cells], task=TASK)) == [right] * len(cells)
    for table in (pd.DataFrame({"image": [A]}), pa.table({"image": [{"bytes": data}]})):
        assert list(seeing(table, task=TASK)["best_candidate"]) in (["a cat"], [pa.scalar("a cat")])


def test_every_shape_of_a_part_is_the_same_image(smol, seeing, as_file, as_url):
    parts = [
        {"type": "image_url", "image_url": {"url": as_url(A), "detail": "auto"}},
        {"type": "image_url", "image_url": as_url(A)},
        {"type": "input_image", "image_url": as_url(A)},
        {"type": "image", "image": A},
        {"type": "image", "url": as_url(A)},
        {"type": "image", "base64": base64.b64encode(as_file(A)).decode()},
    ]
    prompts = [[user("Is ", part, " it?")] for part in parts]
    rows = [{"prompt": prompt} for prompt in (*prompts, str(prompts[0]))]
    found = first_scores(seeing(rows, task=ScoreTask(chat=True, candidates=["a cat"])))
    assert found == [near(smol.own(["Is ", None, " it?"], [A], "a cat"))] * len(rows)


def test_columns_keep_their_order_and_a_blank_one_is_passed_over(smol, seeing):
    task = ScoreTask(image_column=["one", "two"], template="What?", candidates=["a cat"])
    rows = [{"one": B, "two": A}, {"one": " ", "two": A}]
    right = [smol.own("What?", images, "a cat") for images in ([B, A], [A])]
    assert first_scores(seeing(rows, task=task)) == near(right)


def test_files_are_read_as_transformers_reads_them(as_file, tmp_path):
    exif, clear = Image.Exif(), A.convert("RGBA")
    exif[0x0112] = 6
    clear.putalpha(B.convert("L"))
    files = [
        as_file(A, "JPEG", exif=exif),
        as_file(A.convert("L")),
        as_file(A.convert("CMYK"), "JPEG"),
        as_file(clear),
        as_file(A.convert("P"), transparency=0),
        as_file(A.convert("1"), "TIFF"),
        as_file(A, "GIF", save_all=True, append_images=[B]),
        as_file(A, "WEBP", save_all=True, append_images=[B]),
    ]
    for data in files:
        (path := tmp_path / "file").write_bytes(data)
        with Image.open(path) as opened:
            for given in (data, opened):
                ours = ImageFile.of(given, "it", 1).pixels()
                assert np.array_equal(ours, load_image(str(path)))
    assert ImageFile.of(files[0], "it", 1).pixels().size == (48, 64)


def test_a_bad_image_fails_only_its_row(smol, seeing, as_file, tmp_path, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    monkeypatch.chdir(folder)
    (tmp_path / "secret.png").write_bytes(as_file(B))
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    faults = [
        ("gone.png", "missing image: there is no file 'gone.png'"),
        ("a\0.png", "missing image"),
        (None, "no image: 'image' is empty"),
        ({"bytes": None, "path": None}, "no image"),
        ([A, ""], "no image: image 2 of the list is blank"),
        ("../secret.png", "image out of bounds"),
        (str(tmp_path / "secret.png"), "image out of bounds"),
        ("link.png", "image out of bounds"),
        ("http://127.0.0.1:9/a.png", "bad image: image 1 is on the web"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "bad image: image 1 is not a file of JPEG"),
        (as_file(A)[:-60], "bad image: image 1 is damaged"),
        ("data:image/png;base64,A", "bad image: image 1 is not valid base64"),
        (7, "bad image: image 1 is of the type int"),
        (png_that_claims(8000, 5000), "image too large: image 1 is 8,000 by 5,000 pixels"),
        (png_that_claims(40000, 25000), "image too large: image 1 has 1,000,000,000 pixels"),
        (png_that_claims(1, 30000), "bad image: image 1 is 1 by 30,000 pixels"),
        ([A] * 9, "too many images: the row has over 8"),
    ]
    good, *bad = seeing([{"image": cell} for cell in (A, *(cell for cell, _ in faults))], task=TASK)
    assert first_scores([good]) == near([smol.own("What?", [A], "a cat")])
    assert [row["error"][: len(start)] for row, (_, start) in zip(bad, faults, strict=True)] == [
        start for _, start in faults
    ]
    right = near(smol.own("What?", [B], "a cat"))
    task = ScoreTask(
        image_column="image", template="What?", candidates=["a cat"], image_root=tmp_path
    )
    rows = [{"image": path} for path in ("link.png", "../secret.png", "secret.png")]
    assert first_scores(seeing(rows, task=task)) == [right] * 3
    assert seeing.score("What?", ["a cat"], images=[tmp_path / "secret.png"])[0].log_prob == right


@pytest.mark.parametrize(
    ("prompt", "options", "error"),
    [
        ("An <image> tag", {}, "media placeholder"),
        ([user({"type": "image"}, {"type": "image"})], {}, "no image: message 0"),
        ([{"role": "system", "content": "Look."}], {}, "no message is the user's"),
        (
            "So?",
            {"chat_template": "{% for m in messages %}{{ m.content[-1].text }}{% endfor %}"},
            "image lost",
        ),
        ("So?", {"max_megapixels": 0.001}, "--max-megapixels is 0.001"),
        ("x" * 2100, {"truncate": "left"}, "cutting the prompt would cut an image"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_no_image_is_dropped_or_cut(seeing, prompt, options, error):
    with pytest.raises(RowError, match=error):
        seeing.score(prompt, ["a cat"], images=[A], **options)


def test_examples_show_their_own_images_and_a_baseline_shows_none(smol, seeing):
    shown = [user({"type": "image"}, "What?"), {"role": "assistant", "content": "a dog"}]
    examples = [{"prompt": "What?", "images": [B], "gold": "a dog"}]
    found = seeing.score(
        "What?", ["a cat", "a dog"], images=[A], examples=examples, baseline="blank"
    )
    assert found[0].log_prob == near(smol.own([None, "What?"], [B, A], "a cat", before=shown))
    assert found[0].baseline_log_prob == near(smol.own(["N/A"], [B], "a cat", before=shown))
    assert not found.warnings  # the same text with another image is not the row's own example


def test_all_questions_share_one_image(smol):
    scorer, options = Scorer(smol.folder), ["a cat", "a dog"]
    questions = [{"question": f"Q{n}?", "options": options} for n in range(3)]
    answers = scorer.decide(None, questions, images=[A])
    assert scorer.stats.encoded_images == 1
    for question, answer in zip(questions, answers, strict=True):
        text = f"\n\nQuestion: {question['question']}"
        blank = scorer.score(f"N/A{text}", options, chat=True)
        gains = [smol.own(text, [A], o) - b.log_prob for o, b in zip(options, blank, strict=True)]
        logits = np.array(gains) * 2 / (len("a cat") + 1)
        assert [*answer["distribution"].values()] == near(np.exp(logits) / np.exp(logits).sum())


def test_pairs_in_each_layout(smol, seeing):
    replies = {"chosen": "a cat", "rejected": "a dog"}
    whole = {
        side: [user({"type": "image"}, "What?"), {"role": "assistant", "content": reply}]
        for side, reply in replies.items()
    }
    rows = [{"prompt": "What?", **replies}, {"prompt": "<image>What?", **replies}, whole]
    found = seeing([row | {"images": [A]} for row in rows], task=PairsTask(image_column="images"))
    right = near([smol.own("What?", [A], f"{reply}<end>\n") for reply in replies.values()])
    assert [[row["chosen_score"], row["rejected_score"]] for row in found] == [right] * 3
    [unasked] = seeing([rows[0] | {"images": [A]}], task=PairsTask(chat=True))
    assert unasked["error"] == "not text: the row has images, which only --image-column shows"


def test_a_value_head_rewards_a_reply_about_an_image(smol, tmp_path):
    folder, weight = shutil.copytree(smol.folder, tmp_path / "model"), torch.randn(1, 64)
    head = {"v_head.summary.weight": weight, "v_head.summary.bias": torch.zeros(1)}
    save_file(head, folder / "value_head.safetensors")
    asked = user({"type": "image", "image": A}, "What?")
    row = {side: [asked, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    [found] = Scorer(folder, task=PairsTask(max_images=1))([row])
    text = smol.processor.apply_chat_template(row["chosen"])
    states = smol.model.model(**smol.processor(text=[text], images=[[A]], return_tensors="pt"))
    assert found["chosen_score"] == near((weight @ states.last_hidden_state[0, -1]).item())


@pytest.mark.parametrize("sharing", ["auto", "off"])
def test_the_loss_of_a_conversation_with_an_image_between_its_replies(family, sharing):
    own, said = family("qwen2_5_vl"), {"role": "assistant", "content": "a cat"}
    talk = [user("<image>What?"), said, user("And <image>?"), said | {"content": "a dog"}]
    scorer = Scorer(own.folder, task=LossTask(image_column="images"), sharing=sharing)
    [row] = scorer([{"messages": talk, "images": [A, B]}])
    before = [user({"type": "image"}, "What?"), said]
    first = own.own("What?", [A], "a cat<end>\n")
    second = own.own(["And ", None, "?"], [A, B], "a dog<end>\n", before=before)
    assert row["turn_losses"] == near([-first / 7, -second / 7])
    asked = {"instruction": "What?", "output": "a cat", "images": [A]}
    [row] = scorer([asked], task=LossTask(image_column="images", ifd=True))
    [bare] = scorer(
        [{"instruction": "What?", "output": "a cat"}], task=LossTask(chat=True, ifd=True)
    )
    assert row["unconditional_loss"] == near(bare["unconditional_loss"])
    assert row["loss"] == near(-own.own("What?", [A], "a cat") / 5)
