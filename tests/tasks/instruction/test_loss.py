import math
import re
from collections import Counter

import pytest
import torch

from prefixscore import Scorer
from prefixscore._table.losses import report_losses, tally_losses
from prefixscore.samples import InstructionDataset
from prefixscore.tasks import LossTask
from tests.support import eager_log_probs, near, tiny_module, tiny_tokenizer
from tests.tasks.support import INSTRUCTIONS, call, read_output, write_rows

ROWS = [
    *INSTRUCTIONS,
    {"instruction": "Finish", "input": "about th", "response": "e parcel"},
]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--chat", "--append-eos"], {"chat": True, "append_eos": True}),
        (["--template", "{instruction}: {input}"], {"template": "{instruction}: {input}"}),
    ],
)
def test_the_loss_is_what_transformers_gives_for_the_samples(
    cli, tiny_model, tmp_path, flags, options
):
    source = write_rows(tmp_path / "in.jsonl", ROWS)
    result = cli("loss", source, tmp_path / "out", "--model", tiny_model, "--no-ray", *flags)
    rows, module = read_output(tmp_path / "out"), tiny_module()
    for row, item in zip(rows, InstructionDataset(source, tiny_model, 128, **options), strict=True):
        with torch.inference_mode():
            expected = module(**{name: ids[None] for name, ids in item.items()}).loss.item()
        assert row["loss"] == near(expected)
        assert row["perplexity"] == pytest.approx(math.exp(row["loss"]))
        assert row["num_tokens"] == (item["labels"] != -100).sum()

    tokens = sum(row["num_tokens"] for row in rows)
    mean = sum(row["loss"] * row["num_tokens"] for row in rows) / tokens
    assert re.search(rf"Mean loss +{mean:.4f} over {tokens} response tokens", result.out)


def test_ifd_divides_by_the_loss_with_no_prompt(tiny_model):
    scorer, module = Scorer(tiny_model, task=LossTask(ifd=True)), tiny_module()
    for row in call(scorer, INSTRUCTIONS):
        alone = eager_log_probs(module, [0, *tiny_tokenizer().encode(row["response"])], 1)
        assert row["unconditional_loss"] == near(-sum(alone) / len(alone))
        assert row["ifd"] == pytest.approx(row["loss"] / row["unconditional_loss"])
    assert scorer.stats.computed_tokens < scorer.stats.path_tokens


def test_a_long_row_is_an_error_unless_it_may_be_cut(tiny_model):
    rows = [{"instruction": "z" * 600, "response": "yes"}, INSTRUCTIONS[0]]
    long, short = call(Scorer(tiny_model, task=LossTask()), rows)
    assert long["error"].startswith("too long") and long["loss"] is None
    cut, same = call(Scorer(tiny_model, task=LossTask(truncate="left")), rows)
    assert cut["loss"] > 0 and cut["warnings"][0].startswith("truncated")
    assert same["loss"] == near(short["loss"])


def test_the_histogram_adds_up_across_parts():
    totals = tally_losses([5.0, 5.5], [1, 1]) + tally_losses([6.5, 40.0], [7, 1])
    [(_, mean), *bins] = report_losses(totals, "tokens")
    assert mean == "9.6000 over 10 tokens"
    assert [" ".join(text.split()) for _, text in bins] == [
        f"5 to 6 {'#' * 30} 2",
        f"6 to 8 {'#' * 15} 1",
        "8 to 12 0",
        f"12 or more {'#' * 15} 1",
    ]
    assert report_losses(Counter(), "tokens") == []
