"""Reports of the tasks whose rows come to one number."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import prefixscore
from prefixscore import tasks
from prefixscore._report.figures import QUANTILES
from tests.support import CASES, TEXT, save_model, tiny_module, tiny_tokenizer


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    draw = random.Random(0)

    def text():
        return " ".join(draw.choices(TEXT.split(), k=draw.randint(2, 8)))

    names = "text", "instruction", "response", "chosen", "rejected", "query"
    made = [
        {name: text() for name in names}
        | {"documents": [text(), text(), text()], "relevant": n % 3, "kind": n % 2}
        | {"audio_tokens": [draw.choices(range(8), k=20) for _ in range(4)]}
        for n in range(40)
    ]
    (path := tmp_path_factory.mktemp("rows") / "rows.json").write_text(json.dumps([*made, {}]))
    return path


@pytest.mark.parametrize(
    ("task", "name", "values"),
    [
        (tasks.PerplexityTask(), "loss", lambda frame: frame["loss"]),
        (tasks.LossTask(column_prefix="x_"), "loss", lambda frame: frame["x_loss"]),
        (tasks.AudioLossTask(), "loss", lambda frame: frame["loss"]),
        (tasks.PairsTask(), "margin", lambda frame: frame["margin"]),
        (tasks.RerankTask(), "top relevance", lambda frame: frame["relevance"].map(max)),
        (
            tasks.RerankTask(gold_column="relevant"),
            "nDCG@10 among the listed documents",
            lambda f: f.apply(
                lambda r: 1 / np.log2(2 + list(r["ranking"]).index(r["relevant"])), axis=1
            ),
        ),
        (
            tasks.InstructionSamplesTask(),
            "labelled tokens",
            lambda f: f["labels"].map(lambda row: sum(row != -100)),
        ),
        (
            tasks.AudioSamplesTask(settings={"num_audio_codebook": 4}),
            "length",
            lambda frame: frame["length"],
        ),
    ],
)
def test_every_task_has_a_report(task, name, values, rows, tiny_model, tmp_path, report, cli):
    model, out = CASES / "audio_tiny" if "audio" in task.name else tiny_model, tmp_path / "out"
    summary = prefixscore.run(rows, out, model=model, task=task, no_ray=True, rows_per_part=16)
    found, expected = report(out, "--by=kind", "--rows=3"), values(pd.read_parquet(out)[:40])
    assert (found["metrics"], found["failed"]) == (approx(summary.metrics), 1)
    own = found["values"]
    assert own["name"] == name and list(own["quantiles"].values()) == approx(
        np.quantile(expected, QUANTILES)
    )
    edges, counts = own["histogram"].values()
    assert [edges[0], edges[-1], own["mean"]] == approx(list(expected.agg(["min", "max", "mean"])))
    assert sum(counts) == own["count"] == 40
    assert [row["source_row"] for row in own["lowest"]] == list(expected.nsmallest(3).index)
    assert [row["source_row"] for row in own["highest"]] == list(expected.nlargest(3).index)
    for other in ([], [out]):
        assert cli("report", out, *other, "--by=kind", "--html", tmp_path / "page.html").status == 0


def test_two_models_are_paired_by_bits_per_byte(rows, tiny_model, tmp_path, report, cli):
    other = save_model(tmp_path / "model", tiny_module(seed=1))
    for name, model in (("a", tiny_model), ("b", other)):
        cli("perplexity", rows, tmp_path / name, "--model", model, "--no-ray")
    first, second = (pd.read_parquet(tmp_path / name)[:40] for name in "ab")
    found = report(tmp_path / "a", tmp_path / "b")
    assert found["jobs"][0]["metrics"]["loss"] == approx(
        np.average(first["loss"], weights=first["num_tokens"])
    )
    bits = second["bits_per_byte"], first["bits_per_byte"]
    own, interval = (
        found["comparison"],
        stats.ttest_rel(*bits).confidence_interval(),
    )
    assert (own["difference_low"], own["difference_high"]) == approx(interval)
    assert own["examples"][0]["source_row"] == (bits[0] - bits[1]).abs().idxmax()
    assert "takes no --gold-column" in cli("report", tmp_path / "a", "--gold-column=kind").err
    assert "a perplexity and a score job" in cli("report", tmp_path / "a", CASES / "output_v1").err


def test_losses_over_other_tokens_are_compared_by_their_totals(rows, tiny_model, tmp_path, report):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["customer would", "parcel", "football"])
    other = save_model(tmp_path / "model", tiny_module(vocab_size=len(tokenizer)), tokenizer)
    outputs = tmp_path / "a", tmp_path / "b"
    for output, model in zip(outputs, (tiny_model, other), strict=True):
        prefixscore.run(rows, output, model=model, task=tasks.LossTask(), no_ray=True)
    found = report(*outputs)["comparison"]
    totals = [pd.read_parquet(output).eval("loss * num_tokens").mean() for output in outputs]
    assert found["measure"] == "total_loss" and [found["first"], found["second"]] == approx(totals)
    assert report(outputs[0], outputs[0])["comparison"]["measure"] == "loss"


def test_reranking_jobs_share_gold_only_over_the_same_documents(tiny_model, tmp_path, report, cli):
    rows = [{"query": "late", "documents": ["a", "b c"], "other": ["b c", "a"], "gold": 1}] * 2
    (source := tmp_path / "in.json").write_text(json.dumps(rows))
    own, other = outputs = tmp_path / "own", tmp_path / "other"
    for output, flag in zip(
        outputs, ("--gold-column=gold", "--documents-column=other"), strict=True
    ):
        cli("rerank", source, output, flag, "--model", tiny_model, "--no-ray")
    assert report(own)["values"]["name"] == "top relevance"  # 1 may count from 0 or from 1
    settled = report(own, own, "--gold-format=index", "--gold-from=first")
    assert settled["comparison"]["second"] == settled["jobs"][0]["metrics"]["ndcg_at_10"]
    assert "grades other documents" in cli("report", own, other).err


def test_a_users_own_task_is_counted(rows, tiny_model, tmp_path, report):
    class Own(tasks.PerplexityTask):
        name = "mine"

    prefixscore.run(rows, tmp_path / "out", model=tiny_model, task=Own(), no_ray=True)
    assert report(tmp_path / "out").items() >= {"task": "mine", "rows": 41, "failed": 1}.items()
