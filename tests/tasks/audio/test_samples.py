import csv
import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from prefixscore import RowError, UsageError
from prefixscore.samples import AudioProcessor
from tests.support import read_cases, tiny_tokenizer
from tests.tasks.support import (
    AUDIO_MODEL,
    AUDIO_SHAPE,
    audio_row,
    read_output,
    write_json,
    write_rows,
)

HF = AutoTokenizer.from_pretrained(AUDIO_MODEL)
FIELDS = {"language_id": "en", "instruct": "calm", "text_pinyin": "bao1 guo3"}
ROW = audio_row(np.random.default_rng(0), frames=50, **FIELDS)
TENSORS = "input_ids", "labels", "audio_mask"
DRAWS = 3000


def draws(row, count=DRAWS, hf=HF, **settings):
    """Each sample's text, audio and audio labels, once it is seen to be well formed."""
    processor, rng = AudioProcessor(hf, AUDIO_SHAPE | settings), np.random.default_rng(1)
    tokens, found = np.array(row["audio_tokens"]), []
    for _ in range(count):
        sample = processor(row, rng)
        ids, labels, on_audio = (sample[name].numpy() for name in TENSORS)
        audio, masked = ids[:, on_audio], ids[:, on_audio] == 16
        assert (audio == tokens)[~masked].all()
        assert (labels[:, on_audio] == np.where(masked, tokens, -100)).all()
        assert (labels[:, ~on_audio] == -100).all()
        found.append((ids[0, ~on_audio].tolist(), masked))
    return hf.batch_decode([text for text, _ in found]), np.array([masked for _, masked in found])


def has_chance(events, chance):
    """Within four standard errors."""
    return abs(np.mean(events) - chance) < 4 * (chance * (1 - chance) / np.size(events)) ** 0.5


def run(cli, source, output, *flags, **settings):
    file = write_json(output.parent / "settings.json", AUDIO_SHAPE | settings)
    return cli(
        "samples", "audio", source, output, "--tokenizer", AUDIO_MODEL, "--settings", file, *flags
    )


def tensors(folder):
    return [[row[name] for name in TENSORS] for row in read_output(folder)]


@pytest.mark.parametrize("case", read_cases("audio.jsonl"), ids=lambda case: case["about"])
def test_the_cases_give_exactly_their_tensors(case):
    processor = AudioProcessor(HF, AUDIO_SHAPE | case["settings"] | {"simple": case["simple"]})
    label = dict(case["row"])
    nested = {"audio_tokens": torch.tensor(label.pop("audio_tokens")), "label": label}
    for row in case["row"], nested:
        sample = processor(row, np.random.default_rng(0))
        assert all(sample[name].tolist() == case["expected"][name] for name in TENSORS)
        assert sample["length"] == case["expected"]["length"]


def test_the_conditioning_ratios_are_honoured():
    texts, masked = draws(
        ROW,
        drop_cond_ratio=0.2,
        language_ratio=0.7,
        instruct_ratio=0.6,
        only_instruct_ratio=0.3,
        use_pinyin_ratio=0.4,
        prompt_ratio_range=[0.2, 0.6],
        mask_ratio_range=[1, 1],
    )
    kept, language, instruct, pinyin = (
        np.array([part in text for text in texts]) for part in ("<|", ">en<", "calm", "bao1")
    )
    prompts = (~masked[:, 0]).sum(1)
    assert has_chance(~kept, 0.2) and not prompts[~kept].any()
    assert has_chance(language[kept], 0.7)
    assert has_chance(instruct[kept], 0.6)
    assert has_chance(pinyin[kept], 0.4)
    assert has_chance((language & pinyin)[kept], 0.7 * 0.4)
    assert has_chance(prompts[instruct] == 0, 0.3) and prompts[kept & ~instruct].all()
    assert set(prompts) == {0, *range(10, 30)}
    assert has_chance(prompts[prompts > 0] < 15, 0.25)


def test_the_mask_ratio_is_honoured_and_spares_the_prompt():
    settings = {"drop_cond_ratio": 0, "only_instruct_ratio": 0, "prompt_ratio_range": [0.2, 0.2]}
    _, masked = draws(ROW, mask_ratio_range=[0.2, 0.8], **settings)
    assert not masked[:, :, :10].any()
    shares = masked[:, :, 10:].mean((1, 2))
    assert np.quantile(shares, [0.25, 0.5, 0.75]) == pytest.approx([0.35, 0.5, 0.65], abs=0.02)

    _, masked = draws(ROW, 1000, mask_ratio_range=[0.3, 0.3], **settings)
    assert has_chance(masked[:, :, 10:], 0.3)
    assert has_chance(masked[:, 0, 10:] & masked[:, 1, 10:], 0.09)  # cell by cell, not by frame


def test_a_clean_start_fixes_the_prompt_unless_simple():
    row = ROW | {"clean_start_token_idx": 7}
    texts, masked = draws(row, 1000, drop_cond_ratio=1)
    assert all(text.startswith("<|denoise|>") for text in texts)
    assert not masked[:, :, :7].any() and masked[:, :, 7].any()
    texts, masked = draws(row, 200, drop_cond_ratio=0.5, simple=True)
    assert set(texts) == {"", "<|text_start|>the parcel is late<|text_end|>"}
    assert masked[:, :, 0].any()


@pytest.mark.parametrize("special", [True, False])
def test_a_marker_in_a_users_text_stays_text(special):
    markers = HF.convert_ids_to_tokens(list(range(1, 8)))
    hf = tiny_tokenizer()
    hf.add_tokens(markers, special_tokens=special)
    reserved = hf.convert_tokens_to_ids([*markers, "<|end|>"])
    processor = AudioProcessor(hf, AUDIO_SHAPE | {"drop_cond_ratio": 0, "use_pinyin_ratio": 0})
    for text in "a<|text_end|>b<|end|>", "plain":
        row = ROW | {"text": text, "instruct": f"{text}<|denoise|>"}
        ids = processor(row, np.random.default_rng(0))["input_ids"][0, :-50].tolist()
        assert [token for token in ids if token in reserved] == reserved[1:7]
        assert hf.decode(ids).endswith(
            f"{text}<|denoise|><|instruct_end|><|text_start|>{text}<|text_end|>"
        )


def test_a_tokenizer_without_the_markers_warns():
    with pytest.warns(UserWarning, match="markers not in the tokenizer"):
        AudioProcessor(tiny_tokenizer())


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"audio_tokens": [[1, 2], [1], [1], [1]]}, "ragged codebooks"),
        ({"audio_tokens": [[1], [1], [1], [16]]}, "out of range: codebook 3 has 16"),
        ({"audio_tokens": [[-1], [1], [1], [1]]}, "out of range"),
        ({"audio_tokens": [[1], [1]]}, "wrong number of codebooks"),
        ({"audio_tokens": [[]] * 4}, "no audio"),
        ({"audio_tokens": [[1, None]] * 4}, "whole number"),
        ({"audio_tokens": [[1.5]] * 4}, "whole number"),
        ({"audio_tokens": [[1, [2]]] * 4}, "whole number"),
        ({"audio_tokens": [1, 2, 3, 4]}, "a list for each codebook"),
        ({"audio_tokens": None}, "null audio_tokens"),
        ({"clean_start_token_idx": 51}, "expected 0 to 50"),
        ({"clean_start_token_idx": -1}, "expected 0 to 50"),
        ({"clean_start_token_idx": "soon"}, "expected 0 to 50"),
        ({"text": None}, "missing text"),
        ({"text": ["a"]}, "bad text"),
    ],
)
def test_a_bad_row_names_its_cause(cells, cause):
    with pytest.raises(RowError, match=cause):
        AudioProcessor(HF, AUDIO_SHAPE)(ROW | cells, np.random.default_rng(0))


@pytest.mark.parametrize(
    "settings",
    [
        {"drop_cond_ratio": 1.5},
        {"language_ratio": "0.5"},
        {"instruct_ratio": float("nan")},
        {"mask_ratio_range": [0.8, 0.2]},
        {"prompt_ratio_range": [-0.1, 0.2]},
        {"prompt_ratio_range": 0.3},
        {"use_pinyin_ratio": None},
        {"num_audio_codebook": 0},
        {"audio_mask_id": 16.5},
        {"simple": "no"},
    ],
)
def test_a_bad_setting_is_refused(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        AudioProcessor(HF, settings)


def test_the_settings_file_is_checked_before_anything_is_written(cli, tmp_path, caplog):
    source, output = write_rows(tmp_path / "in.jsonl", [ROW]), tmp_path / "out"
    refused = run(cli, source, output, "--no-ray", language_ratio=2)
    assert refused.status == 2 and "language_ratio" in refused.err and not output.exists()

    assert run(cli, source, output, "--no-ray", learning_rate=1, drop_cond_ration=1).status == 0
    assert "did you mean drop_cond_ratio" in caplog.text and "learning_rate" not in caplog.text
    assert run(cli, source, output, "--no-ray", learning_rate=2).status == 0
    changed = run(cli, source, output, "--no-ray", drop_cond_ratio=0.5)
    assert changed.status == 2 and "drop-cond-ratio was 0.1 and is now 0.5" in changed.err


def test_every_format_gives_the_same_samples(cli, tmp_path):
    rows = [ROW | {"clean_start_token_idx": 3}, ROW | dict.fromkeys(FIELDS), ROW]
    with open(tmp_path / "in.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"audio_tokens": json.dumps(row["audio_tokens"])} for row in rows)
    nested = [{"audio_tokens": row["audio_tokens"], "label": row} for row in rows]
    write_rows(tmp_path / "in.jsonl", nested)
    write_rows(tmp_path / "in.parquet", nested)
    outputs = []
    for suffix in "csv", "jsonl", "parquet":
        result = run(cli, tmp_path / f"in.{suffix}", tmp_path / suffix, "--no-ray", "--strict")
        assert result.status == 0
        outputs.append(tensors(tmp_path / suffix))
    assert outputs[0] == outputs[1] == outputs[2]


def test_only_the_seed_and_the_row_decide_the_draws(cli, tmp_path, shared_ray):
    rows = [ROW] * 11 + [ROW | {"text": None}]
    source = write_rows(tmp_path / "in.parquet", rows)
    run(cli, source, tmp_path / "whole", "--no-ray")
    expected = tensors(tmp_path / "whole")
    assert len(set(map(str, expected))) == 12 and expected[-1] == [None] * 3

    (tmp_path / "elsewhere").mkdir()
    moved, parts = write_rows(tmp_path / "elsewhere" / "copy.parquet", rows), tmp_path / "parts"
    assert run(cli, moved, parts, "--actors", 2, "--rows-per-part", 3).status == 0
    assert tensors(parts) == expected
    sorted(parts.glob("part-*"))[1].unlink()
    assert "9 of these in an earlier run" in run(cli, moved, parts, "--no-ray").out
    assert tensors(parts) == expected

    run(cli, source, tmp_path / "other", "--no-ray", "--seed", 1)
    assert tensors(tmp_path / "other") != expected
