import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from prefixscore import Scorer
from prefixscore._http.options import ServeOptions
from tests.support import CASES

KEY = "sesame"
MARKUP = "<img src=x onerror=alert(1)> it's $HOME"


@pytest.fixture(scope="module")
def url(make_app, listening, tiny_model):
    with listening(make_app(tiny_model, CASES / "decision_tiny", api_key=KEY)) as address:
        yield address


@pytest.fixture
def page(browser, url):
    """The playground with its key entered. It must fetch nothing from elsewhere, nor throw."""
    page, fetched, thrown = browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: thrown.append(error))
    page.goto(url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    page.wait_for_selector("#model option", state="attached")
    yield page
    page.close()
    assert (thrown, [address for address in fetched if not address.startswith(url)]) == ([], [])


def run(page, shown=".bar"):
    page.get_by_role("button", name="Run", exact=True).click()
    page.wait_for_selector(shown, state="attached")


def percentages(page):
    return [float(text[:-1]) for text in page.locator(".figures b").all_text_contents()]


def test_scores_are_shown_as_bars_and_coloured_tokens(page, scorer):
    candidates = [" late", " lost", MARKUP]
    page.fill("#prompt", MARKUP)
    page.fill("#candidates", "\n".join(candidates))
    page.check("#as-given")
    run(page)

    scores = scorer.score(MARKUP, candidates)
    assert percentages(page) == pytest.approx([100 * s.probability for s in scores], abs=0.1)
    assert page.locator(".row .text").all_text_contents() == candidates
    colours = page.locator(".token").evaluate_all("all => all.map(t => t.style.background)")
    assert (len(colours), len(set(colours)) > 1) == (sum(s.num_tokens for s in scores), True)
    assert page.locator("img").count() == 0
    expect(page.locator("#saved")).to_contain_text("Sharing saved")

    line = f"PREFIXSCORE_API_KEY={KEY}; {page.text_content('#curl')}"
    reply = json.loads(subprocess.run(line, shell=True, capture_output=True).stdout)
    assert "".join(token["token"] for token in reply["candidates"][2]["tokens"]) == MARKUP


def test_decisions_are_shown_question_by_question(page, scorer):
    page.get_by_role("button", name="Decisions").click()
    questions = json.loads(page.input_value("#questions"))
    questions.append({"question": MARKUP, "options": {"a": MARKUP, "b": {"other": 1}}})
    page.check("#as-given")
    page.fill("#state", "The parcel is late.")
    page.fill("#questions", json.dumps(questions))
    run(page)

    answers = scorer.decide("The parcel is late.", questions)
    shares = [100 * share for answer in answers for share in answer["distribution"].values()]
    assert percentages(page) == pytest.approx(shares, abs=0.1)
    assert page.locator(".row .text").all_text_contents()[-2:] == [MARKUP, '{"other":1}']
    assert page.locator("img").count() == 0


def test_a_refusal_is_shown_in_place_of_the_last_results(page):
    run(page)
    page.fill("#prompt", "word " * 600)
    run(page, "#error:not([hidden])")
    expect(page.get_by_role("alert")).to_contain_text("context is 512")
    assert page.locator(".bar").count() == 0


def labels(page):
    return page.locator(".row .text").all_text_contents()


def test_characters_that_span_tokens_are_shown_whole(page):
    page.fill("#candidates", " 日本😀")
    run(page)
    assert page.locator(".token").all_text_contents() == [" ", "日", "本", "😀"]


def test_a_stopped_server_cannot_be_reached(browser, make_app, listening):
    page = browser.new_page()
    with listening(make_app()) as address:
        page.goto(address)
        page.wait_for_selector("#model option", state="attached")
    run(page, "#error:not([hidden])")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")


@pytest.mark.parametrize(
    ("view", "field", "value", "sentence"),
    [
        ("Score", "prompt", " ", "Enter a prompt."),
        ("Score", "candidates", "", "Enter at least one candidate."),
        ("Score", "candidates", "a\nb\na", "Candidates 1 and 3 are the same."),
        ("Rerank", "query", "", "Enter a query."),
        ("Decisions", "questions", '[{"question": ""}]', "Question 1 has no text."),
        (
            "Decisions",
            "questions",
            '[{"question": "So?", "options": ["a", "b", "b"]}]',
            "Options 2 and 3 of question 1 are the same.",
        ),
    ],
)
def test_a_slip_gets_a_sentence_at_its_field(page, view, field, value, sentence):
    page.get_by_role("button", name=view).click()
    page.fill(f"#{field}", value)
    run(page, ".fault")
    assert page.locator(f"#{field} + .fault").text_content() == sentence


def test_results_go_with_their_model_and_a_reload_keeps_the_input(page):
    page.fill("#prompt", "Kept")
    run(page)
    page.select_option("#model", index=1)
    assert page.locator(".bar").count() == 0
    page.reload()
    expect(page.locator("#model")).to_have_value(str(CASES / "decision_tiny"))
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("key is wrong")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_be_hidden()
    assert (
        page.input_value("#model").endswith("decision_tiny")
        and page.input_value("#prompt") == "Kept"
    )


def test_a_slow_request_shows_as_busy_and_can_be_cancelled(page):
    page.route("**/api/score", lambda route: None)
    run(page, "[aria-busy=true]")
    expect(page.get_by_role("status")).to_have_text("Working…")
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#error")).to_be_hidden()
    page.unroute("**/api/score")
    run(page)


@pytest.mark.parametrize(
    ("levels", "shown", "scale"),
    [(["low", "high"], ["1. low", "2. high"], [1, 2]), ([0, 5, 10], ["0", "5", "10"], [0, 5, 10])],
)
def test_a_choice_that_becomes_a_score_shows_its_levels_and_their_scale(page, levels, shown, scale):
    page.get_by_role("button", name="Decisions").click()
    asked = {"type": "score", "question": "How?", "options": ["a", "b", "c"], "levels": levels}
    page.fill("#questions", json.dumps([asked]))
    run(page)
    expected = sum(
        value * share / 100 for value, share in zip(scale, percentages(page), strict=True)
    )
    [found] = re.findall(
        rf"expected level (\S+) on {scale[0]} to {scale[-1]}", page.text_content("#results")
    )
    assert labels(page) == shown and float(found) == pytest.approx(expected, abs=0.02)


def test_the_winner_of_77_labels_is_on_top_also_in_a_chat(page, scorer):
    candidates = [f"label {number}" for number in range(77)]
    page.check("#chat")
    page.fill("#system", "Be brief")
    page.fill("#prompt", "Which?")
    page.fill("#candidates", "\n".join(candidates))
    run(page)
    best = scorer.score("Which?", candidates, chat=True, system="Be brief").best
    assert best and labels(page)[0].strip() == candidates[best]
    assert percentages(page) == sorted(percentages(page), reverse=True)


def test_documents_are_reranked(page, scorer):
    documents = ["late", MARKUP, "billing"]
    page.get_by_role("button", name="Rerank").click()
    page.fill("#query", "Where?")
    page.fill("#documents", "\n".join(documents))
    run(page)
    relevance = dict(zip(documents, scorer.rerank("Where?", documents), strict=True))
    assert labels(page) == sorted(documents, key=relevance.get, reverse=True)
    expect(page.locator("#saved")).to_contain_text(re.compile(r"Sharing saved [1-9]"))


def test_a_server_with_a_fitted_head(browser, make_app, listening):
    model, head, page = CASES / "decision_tiny", CASES / "head_v1", browser.new_page()
    with listening(make_app(model, options=ServeOptions(head=str(head)))) as address:
        page.goto(address)
        page.check("#as-given")
        expect(page.locator("#state")).to_be_visible()
        run(page)
    questions = json.loads(page.input_value("#questions"))
    answers = Scorer(model, head=head).decide(page.input_value("#state"), questions)
    shares = [100 * share for answer in answers for share in answer["distribution"].values()]
    assert percentages(page) == pytest.approx(shares, abs=0.1)
