"""Worked examples before each row."""

import csv
import json
from collections import Counter
from dataclasses import replace

import pytest

from prefixscore import Scorer, UsageError
from prefixscore.tasks import DecideTask, ScoreTask
from tests.support import CASES, near, tiny_tokenizer
from tests.tasks.support import read_output, write_rows

TEAMS = ["billing", "delivery", "account"]
POOL = [{"text": f"m{n}", "team": TEAMS[max(n - 9, 0) % 3]} for n in range(14)]  # mostly billing
FLAGS = "--template", r"{text}\nTeam:", *(f"--candidate= {t}" for t in TEAMS), "--gold-column=team"
TASK = ScoreTask(
    template="{text}\nTeam:",
    candidates=TEAMS,
    candidate_prefix=" ",
    gold_column="team",
    examples=POOL,
    shots=3,
)


def prompts(scorer, task, row):
    [request] = scorer.prepare(task, [row])
    return [tiny_tokenizer().decode(fan.stem.tolist()) for fan in request.fans]


def shown(scorer, task, text="new"):
    [prompt] = prompts(scorer, task, {"text": text})
    return [tuple(example.split("\nTeam: ")) for example in prompt.split("\n\n")[:-1]]


def test_a_draw_is_seeded_and_spread_over_the_labels(scorer):
    draws = [shown(scorer, replace(TASK, seed=seed)) for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    for draw in draws:
        assert Counter(team for _, team in draw) == Counter(TEAMS)
        assert all({"text": text, "team": team} in POOL for text, team in draw)


def test_a_row_is_never_its_own_example(scorer):
    usual = shown(scorer, TASK)
    own = shown(scorer, TASK, usual[1][0])
    assert (own[0], own[2]) == (usual[0], usual[2]) and own[1] not in usual

    only_three = replace(TASK, examples=POOL[:3])
    assert [text for text, _ in shown(scorer, only_three, "m1")] == ["m0", "m2"]
    [row] = scorer([{"text": "m1"}], task=only_three)
    assert row["warnings"][0].startswith("fewer examples")


def test_no_question_of_a_row_is_an_example_for_its_others(plain):
    asked = [{"type": "boolean", "question": text, "gold": True} for text in ("Late?", "Lost?")]
    rows = [{"state": state, "questions": asked} for state in ("Own", "Other")]
    for prompt in prompts(plain, DecideTask(examples=rows, baseline="none"), rows[0]):
        assert (prompt.count('"Own"'), prompt.count('"Other"')) == (1, 2)


@pytest.mark.parametrize("prompt", ["Hi", "[{'from': 'human', 'value': 'Hi'}]"])
def test_a_chat_is_not_its_own_example_however_it_is_written(scorer, prompt):
    solved = {"prompt": [{"role": "user", "content": "Hi"}], "gold": "account"}
    task = ScoreTask(chat=True, candidates=TEAMS, examples=[solved], gold_column="gold")
    assert prompts(scorer, task, {"prompt": prompt}) == ["user: Hi<|end|>\nassistant:"]


def test_in_a_chat_examples_are_turns_after_the_system_message(scorer):
    messages = [{"role": "system", "content": "Sort."}, {"role": "user", "content": "Hi"}]
    solved = {"prompt": [*messages, {"role": "assistant", "content": "To "}], "gold": "account"}
    task = ScoreTask(chat=True, candidates=TEAMS, examples=[solved], gold_column="gold")
    assert prompts(
        scorer, task, {"prompt": [messages[0], {"role": "user", "content": "Late"}]}
    ) == [
        "system: Sort.<|end|>\nuser: Hi<|end|>\nassistant: To account<|end|>\n"
        "user: Late<|end|>\nassistant:"
    ]


def test_each_fixed_question_has_its_own_examples_also_in_its_baseline(scorer, plain):
    questions = [
        {"id": "team", "question": "Who?", "options": TEAMS},
        {"id": "late", "type": "boolean", "question": "Late?"},
    ]
    examples = [{"state": "Paid", "gold": {"team": "billing", "late": False}}]
    task = DecideTask(questions=questions, examples=examples, gold_column="gold")
    assert prompts(plain, task, {"state": "S"}) == [
        f'Text: "Paid"\nQuestion: {text}\nAnswer: {reply}\n\n'
        f'Text: "{state}"\nQuestion: {text}\nAnswer:'
        for text, reply in (("Who?", "billing"), ("Late?", "No"))
        for state in ("S", "N/A")
    ]
    assert prompts(scorer, task, {"state": "S"})[0] == (
        "user: Paid\n\nQuestion: Who?<|end|>\nassistant: billing<|end|>\n"
        "user: S\n\nQuestion: Who?<|end|>\nassistant:"
    )
    late = plain.decide("S", questions, examples=examples)[1]["probability"]
    assert late == near(Scorer(plain.info.name, task=task).decide("S", questions)[1]["probability"])
    assert late != near(plain.decide("S", questions)[1]["probability"])


def test_rows_with_their_own_questions_get_examples_of_the_same_type(plain):
    solved = {"question": "Sum?", "options": ["one", "two"], "gold": "two"}
    task = DecideTask(examples=[{"state": "1+1", "questions": [solved]}], letters=True)
    row = {"state": "S", "questions": [{"question": "Who?", "options": TEAMS[:2]}]}
    assert prompts(plain, task, row)[0] == (
        'Text: "1+1"\nQuestion: Sum?\nA. one\nB. two\nAnswer: B\n\n'
        'Text: "S"\nQuestion: Who?\nA. billing\nB. delivery\nAnswer:'
    )
    [failed] = plain([row | {"questions": [{"type": "boolean", "question": "So?"}]}], task=task)
    assert failed["error"].startswith("no examples: --examples has none for boolean questions")


def test_a_multi_label_example_shows_one_option_that_applies_and_one_that_does_not(plain):
    task = DecideTask(
        question="{option}?",
        candidates=TEAMS,
        multi_label=True,
        baseline="none",
        examples=[{"state": "E", "gold": "billing,account"}],
        gold_column="gold",
    )
    starts = {prompt.partition('"S"')[0] for prompt in prompts(plain, task, {"state": "S"})}
    [start] = starts
    assert "delivery?\nAnswer: No" in start and start.count("Answer: Yes") == 1


def test_examples_by_a_column(scorer):
    pool = [row | {"shop": n % 2} for n, row in enumerate(POOL)]
    task = replace(TASK, examples=pool, examples_by="shop")
    [prompt] = prompts(scorer, task, {"text": "new", "shop": "1"})
    assert [int(example[1:3]) % 2 for example in prompt.split("\n\n")[:-1]] == [1, 1, 1]
    unknown, blank = scorer([{"text": "a", "shop": 2}, {"text": "a", "shop": None}], task=task)
    assert unknown["error"] == "no examples: --examples has none for '2'"
    assert blank["error"].startswith("null field")


def test_the_manifest_has_the_draw_and_the_input_needs_no_gold(score, cli, scorer, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"text": text} for text in ("a", "b", "m0")])
    flags = *FLAGS, "--examples", write_rows(tmp_path / "pool.jsonl", POOL), "--shots=3"
    assert score(rows, *flags, "--rows-per-part=1").status == 0
    manifest = json.loads((tmp_path / "out" / "_manifest.json").read_text())
    drawn = manifest["settings"]["examples"][""]["shown"]
    assert [(e["prompt"][:-6], e["answer"]) for e in drawn] == shown(scorer, TASK)
    for row in read_output(tmp_path / "out"):
        [alone] = scorer([{"text": row["text"]}], task=TASK)
        assert row["scores"][0]["log_prob"] == near(alone["scores"][0]["log_prob"])
    assert cli("report", tmp_path / "out").status == 0
    assert drawn[0]["prompt"].replace("\n", r"\n") in score(rows, *flags, "--preview").out

    write_rows(tmp_path / "pool.jsonl", [row | {"text": row["text"] + "!"} for row in POOL])
    assert "--examples gives another draw" in score(rows, *flags).err


@pytest.mark.parametrize(
    ("pool", "flags", "complaint"),
    [
        (None, [], "--examples: "),
        ([{"text": "a"}], [], "has no column 'team'"),
        ([*POOL, {"text": "a", "team": "sales"}], [], "row 14 of"),
        ([*POOL, {"text": None, "team": "billing"}], [], "null field"),
        ([{"text": "a", "team": 1}], [], "fits as index and as one-based"),
        ([{"text": "a", "team": ""}], [], "no row with gold"),
        (POOL[:2], ["--shots=3"], "--shots is 3, but --examples has only 2"),
        (POOL, ["--examples-split=dev"], "has no split 'dev'"),
    ],
)
def test_a_bad_examples_file_stops_the_job_before_it_starts(
    score, tmp_path, pool, flags, complaint
):
    if pool:
        write_rows(tmp_path / "pool.jsonl", pool)
    rows = write_rows(tmp_path / "in.jsonl", POOL)
    done = score(rows, *FLAGS, "--examples", tmp_path / "pool.jsonl", *flags)
    assert (done.status, complaint in done.err) == (2, True), done.err
    assert not (tmp_path / "out").exists()


def test_files_of_one_name_in_different_folders_do_not_share_a_draw(score, tmp_path):
    for subject in ("anatomy", "law"):
        (tmp_path / "pool" / subject).mkdir(parents=True)
        write_rows(tmp_path / "pool" / subject / "0000.jsonl", POOL)
    flags = "--examples", tmp_path / "pool", "--examples-by=source_file"
    done = score(tmp_path / "pool", *FLAGS, *flags)
    assert (done.status, "do not tell" in done.err) == (2, True), done.err


def test_examples_are_refused_where_they_would_be_ignored(scorer):
    with pytest.raises(UsageError, match="--shots needs --examples"):
        ScoreTask(shots=2)
    with pytest.raises(UsageError, match="needs --gold-column"):
        scorer([{"text": "a"}], task=replace(TASK, gold_column=None))
    task = DecideTask(question="Late?", examples=[{"state": "a", "g": True}], gold_column="g")
    with pytest.raises(UsageError, match="--examples has no effect with a head"):
        Scorer(CASES / "decision_tiny", task=task)


MMLU = "{column_1}\n{options}\nAnswer:"


def lm_eval_prompt(dev, row):
    """lm-eval's own few-shot context, with the settings of its MMLU task but no description."""
    import datasets
    from lm_eval.api.task import ConfigurableTask

    def docs(rows):
        listed = [{"question": r[0], "choices": r[1:5], "answer": "ABCD".index(r[5])} for r in rows]
        return datasets.Dataset.from_list(listed)

    splits = datasets.DatasetDict({"dev": docs(dev), "test": docs([row])})
    lines = "".join(f"{letter}. {{{{choices[{n}]}}}}\n" for n, letter in enumerate("ABCD"))
    config = {
        "task": "mmlu",
        "custom_dataset": lambda **_: splits,
        "test_split": "test",
        "fewshot_split": "dev",
        "fewshot_config": {"sampler": "first_n"},
        "output_type": "multiple_choice",
        "doc_to_text": "{{question.strip()}}\n" + lines + "Answer:",
        "doc_to_choice": list("ABCD"),
        "doc_to_target": "answer",
    }
    return ConfigurableTask(config=config).fewshot_context(splits["test"][0], 5)


def test_five_shot_mmlu_runs_from_its_headerless_files_with_one_command(score, forward, tmp_path):
    files = {}
    for subject in ("college_biology", "college_physics"):
        for split, count in (("dev", 5), ("test", 2)):
            rows = [
                [f"{subject[8]}{split}, {n}?", "yes", "no", "12", "1,2", "BDACB"[n]]
                for n in range(count)
            ]
            (tmp_path / split).mkdir(exist_ok=True)
            with (tmp_path / split / f"{subject}_{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows(files.setdefault((subject, split), rows))
    done = score(
        *(tmp_path / "test", "--no-header", "--template", MMLU, "--letters"),
        *(f"--candidate={{column_{n}}}" for n in range(2, 6)),
        *("--gold-column=column_6", "--examples", tmp_path / "dev", "--examples-by=source_file"),
    )
    assert done.status == 0, done.err
    found = read_output(tmp_path / "out")
    for row, subject in ((found[0], "college_biology"), (found[2], "college_physics")):
        prompt = lm_eval_prompt(files[subject, "dev"], files[subject, "test"][0])
        expected = forward(prompt, [" A", " B", " C", " D"])[0].tolist()
        assert [score["log_prob"] for score in row["scores"]] == near(expected)
    assert "of 4" in done.out and "as letter" in done.out
