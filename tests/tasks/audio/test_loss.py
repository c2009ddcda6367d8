import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from prefixscore import Scorer, UsageError
from prefixscore.tasks import AudioLossTask, AudioSamplesTask
from prefixscore.tasks._audio.model import batches_within
from prefixscore.tasks._audio.sample import AudioSample
from tests.support import read_cases
from tests.tasks.support import (
    AUDIO_MODEL,
    AUDIO_SHAPE,
    audio_row,
    call,
    read_output,
    write_rows,
)

CASES = read_cases("audio.jsonl")
ROWS = [
    audio_row(np.random.default_rng(n), 10 + 7 * n, language_id="en", instruct="calm")
    for n in range(8)
]


def close(loss):
    return None if loss is None else pytest.approx(loss, abs=1e-4)


def losses(rows):
    return [row["loss"] for row in rows]


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(AUDIO_MODEL, tmp_path / "checkpoint")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["about"])
def test_each_case_alone_gives_its_loss(case):
    task = AudioLossTask(settings=case["settings"] | {"simple": case["simple"]})
    [row] = call(Scorer(AUDIO_MODEL, task=task), [case["row"]])
    assert row["error"] is None and row["loss"] == close(case["expected"]["loss"])
    assert row["codebook_counts"] == (np.array(case["expected"]["labels"]) >= 0).sum(1).tolist()


@pytest.mark.parametrize("budget", [1, 80, 4096])
def test_the_cases_give_their_losses_in_a_batch(budget):
    scorer = Scorer(AUDIO_MODEL, task=AudioLossTask(), max_batch_tokens=budget)
    expected = [case["expected"] for case in CASES]
    samples = [
        AudioSample(*(np.array(case[name]) for name in ("input_ids", "labels", "audio_mask")))
        for case in expected
    ]
    rows = scorer.run(AudioLossTask(), samples)
    assert [row.get("loss") for row in rows] == [close(case["loss"]) for case in expected]


def test_batches_fit_the_budget_with_their_padding():
    lengths = dict(enumerate([10, 90, 30, 10, 500, 40]))
    assert list(batches_within(lengths, 100)) == [[0, 3, 2], [5], [1], [4]]


def test_a_codebook_with_no_label_counts_as_zero():
    task = AudioLossTask(settings={"mask_ratio_range": [0.05, 0.05]})
    rows = call(Scorer(AUDIO_MODEL, task=task), ROWS)
    partial = [row for row in rows if min(row["codebook_counts"]) == 0 and row["loss"]]
    assert partial
    for row in partial:
        cells = zip([8, 6, 4, 2], row["codebook_loss_sums"], row["codebook_counts"], strict=True)
        assert row["loss"] == close(sum(w * total / n for w, total, n in cells if n) / 20)


def test_the_defaults_mask_half_with_all_conditioning():
    settings = AUDIO_SHAPE | {
        "mask_ratio_range": [0.5, 0.5],
        "drop_cond_ratio": 0,
        "language_ratio": 1,
        "use_pinyin_ratio": 0,
        "only_instruct_ratio": 0,
    }
    rows = [row | {"text_pinyin": "bao1"} for row in ROWS]
    by_default = call(Scorer(AUDIO_MODEL, task=AudioLossTask()), rows)
    assert by_default == call(Scorer(AUDIO_MODEL, task=AudioLossTask(settings=settings)), rows)
    samples = call(Scorer(AUDIO_MODEL, task=AudioSamplesTask(settings=settings)), rows)
    for row, sample in zip(by_default, samples, strict=True):
        assert row["codebook_counts"] == (np.array(sample["labels"]) >= 0).sum(1).tolist()


def test_the_command_keeps_bad_rows_apart(cli, tmp_path):
    bad = [audio_row(np.random.default_rng(0), 2048), ROWS[0] | {"audio_tokens": [[16]] * 4}]
    source = write_rows(tmp_path / "in.jsonl", ROWS + bad)
    flags = "--model", AUDIO_MODEL, "--no-ray"
    result = cli("audio-loss", source, tmp_path / "whole", *flags)
    *good, long, outside = read_output(tmp_path / "whole")
    assert long["error"].startswith("too long") and "out of range" in outside["error"]
    assert f"{np.mean(losses(good)):.4f} over 8 rows" in result.out

    cli("audio-loss", source, tmp_path / "parts", *flags, "--rows-per-part", 1)
    assert losses(read_output(tmp_path / "parts"))[:8] == list(map(close, losses(good)))


def test_a_checkpoint_in_shards_loads(checkpoint):
    weights = load_file(checkpoint / "model.safetensors")
    files = {name: f"model-{int(name.startswith('llm.'))}.safetensors" for name in weights}
    for file in set(files.values()):
        save_file({k: v for k, v in weights.items() if files[k] == file}, checkpoint / file)
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (checkpoint / "model.safetensors").unlink()
    sharded, whole = (Scorer(folder, task=AudioLossTask()) for folder in (checkpoint, AUDIO_MODEL))
    assert losses(call(sharded, ROWS)) == list(map(close, losses(call(whole, ROWS))))


@pytest.mark.parametrize("name", ["llm.norm.weight", "audio_heads.weight"])
def test_a_missing_weight_is_refused(checkpoint, name):
    weights = load_file(f"{AUDIO_MODEL}/model.safetensors")
    del weights[name]
    save_file(weights, checkpoint / "model.safetensors")
    with pytest.raises(UsageError, match=name):
        Scorer(checkpoint, task=AudioLossTask())


def test_another_model_or_another_mask_id_is_refused(tiny_model):
    with pytest.raises(UsageError, match="not an OmniVoice checkpoint"):
        Scorer(tiny_model, task=AudioLossTask())
    with pytest.raises(UsageError, match="audio_mask_id is 1024, but the checkpoint's is 16"):
        Scorer(AUDIO_MODEL, task=AudioLossTask(settings={"audio_mask_id": 1024}))
