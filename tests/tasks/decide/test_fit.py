import json
import pickle
import shutil

import pytest
from fastapi.testclient import TestClient

from prefixscore import RowError, Scorer, UsageError
from prefixscore._cli.app import run
from prefixscore._http.app import build_app
from prefixscore._http.options import Endpoint, ServeOptions
from prefixscore._inputs.checksums import sealed
from prefixscore._model import ModelOptions
from prefixscore.tasks import DecideTask, ScoreTask
from prefixscore.tasks._decide.questions import parse_questions
from prefixscore.tasks._decide.scope import check_scope, parse_scope, scope_of
from tests.support import CASES, near, save_model, tiny_module

TOPICS = {"billing": "refund refund refund refund", "delivery": "parcel parcel parcel parcel"}
TEAM = {"id": "team", "question": "Team?", "options": {name: name for name in TOPICS}}
COIN = {"id": "coin", "type": "score", "question": "Luck?", "levels": ["no", "some", "yes"]}
SOFT = {"0": 0.6, "1": 0.1, "2": 0.3}


def write_rows(path, count, *more):
    teams = [list(TOPICS)[number % 2] for number in range(count)]
    rows = [
        {
            "state": f"{number} {TOPICS[team]}",
            "questions": [TEAM | {"gold": team}, COIN | {"gold": SOFT}],
        }
        for number, team in enumerate(teams)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in (*rows, *more)))
    return path


def description(head):
    return json.loads((head / "head.json").read_text())


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, tiny_model):
    """A head's folder, and the command that wrote it. One row has no gold."""
    folder = tmp_path_factory.mktemp("fit")
    rows = write_rows(folder / "rows.jsonl", 120, {"state": "s", "questions": [TEAM]})
    command = ["fit", str(rows), str(folder / "head"), "--model", tiny_model, "--no-ray"]
    assert run(command) == 0
    return folder / "head", command


@pytest.fixture
def head(fitted, tmp_path):
    return shutil.copytree(fitted[0], tmp_path / "head", ignore=shutil.ignore_patterns("vectors"))


def test_a_head_learns_hard_and_soft_labels(head, tiny_model):
    scorer = Scorer(tiny_model, head=head)
    for name, words in TOPICS.items():
        team, coin = scorer.decide(f"777 {words}", [TEAM, COIN])
        assert team["value"] == name
        assert coin["distribution"] == pytest.approx(SOFT, abs=0.1)


@pytest.mark.parametrize(
    ("question", "new"),
    [
        (TEAM | {"id": "other", "options": ["delivery", "billing"]}, None),
        (TEAM | {"question": "Mood?"}, "the text 'Mood?'"),
        (TEAM | {"options": ["billing", "legal"]}, "the candidate 'legal'"),
        ({"type": "boolean", "question": "Team?"}, "the type boolean"),
    ],
)
def test_a_head_refuses_a_question_that_it_was_not_fitted_on(head, tiny_model, question, new):
    scorer = Scorer(tiny_model, head=head)
    row, other = scorer([{"state": "s", "questions": own} for own in ([COIN, question], [COIN])])
    assert (row["answers"] is None, other["error"]) == (bool(new), None)
    if new:
        assert row["error"].startswith(f"unknown question: the head was not fitted on {new}")
        with pytest.raises(RowError, match="unknown question"):
            scorer.decide("s", [question])


def test_a_served_head_refuses_it_too(head, tiny_model):
    app = build_app(Endpoint([ModelOptions(tiny_model)], options=ServeOptions(head=str(head))))
    asked = {"state": "s", "questions": [TEAM | {"question": "Mood?"}]}
    reply = TestClient(app).post("/api/evaluate", json=asked)
    assert reply.is_client_error and "unknown question" in reply.text


def test_a_head_whose_rows_each_had_their_own_question_expects_new_ones():
    seen = parse_questions([TEAM | {"id": n, "question": f"Why {n}?"} for n in range(50)])
    asked = parse_questions([TEAM, TEAM | {"id": "b", "options": ["billing", "legal"]}])
    with pytest.raises(RowError, match=r"'legal' \(question 'b'\)"):
        check_scope(parse_scope(scope_of(seen)), asked)


def test_one_questions_options_are_new_to_another():
    mood = {"id": "mood", "question": "Mood?", "options": ["calm", "angry"]}
    scope = parse_scope(scope_of(parse_questions([TEAM, mood]) * 2))
    with pytest.raises(RowError, match="the candidate 'calm'"):
        check_scope(scope, parse_questions([mood | {"question": "Team?"}]))


def test_a_head_refuses_a_flag_of_the_zero_shot_prompt(head, tiny_model):
    with pytest.raises(UsageError, match="--list-options has no effect with a head"):
        Scorer(tiny_model, task=DecideTask(head=head, list_options=True))


def test_each_question_has_its_own_figures(fitted):
    report = description(fitted[0])["report"]
    team, coin = (own["metrics"] for own in report["readouts"])
    assert (report["states"], report["metrics"]["judged"]) == (120, 240)
    assert (team["accuracy"], team["majority_accuracy"]) == (1, 0.5)
    assert coin["log_loss"] == pytest.approx(coin["majority_log_loss"], abs=0.02)


def test_an_answer_does_not_depend_on_the_batch_the_cache_or_the_mode(head, tiny_model):
    rows = [{"state": text, "questions": [COIN, TEAM]} for text in ("a", "a parcel", "[STATE]")]
    shared, plain = Scorer(tiny_model, head=head), Scorer(tiny_model, head=head, sharing="off")
    for row, *together in zip(rows, shared(rows), shared(rows), strict=True):
        [alone] = plain.decide(row["state"], [TEAM])
        for found in together:
            shares = [entry["probability"] for entry in found["answers"][1]["distribution"]]
            assert shares == near(list(alone["distribution"].values()))


def test_half_precision_gives_about_the_same(head, tiny_model):
    scorers = (Scorer(tiny_model, head=head, dtype=dtype) for dtype in ("float32", "float16"))
    exact, rounded = (scorer.decide("7 refund refund", [TEAM, COIN]) for scorer in scorers)
    for ours, expected in zip(rounded, exact, strict=True):
        assert ours["distribution"] == pytest.approx(expected["distribution"], abs=0.02)


def test_fitting_again_changes_nothing(fitted, cli):
    head, command = fitted
    before = {path: path.stat().st_mtime_ns for path in head.rglob("*.*")}
    done = cli(*command)
    assert done.status == 0
    assert "question 'team': it has no gold" in done.out
    assert "cross-validation" in done.out and "Calibration error" in done.out
    assert {path: path.stat().st_mtime_ns for path in head.rglob("*.*")} == before


def test_a_head_is_not_replaced_or_mixed_with_other_files(fitted, head, cli):
    _, rows, _, *model = fitted[1]
    done = cli("fit", rows, head, *model)
    assert done.status == 2 and "already holds a head" in done.err
    done = cli("fit", rows, model[1], *model, "--overwrite")
    assert done.status == 2 and "choose a new or empty folder" in done.err


def test_too_few_states_are_refused(cli, tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", 9)
    done = cli("fit", rows, tmp_path / "head", "--model", tiny_model, "--no-ray")
    assert done.status == 2 and "only 9 different states" in done.err


def test_a_flag_of_the_zero_shot_prompt_is_refused(fitted, cli, tmp_path):
    _, rows, _, *model = fitted[1]
    done = cli("fit", rows, tmp_path / "head", *model, "--system", "Be kind.")
    assert done.status == 2 and "--system has no effect on a head" in done.err


def test_a_preview_shows_what_is_read_and_writes_nothing(fitted, cli, tmp_path):
    _, rows, _, *model = fitted[1]
    done = cli("fit", rows, tmp_path / "head", *model, "--preview")
    assert done.status == 0 and "[STATE]" in done.out and not (tmp_path / "head").exists()


def test_columns_label_fixed_questions_over_an_agentjev_backbone(cli, tmp_path):
    lines = [f"{n} {words},{team}\n" for n in range(10) for team, words in TOPICS.items()]
    (tmp_path / "rows.csv").write_text("state,label\n" + "".join(lines))
    (tmp_path / "questions.json").write_text(json.dumps([TEAM]))
    model, head = CASES / "decision_tiny", tmp_path / "head"
    labels = ["--questions-file", tmp_path / "questions.json", "--gold-column", "label"]
    elsewhere = ["--vectors", tmp_path / "vectors", "--no-ray"]
    assert (
        cli("fit", tmp_path / "rows.csv", head, "--model", model, *labels, *elsewhere).status == 0
    )
    assert sorted(path.name for path in head.iterdir()) == ["head.json", "head.safetensors"]
    assert Scorer(model, head=head).decide("s", [TEAM]) != Scorer(model).decide("s", [TEAM])

    weights = (head / "head.safetensors").read_bytes()
    (head / "head.safetensors").write_bytes(weights[:-1])
    cli("fit", tmp_path / "rows.csv", head, "--model", model, *labels, *elsewhere)
    assert (head / "head.safetensors").read_bytes() == weights


def test_a_head_goes_with_any_task(head, tiny_model, scorer):
    expected = Scorer(tiny_model, task=DecideTask(head=head)).decide("s", [TEAM])
    both = Scorer(tiny_model, task=ScoreTask(), head=head)
    assert both.decide("s", [TEAM]) == expected != scorer.decide("s", [TEAM])
    assert both.score("a", ["b", "c"]).best == scorer.score("a", ["b", "c"]).best


def test_a_used_task_reaches_a_worker_without_its_weights(head, tiny_model, monkeypatch):
    monkeypatch.chdir(head.parent)
    task = DecideTask(head="head")
    expected = Scorer(tiny_model, task=task).decide("s", [TEAM])
    monkeypatch.chdir(tiny_model)
    sent = pickle.dumps(task)
    assert len(sent) < 2000
    assert Scorer(tiny_model, task=pickle.loads(sent)).decide("s", [TEAM]) == expected


def test_a_head_follows_its_backbone_but_refuses_another(head, tiny_model, cli, tmp_path):
    assert Scorer(shutil.copytree(tiny_model, tmp_path / "moved"), head=head).decide("s", [TEAM])
    other = save_model(tmp_path / "other", tiny_module(seed=1))
    rows = CASES / "decisions.jsonl"
    done = cli("decide", rows, tmp_path / "out", "--model", other, "--head", head, "--no-ray")
    assert done.status == 2 and f"was fitted on {tiny_model}" in done.err


def test_a_resume_refuses_a_changed_head_but_not_a_moved_one(head, tiny_model, cli, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", 2)
    job = ["decide", rows, tmp_path / "out", "--model", tiny_model, "--no-ray"]
    assert cli(*job, "--head", head).status == 0
    head = head.rename(tmp_path / "moved")
    assert cli(*job, "--head", head).status == 0
    warmer = description(head)
    warmer["readouts"][0]["scale"] /= 9
    (head / "head.json").write_text(json.dumps(warmer))
    assert "does not match its checksum" in cli(*job, "--head", head).err
    (head / "head.json").write_text(json.dumps(sealed(warmer)))
    done = cli(*job, "--head", head)
    assert done.status == 2 and "--head was" in done.err


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("head.json", None, "a folder that `prefixscore fit` wrote"),
        ("head.json", "{", "is damaged"),
        ("head.json", '{"format_version": 4}', "a newer prefixscore"),
        ("head.safetensors", None, "No such file"),
        ("head.safetensors", "other", "not the file that was saved"),
    ],
)
def test_a_damaged_head_is_a_clear_error(head, tiny_model, name, content, complaint):
    (head / name).unlink()
    if content:
        (head / name).write_text(content)
    with pytest.raises(UsageError, match=complaint):
        Scorer(tiny_model, head=head)
