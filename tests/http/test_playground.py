import json
import shutil
import socket
import subprocess
import threading

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
KEY = "sesame"
MARKUP = "<img src=x onerror=alert(1)> it's $HOME"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def url(make_app):
    server = uvicorn.Server(uvicorn.Config(make_app(api_key=KEY), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[offline])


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
    page.get_by_role("button", name="Run").click()
    page.wait_for_selector(shown, state="attached")


def percentages(page):
    return [float(text[:-1]) for text in page.locator(".figures b").all_text_contents()]


def test_scores_are_shown_as_bars_and_coloured_tokens(page, scorer):
    candidates = [" late", " lost", MARKUP]
    page.fill("#prompt", MARKUP)
    page.fill("#candidates", "\n".join(candidates))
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
