"""What holds with a head and without one."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixscore import RowError, Scorer
from prefixscore.tasks import DecideTask
from prefixscore.tasks._decide.answers import decide_requests
from tests.support import eager_log_probs, read_cases, save_model, tiny_module, tiny_tokenizer
from tests.tasks.support import PRIMER

PLAIN = PRIMER + 'Text: "S"\nQuestion: Q?\n'
STATE = "The parcel is late."
QUESTIONS = read_cases("decisions.jsonl")[0]["questions"]
OPTIONS = {"a": "no", "b": "no idea", "c": "yes", "d": "a refund", "e": "no\nnever"}


def close(answer):
    return pytest.approx(answer["distribution"], abs=1e-4)


def paths_of(decider, state, questions, **options):
    [request] = decider.prepare(
        replace(decider._decider, **options), [{"state": state, "questions": questions}]
    )
    return [[path.tolist() for path in fan.paths()] for fan in request.fans]


def test_each_type_has_its_own_fields(decider):
    late, _, step, team, urgency = decider.decide(STATE, QUESTIONS)

    true = late["distribution"]["true"]
    assert late == {
        "id": "late",
        "type": "boolean",
        "distribution": {"true": true, "false": pytest.approx(1 - true)},
        "probability": true,
        "value": true >= 0.5,
    }
    (top, key), (second, _), _ = sorted(((p, k) for k, p in step["distribution"].items()))[::-1]
    assert (step["value"], step["description"]) == (key, QUESTIONS[2]["options"][key])
    assert (step["top_probability"], step["margin"]) == (top, top - second)
    assert list(team["distribution"]) == ["0", "1"]
    shares = list(urgency["distribution"].values())
    assert urgency["score"] == pytest.approx(np.dot(shares, range(4)))
    assert (urgency["level"], urgency["legend"]) == (np.argmax(shares), QUESTIONS[4]["levels"])


@settings(max_examples=10)
@given(order=st.permutations(list(OPTIONS)))
def test_reordering_options_only_reorders_the_distribution(decider, order):
    [before] = decider.decide(STATE, [{"question": "Well?", "options": OPTIONS}])
    [after] = decider.decide(
        STATE, [{"question": "Well?", "options": {k: OPTIONS[k] for k in order}}]
    )
    assert list(after["distribution"]) == order
    assert after["distribution"] == close(before)


def test_adding_a_question_changes_no_other_answer(decider):
    for question, together in zip(QUESTIONS, decider.decide(STATE, QUESTIONS), strict=True):
        [alone] = decider.decide(STATE, [question])
        assert alone["distribution"] == close(together)


def test_ids_keys_and_gold_never_reach_the_model(decider):
    bare = {"question": "Well?", "options": list(OPTIONS.values())}
    named = {"id": "secret", "instructions": "Well?", "options": OPTIONS, "gold": "c"}
    assert paths_of(decider, STATE, [named]) == paths_of(decider, STATE, [bare])


def test_objects_are_canonical_json_and_text_is_never_parsed(decider):
    canonical = paths_of(decider, '{"a":["é",null],"b":1}', QUESTIONS)
    assert paths_of(decider, {"b": 1, "a": ["é", None]}, QUESTIONS) == canonical
    assert paths_of(decider, '{"b": 1, "a": ["é", null]}', QUESTIONS) != canonical


@pytest.mark.parametrize("folder", ["head", "zero-shot"])
def test_a_long_state_is_read_once_for_five_questions(folder, agentjev, tiny_model):
    fresh = Scorer(agentjev.info.name if folder == "head" else tiny_model)
    state = "~" * 400
    assert len(fresh._model.tokenizer.encode([state])[0]) == 400
    fresh.decide(state, QUESTIONS, baseline="none")
    assert 400 < fresh.stats.computed_tokens < fresh.stats.path_tokens / 5


def test_a_path_that_is_too_long_names_its_question_and_both_numbers(decider):
    question = {"id": "wordy", "question": "~" * 3000, "type": "boolean"}
    with pytest.raises(RowError, match=r"too long: .*30\d\d tokens.* is (512|2048).*'wordy'"):
        decider.decide(STATE, [QUESTIONS[0], question])


def test_a_state_that_gives_nan_fails_alone(tmp_path):
    module, tokenizer = tiny_module(), tiny_tokenizer()
    module.get_input_embeddings().weight.data[tokenizer.encode("~")[0]] = torch.nan
    model = Scorer(save_model(tmp_path, module))._model
    requests = list(
        DecideTask().prepare(model, [{"state": s, "questions": QUESTIONS} for s in ("~", STATE)])
    )
    bad, good = decide_requests(model, requests)
    assert str(bad).startswith("non-finite score")
    assert [answer["id"] for answer in good["answers"]] == [
        question["id"] for question in QUESTIONS
    ]


@pytest.mark.parametrize(
    ("chat", "list_options", "prompt", "reply"),
    [
        (False, False, PLAIN + "Answer:", " {}\n"),
        (False, True, PLAIN + "Options:\n- no\n- no\\nway\n- yes\nAnswer:", " {}\n"),
        (True, False, "user: S\n\nQuestion: Q?<|end|>\nassistant:", " {}<|end|>"),
    ],
)
def test_with_no_baseline_an_answer_is_the_softmax_of_the_documented_prompt(
    tmp_path, chat, list_options, prompt, reply
):
    module, tokenizer = tiny_module(initializer_range=0.05), tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if chat else None
    task = DecideTask(list_options=list_options, baseline="none")
    scorer = Scorer(save_model(tmp_path, module, tokenizer), task=task)
    [answer] = scorer.decide("S", [{"question": "Q?", "options": ["yes", "no\nway", "no"]}])

    paths = [tokenizer.encode(prompt + reply.format(text)) for text in ("yes", "no\\nway", "no")]
    totals = torch.tensor([sum(eager_log_probs(module, path, 1)) for path in paths])
    found = np.log(list(answer["distribution"].values()))
    assert found == pytest.approx(totals.log_softmax(0).numpy(), abs=1e-3)


def test_with_no_baseline_no_path_is_a_prefix_of_another(scorer):
    [paths] = paths_of(scorer, STATE, [{"question": "Well?", "options": OPTIONS}], baseline="none")
    assert not any(a is not b and b[: len(a)] == a for a in paths for b in paths)


def test_an_option_that_starts_another_keeps_only_what_that_one_leaves(scorer):
    options = ["no", "no<|end|> idea", "yes"]  # an end of turn inside one, so that they nest
    [paths] = paths_of(scorer, STATE, [{"question": "Well?", "options": options}], baseline="none")
    totals = np.array([sum(eager_log_probs(tiny_module(), path, 1)) for path in paths])
    shorter, longer, other = np.exp(totals - totals.max())
    [answer] = scorer.decide(STATE, [{"question": "Well?", "options": options}], baseline="none")
    expected = np.array([shorter - longer, longer, other]) / (shorter + other)
    assert list(answer["distribution"].values()) == pytest.approx(expected, rel=1e-3)


def test_a_whole_reply_beats_its_first_word(smollm_instruct):
    options = ["The", "The capital of France is Paris."]
    question = {"question": "What is the capital of France?", "options": options}
    [answer] = smollm_instruct.decide("A quiz.", [question], baseline="none")
    assert answer["description"] == options[1]


def test_a_table_holds_every_field_in_one_struct(agentjev):
    table = agentjev(pa.table({"state": [STATE], "questions": [[QUESTIONS[0], QUESTIONS[4]]]}))
    [[late, urgency]] = table["answers"].to_pylist()
    expected = agentjev.decide(STATE, [QUESTIONS[0]])[0]
    assert late["value"] == str(expected["value"]).lower()
    assert late["distribution"][0] == {"key": "true", "probability": late["probability"]}
    assert late["probability"] == pytest.approx(expected["probability"], abs=1e-4)
    assert (late["legend"], late["margin"], urgency["value"]) == (None, None, None)
    assert urgency["legend"] == QUESTIONS[4]["levels"]
