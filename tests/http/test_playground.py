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
def url(make_app, listening, tiny_model, base_model):
    app = make_app(tiny_model, CASES / "decision_tiny", base_model, api_key=KEY)
    with listening(app) as address:
        yield address


@pytest.fixture(scope="module")
def first_tab(browser, url):
    """One tab serves all the tests, since a new one costs seconds."""
    window = browser.new_context(viewport={"width": 800, "height": 600})
    yield new_tab(window, url)
    window.close()


@pytest.fixture
def page(first_tab, url):
    """The playground with its key entered. It must fetch nothing from elsewhere, nor throw."""
    window, fetched, thrown = first_tab.context, [], []
    listeners = {
        "request": lambda request: fetched.append(request.url),
        "weberror": lambda error: thrown.append(error.error),
    }
    for event, listener in listeners.items():
        window.on(event, listener)
    first_tab.goto(url)
    first_tab.wait_for_selector("#model option", state="attached")
    yield first_tab
    first_tab.unroute_all()
    for other in window.pages[1:]:
        other.close()
    first_tab.evaluate("[localStorage, sessionStorage].forEach(s => s.removeItem('prefixscore'))")
    for event, listener in listeners.items():
        window.remove_listener(event, listener)
    assert (thrown, [address for address in fetched if not address.startswith(url)]) == ([], [])


def new_tab(window, url):
    page = window.new_page()
    page.goto(url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    page.wait_for_selector("#model option", state="attached")
    return page


def run(page, shown=".bar"):
    page.click("#run")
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


def test_letters_baselines_and_multi_label_questions_can_be_tried(page, scorer):
    page.check("#as-given")
    page.fill("#prompt", "{options}\nAnswer:")
    page.fill("#candidates", "late\nlost")
    page.fill("#baseline", "N/A")
    page.check("#letters")
    run(page)
    asked = {"letters": True, "rotations": "all"}
    scores = scorer.score("{options}\nAnswer:", ["late", "lost"], baseline="N/A", **asked)
    assert percentages(page) == pytest.approx([100 * s.probability for s in scores], abs=0.1)
    expect(page.locator("#results")).to_contain_text(f"{scores.consistency:.0%} of the orders")

    page.get_by_role("button", name="Decisions").click()
    questions = [{"type": "multi", "question": "Tags?", "options": ["late", "lost", "paid"]}]
    page.fill("#questions", json.dumps(questions))
    page.uncheck("#blank")
    page.check("#lettered")
    run(page)
    [answer] = scorer.decide(page.input_value("#state"), questions, baseline="none", **asked)
    shares = [100 * share for share in answer["distribution"].values()]
    assert percentages(page) == pytest.approx(shares, abs=0.1)
    assert page.locator(".best").count() == len(answer["values"])


def test_a_refusal_names_its_culprit_in_the_pages_own_numbering(page):
    long, nearly = "word " * 600, "q" * 500
    asked = [{"type": "boolean", "question": text} for text in ("Late?", long)]
    run(page)
    for view, field, value, start in [
        ("Score", "candidates", f"a\n\n{long}", "Candidate 2, “word word"),
        ("Score", "candidates", f"a\nb\n{nearly}", "Candidate 3, “qqq"),
        ("Score", "candidates", nearly, "Candidate 1, “qqq"),
        ("Score", "prompt", long, "The prompt is too long."),
        ("Rerank", "documents", f"a\n{long}", "Document 2, “word word"),
        ("Rerank", "query", long * 2, "The query is too long."),
        ("Decisions", "questions", json.dumps(asked), "Question 2, “word word"),
        ("Decisions", "state", long * 2, "The state is too long."),
    ]:
        page.get_by_role("button", name=view).click()
        page.fill(f"#{field}", value)
        run(page, ".fault")
        sentence = page.locator(f"#{field} + .fault").text_content()
        assert sentence.startswith(start) and sentence.endswith("the model's 512 tokens.")
        assert page.locator(".bar").count() == 0


def test_what_a_model_cannot_do_is_said_in_the_pages_words(page, base_model):
    page.select_option("#model", base_model)
    page.check("#chat")
    run(page, ".fault")
    expect(page.get_by_role("alert")).to_have_text(
        "This model has no chat template. Untick Chat, or choose another model."
    )
    page.select_option("#model", index=1)
    page.get_by_role("button", name="Rerank").click()
    run(page, "#error:not([hidden])")
    assert not re.search("--|/api|/v2", page.text_content("#error"))


def test_warnings_are_renumbered_but_not_the_users_own_text(page):
    said = ["cut from document 0, 2", "close (question 1)", "the model's 'document 0'"]

    def with_warnings(route):
        reply = route.fetch().json()
        reply["results"][0]["warnings"] = said
        route.fulfill(json=reply)

    page.route("**/api/evaluate", with_warnings)
    page.get_by_role("button", name="Decisions").click()
    run(page)
    assert page.locator("#results .note").all_text_contents() == [
        "Warning: cut from document 1, 3",
        "Warning: close (question 2)",
        "Warning: the model's 'document 0'",
    ]


def test_a_busy_server_and_a_failing_proxy_get_a_sentence_and_the_next_run_works(page):
    run(page)
    for reply, words in [
        ({"status": 429, "json": {"error": "(--max-queue)"}}, "busy. Run again in a moment."),
        ({"status": 429, "body": "Dropped", "headers": {"Retry-After": "5"}}, "in 5 seconds."),
        ({"status": 502, "body": f"<h1>Bad gateway {MARKUP}</h1>"}, "502, came from a proxy"),
        ({"status": 200, "body": "<h1>Sign in</h1>"}, "200, came from a proxy"),
    ]:
        page.route("**/api/score", lambda route, _, reply=reply: route.fulfill(**reply), times=1)
        run(page, "#error:not([hidden])")
        expect(page.get_by_role("alert")).to_contain_text(words)
        assert page.locator(".bar, img").count() == 0
    run(page)
    expect(page.locator("#error")).to_be_hidden()


def test_a_run_before_the_models_are_listed_uses_the_chosen_one(page, url, base_model):
    page.select_option("#model", base_model)
    run(page)
    tab, held = page.context.new_page(), []
    tab.goto(url)
    tab.get_by_label("API key").fill(KEY)
    tab.route("**/api/info", lambda route: held.append(route))
    with tab.expect_request("**/api/info"):
        run(tab, "[aria-busy=true]")
    tab.unroute("**/api/info")  # which lets the held request go
    tab.wait_for_selector(".bar", state="attached")
    assert (percentages(tab), len(held)) == (percentages(page), 1)
    assert (tab.text_content("#source"), tab.input_value("#model")) == (
        f"From {base_model}",
        base_model,
    )


def test_results_are_marked_as_old_while_the_input_differs(page):
    prompt = page.input_value("#prompt")
    run(page)
    for change, is_old in [
        (lambda: page.check("#as-given"), False),
        (lambda: page.fill("#prompt", "Other"), True),
        (lambda: page.fill("#prompt", prompt), False),
        (lambda: page.check("#chat"), True),
        (lambda: run(page, "[aria-busy=false]"), False),
    ]:
        change()
        expect(page.get_by_text("These results are old")).to_be_visible(visible=is_old)

    held = []
    page.route("**/api/score", lambda route: held.append(route))
    with page.expect_request("**/api/score"):
        run(page, "[aria-busy=true]")
    page.fill("#prompt", "Typed meanwhile")
    page.unroute("**/api/score")
    page.wait_for_selector("[aria-busy=false]")
    expect(page.get_by_text("These results are old")).to_be_visible()


def test_each_tab_keeps_its_own_input_and_a_new_one_has_the_latest(page, url):
    other = new_tab(page.context, url)
    other.fill("#prompt", "Second")
    page.fill("#prompt", "First")
    other.fill("#candidates", "Theirs")
    for tab in (page, other):
        tab.reload()
    tabs = page, other, new_tab(page.context, url)
    assert [tab.input_value("#prompt") for tab in tabs] == ["First", "Second", "First"]
    assert [tab.input_value("#candidates") == "Theirs" for tab in tabs] == [False, True, True]


def labels(page):
    return page.locator(".row .text").all_text_contents()


def test_characters_that_span_tokens_are_shown_whole(page):
    page.fill("#candidates", " 日本😀")
    run(page)
    assert page.locator(".token").all_text_contents() == [" ", "日", "本", "😀"]


def test_a_slip_gets_a_sentence_at_its_field(page):
    for view, field, value, sentence in [
        ("Score", "candidates", "", "Enter at least one candidate."),
        ("Score", "candidates", "a\nb\na", "Candidates 1 and 3 are the same."),
        ("Score", "prompt", " ", "Enter a prompt."),
        ("Rerank", "query", "", "Enter a query."),
        ("Decisions", "questions", '[{"question": ""}]', "Question 1 has no text."),
        (
            "Decisions",
            "questions",
            '[{"question": "So?", "options": ["a", "b", "b"]}]',
            "Options 2 and 3 of question 1 are the same.",
        ),
    ]:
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


@pytest.mark.parametrize("levels", [["low", "high"], [0, 5, 10]])
def test_a_choice_that_becomes_a_score_shows_its_levels_and_the_apis_number(page, levels):
    page.get_by_role("button", name="Decisions").click()
    asked = {"type": "score", "question": "How?", "options": ["a", "b", "c"], "levels": levels}
    page.fill("#questions", json.dumps([asked]))
    with page.expect_response("**/api/evaluate") as response:
        run(page)
    [answer] = response.value.json()["results"][0]["answers"]
    note = f"score {answer['score']:.2f}, on levels 0 to {len(levels) - 1}"
    assert page.text_content("h2 small") == note
    assert labels(page) == [f"level {number}: {level}" for number, level in enumerate(levels)]
    expect(page.locator("#source")).to_contain_text("zero-shot, with no head")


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
    expect(page.get_by_text("One candidate starts another")).to_be_visible()


def test_documents_are_reranked(page, scorer):
    documents = ["late", MARKUP, "billing"]
    page.get_by_role("button", name="Rerank").click()
    page.fill("#query", "Where?")
    page.fill("#documents", "\n".join(documents))
    run(page)
    relevance = dict(zip(documents, scorer.rerank("Where?", documents), strict=True))
    assert labels(page) == sorted(documents, key=relevance.get, reverse=True)
    expect(page.locator("#saved")).to_contain_text(re.compile(r"Sharing saved [1-9]"))


def test_a_fitted_head_starts_with_its_own_questions_and_a_stopped_server_is_named(
    first_tab, make_app, listening
):
    model, head, page = CASES / "decision_tiny", CASES / "head_v2", first_tab
    with listening(make_app(model, options=ServeOptions(head=str(head)))) as address:
        page.goto(address)
        page.check("#as-given")
        expect(page.locator("#state")).to_be_visible()
        run(page)
    questions = json.loads(page.input_value("#questions"))
    assert [asked["question"] for asked in questions] == ["Is it late?", "Which team?"]
    assert page.text_content("#source") == f"From {model}, with the head {head}"
    answers = Scorer(model, head=head).decide(page.input_value("#state"), questions)
    shares = [100 * share for answer in answers for share in answer["distribution"].values()]
    assert percentages(page) == pytest.approx(shares, abs=0.1)

    run(page, "#error:not([hidden])")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
