"""Two jobs, row by row."""

import json
import random
import re

import numpy as np
import pandas as pd
import peft
import pytest
from pytest import approx
from scipy import stats

from prefixscore._labels.observation import Observation, Offer
from prefixscore._report.compare.matching import counterparts, paired_questions
from prefixscore._report.compare.paired import Paired
from tests.report.conftest import judged
from tests.support import CASES, TEXT, save_model, tiny_module


def test_two_jobs_in_different_orders_are_paired(jobs, report, cli):
    found = report(jobs.first, jobs.second, "--by=team", "--rows=2000")
    first, second, compared = judged(jobs.first), judged(jobs.second), found["comparison"]
    assert [job["metrics"]["accuracy"] for job in found["jobs"]] == approx(
        [first["right"].mean(), second["right"].mean()]
    )
    for own, rows in (
        (compared, first.index),
        (compared["groups"]["b"], first.index[first["team"] == "b"]),
    ):
        ours, theirs = (one["right"][rows] * 1.0 for one in (first, second))
        expected = [(theirs - ours).mean(), *stats.ttest_rel(theirs, ours).confidence_interval()]
        assert [own[f"difference{end}"] for end in ("", "_low", "_high")] == approx(expected)
    differ = first[first["best"] != second["best"]]
    listed = {
        row["source_row"]: (row["first"], row["second"])
        for row in compared["examples"]
        if "gold" in row
    }
    assert listed == {
        n: (row["best_candidate"], second["best_candidate"][n]) for n, row in differ.iterrows()
    }
    assert compared["only_first_right"] == (first["right"] & ~second["right"]).sum()
    assert "the first is higher" in cli("report", jobs.first, jobs.second).out


def test_the_same_rows_saved_another_way_are_compared_and_others_refused(
    jobs, report, cli, tmp_path
):
    frame = pd.read_parquet(jobs.source)
    frame.to_json(tmp_path / "same.jsonl", orient="records", lines=True)
    frame[::-1].to_parquet(tmp_path / "other.parquet", index=False)
    same = report(jobs.first, jobs.run("same", source=tmp_path / "same.jsonl"))["comparison"]
    assert (same["difference"], same["disagreements"]) == (0, 0)
    for other in (jobs.run("other", source=tmp_path / "other.parquet"), jobs.run("few", limit=9)):
        run = cli("report", jobs.first, other)
        assert run.status == 2 and "over different rows" in run.err


def test_each_job_keeps_its_gold_and_reordered_candidates_agree(score, report, cli, tmp_path):
    frame = pd.DataFrame({"prompt": ["a", "b c", "d"], "gold": 0, "other_gold": 1, "note": None})
    frame["candidates"], frame["reversed"] = [[" x", " y z"]] * 3, [[" y z", " x"]] * 3
    frame.to_parquet(tmp_path / "in.parquet")
    frame.to_csv(tmp_path / "in.csv", index=False)
    frame.rename(columns={"prompt": "text"})[::-1].to_parquet(tmp_path / "other.parquet")
    first, second, third = (tmp_path / name for name in "abc")
    score(tmp_path / "in.parquet", "--gold-column=gold", output=first)
    flags = "--gold-column=other_gold", "--gold-format=index", "--candidates-column=reversed"
    score(tmp_path / "in.csv", *flags, output=second)
    found = report(first, second)["comparison"]
    assert (found["rows"], found["difference"], found["disagreements"]) == (3, 0, 0)
    score(tmp_path / "other.parquet", "--prompt-column=text", output=third)
    assert "may be over different rows" in cli("report", first, third).err


WORDS = [" billing", " delivery", " account"]
COUNTS = "disagreements", "only_first_right", "only_second_right", "difference"


def counts(found):
    return [found["comparison"][name] for name in COUNTS]


@pytest.fixture
def rows():
    draw = random.Random(0)
    return [{"prompt": " ".join(draw.sample(TEXT.split(), 3)), "gold": n % 3} for n in range(20)]


def test_borrowed_gold_follows_its_candidate_to_another_place(rows, run, report):
    first = run("a", rows, candidates=WORDS, gold_column="gold")
    second = run("b", rows, candidates=WORDS[1:] + WORDS[:1])
    for found in (report(first, second), report(second, first)):
        assert counts(found) == [0, 0, 0, 0] and found["comparison"]["rows"] == 20
        assert found["jobs"][0]["metrics"] == approx(found["jobs"][1]["metrics"])


def test_gold_that_names_other_candidates_in_each_job_gives_no_accuracy(rows, run, report, cli):
    orders = {"a": WORDS, "b": WORDS[::-1]}
    jobs = [run(name, rows, candidates=own, gold_column="gold") for name, own in orders.items()]
    found, text = report(*jobs), cli("report", *jobs).out
    assert found["comparison"]["disagreements"] == 0 and "does better" not in text
    assert [job["metrics"] for job in found["jobs"]] == [{}, {}]
    assert "row 0 is 'billing' in the first and 'account' in the second" in text
    assert "--gold-from first" in text
    for side, job in zip(("first", "second"), jobs, strict=True):
        found = report(*jobs, "--gold-from", side)
        assert counts(found) == [0, 0, 0, 0]
        assert found["comparison"]["first"] == report(job)["metrics"]["accuracy"]


def test_a_file_whose_candidates_were_shuffled_has_the_same_rows(rows, run, report, cli):
    def offering(order):
        return [
            row | {"candidates": order(n), "gold": order(n).index(WORDS[row["gold"]])}
            for n, row in enumerate(rows)
        ]

    first = run("a", offering(lambda n: WORDS), gold_column="gold")
    shuffled = run("b", offering(lambda n: random.Random(n).sample(WORDS, 3)), gold_column="gold")
    assert counts(report(first, shuffled)) == [0, 0, 0, 0]
    others = run("c", offering(lambda n: [*WORDS, " late"]), gold_column="gold")
    assert "over different rows" in cli("report", first, others).err


@pytest.mark.parametrize(
    ("candidates", "gold_labels"),
    [
        ([" days", " a", " refund"], None),
        ([" a", " account", " billing", " delivery"], ["9", "2", "0", "1"]),
        ([" Account", " Billing", " a"], ["2", "0", "1"]),
    ],
)
def test_picks_of_which_only_one_is_right_always_disagree(
    candidates, gold_labels, rows, run, report
):
    first = run("a", rows, candidates=WORDS, gold_column="gold", normalize="token")
    second = run("b", rows, candidates=candidates, gold_column="gold", gold_labels=gold_labels)
    gold, ours = (pd.read_parquet(first)[name] for name in ("gold", "best"))
    theirs = pd.read_parquet(second)["best"].map(lambda n: int((gold_labels or "012")[n]))
    differ = ours != theirs
    expected = [rows.sum() for rows in (differ, differ & (ours == gold), differ & (theirs == gold))]
    assert counts(report(first, second))[:3] == expected and any(expected[1:])


def test_candidates_that_were_reworded_and_reordered_are_known_by_their_gold(rows, run, report):
    rows = [row | {"gold": row["gold"] % 2} for row in rows]
    first = run("a", rows, candidates=[" a", " b"], gold_column="gold")
    second = run("b", rows, candidates=[" y", " x"], gold_column="gold", gold_labels=["1", "0"])
    agree = (pd.read_parquet(first)["best"] != pd.read_parquet(second)["best"]).sum()
    disagreements, first_better, second_better, _ = counts(report(first, second))
    assert disagreements == first_better + second_better == 20 - agree


def test_reworded_candidates_borrow_an_index_but_not_a_text(rows, run, report):
    rows = [row | {"name": WORDS[row["gold"]]} for row in rows]
    first, second = run("a", rows, candidates=WORDS), run("b", rows, candidates=[" x", " y", " z"])
    frame, flags = pd.read_parquet(second), (first, second, "--gold-from=first", "--gold-column")
    accuracy = (frame["best"] == frame["gold"]).mean()
    assert report(*flags, "gold")["comparison"]["second"] == approx(accuracy)
    assert report(*flags, "name")["jobs"][1]["metrics"] == {}


def test_questions_and_their_options_may_be_in_another_order(run, report):
    late, team = {"type": "boolean", "question": "Late?"}, {"question": "Team?", "options": WORDS}
    rows = [
        {"state": f"{n} days", "own": [late | {"gold": n % 2 == 0}, team | {"gold": WORDS[n % 3]}]}
        for n in range(9)
    ]
    first = run("a", rows, questions_column="own")
    second = run("b", rows, questions=[team | {"options": WORDS[::-1]}, late])
    found = report(first, second)
    assert counts(found) == [0, 0, 0, 0] and found["jobs"][0]["metrics"]["judged"] == 18
    assert found["jobs"][0]["metrics"] == approx(found["jobs"][1]["metrics"], rel=1e-3)


def test_jobs_with_no_confidence_and_no_gold_still_disagree(rows, jobs, run, report, cli):
    first = run("a", rows, candidates=WORDS)
    second = run("b", rows, jobs.other_model, candidates=WORDS, top_k=2)
    found = report(first, second, "--by=gold")["comparison"]
    differ = (pd.read_parquet(first)["best"] != pd.read_parquet(second)["best"]).sum()
    assert (found["measure"], found["disagreements"]) == (None, differ) and differ
    text = cli("report", first, second).out
    assert "other  without --top-k" in text and "other  --top-k 2" in text


def test_jobs_that_differ_by_their_head_have_distinct_names(run, cli):
    example = json.loads((CASES / "head_v1/example.json").read_text())
    del example["answers"]
    jobs = [
        run(name, [example], CASES / "decision_tiny", head=head and str(CASES / head))
        for name, head in (("a", None), ("b", "head_v1"))
    ]
    text = cli("report", *jobs).out
    assert "Unlike the other" not in text
    names = [line for line in text.splitlines() if line.startswith("  Job ")]
    assert len(set(names)) == 2 and " and the head " in names[1]


def test_a_job_with_an_adapter_is_named_and_compared_with_its_base(rows, run, cli, tmp_path):
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny_module(), settings).save_pretrained(adapter := tmp_path / "lora")
    flags = {"candidates": WORDS, "gold_column": "gold"}
    jobs = run("a", rows, **flags), run("b", rows, adapter=str(adapter), **flags)
    text = cli("report", *jobs).out
    first, second = (pd.read_parquet(job)["best"] for job in jobs)
    assert text.count(f" and the adapter {adapter}\n") == 1
    assert f"They disagree  on {(first != second).sum()} rows" in text and any(first != second)


@pytest.mark.parametrize(
    ("wins", "ties", "higher"), [(2, 0, None), (4, 2, None), (5, 5, None), (6, 0, "second")]
)
def test_a_few_rows_give_no_verdict(wins, ties, higher):
    paired, second = Paired(), np.array([1.0] * wins + [0] * ties)
    paired.add(0 * second, second, np.ones(len(second)))
    found = paired.figures(are_shares=True)
    assert found["higher"] == higher
    assert found["difference_high"] <= 1 if ties else found["difference_high"] is None


def test_reworded_questions_and_options_are_known_by_their_ids_and_keys():
    def asked(id, text, options):
        return Observation(0, 1, offer=Offer(tuple(options.values()), tuple(options), id, text))

    ours = [asked("team", "Who?", {"bill": "Bills", "ship": "Post"}), asked("mine", "Why?", {})]
    theirs = [asked("new", "How?", {}), asked("team", "Which?", {"ship": "Mail", "bill": "Money"})]
    assert paired_questions(ours, theirs) == [(ours[0], theirs[1])]
    assert counterparts(ours[0], theirs[1]) == {0: 1, 1: 0}


def test_jobs_of_one_models_two_revisions_are_told_apart(rows, run, cli, tmp_path):
    jobs = [
        run(
            str(seed),
            rows[:1],
            save_model(tmp_path / "m", tiny_module(seed=seed)),
            candidates=WORDS,
        )
        for seed in (0, 1)
    ]
    assert len(set(re.findall("the model's revision .*", cli("report", *jobs).out))) == 2


def test_any_number_of_jobs_are_each_compared_with_the_first(rows, jobs, run, report, cli):
    flags = {"candidates": WORDS, "normalize": "token"}
    three = [
        run("a", rows, **flags),
        run("b", rows, jobs.other_model, **flags, gold_column="gold"),
        run("c", rows, candidates=WORDS[::-1]),
    ]
    found = report(*three)
    gold = [WORDS[row["gold"]] for row in rows]
    right = [(pd.read_parquet(job)["best_candidate"] == gold).mean() for job in three]
    assert [job["metrics"]["accuracy"] for job in found["jobs"]] == approx(right)
    differences = [own["difference"] for own in found["comparisons"]]
    assert differences == approx([right[1] - right[0], right[2] - right[0]])
    assert report(*three, "--gold-from", three[1]) == found
    assert "one of the OUTPUTs" in cli("report", *three, "--gold-from=third").err
    page = three[0] / "_page.html"
    text = cli("report", *three, "--html", page).out
    assert re.search(r"the majority label +35.0%", text) and "Side by side" in page.read_text()


def test_one_job_whose_gold_conflicts_leaves_all_without_accuracy(rows, run, report):
    orders = {"a": WORDS, "b": WORDS, "c": WORDS[::-1]}
    found = report(*(run(n, rows, candidates=own, gold_column="gold") for n, own in orders.items()))
    assert [job["metrics"] for job in found["jobs"]] == [{}] * 3
    assert ["gold_conflict" in own for own in found["comparisons"]] == [False, True]


@pytest.mark.parametrize("gold_in", ["score", "decide"])
def test_score_is_compared_with_the_question_that_has_its_candidates(
    gold_in, rows, run, report, cli
):
    late, team = {"type": "boolean", "question": "Late?"}, {"question": "Team?", "options": WORDS}
    rows = [row | {"late": row["gold"] > 0} for row in rows]
    asked = [
        row | {"state": row["prompt"], "questions": [team, late | {"gold": row["late"]}]}
        for row in rows
    ]
    decided = run("a", asked)
    gold = {"gold_column": "late"} if gold_in == "score" else {}
    scored = run("b", rows, candidates=[" No", " Yes"], **gold)
    truth = np.array([row["late"] for row in rows])
    ours = np.array([own[1]["value"] == "true" for own in pd.read_parquet(decided)["answers"]])
    theirs = pd.read_parquet(scored)["best"] == 1
    found = report(decided, scored, "--gold-from", decided if gold_in == "decide" else scored)
    found = found["comparison"]
    assert [found["first"], found["second"]] == approx(
        [(own == truth).mean() for own in (ours, theirs)]
    )
    assert found["disagreements"] == (ours != theirs).sum()
    other = run("c", rows, candidates=[" x", " y"])
    assert "no one question of the decide job" in cli("report", decided, other).err
