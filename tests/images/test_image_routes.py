"""Images over HTTP, through each family of clients and the playground."""

import socket
import subprocess
from types import SimpleNamespace
from unittest import mock

import httpx
import openai
import pytest
import typesafe_sdk
from playwright.sync_api import expect

from benchmarks.tiny_vision import noise
from prefixscore._http.app import build_app
from prefixscore._http.options import Endpoint, RequestLimits
from prefixscore._inputs.images import ImageFolders
from prefixscore._model import ModelOptions
from tests.http.conftest import listening  # noqa: F401
from tests.support import near

A, B = noise(0), noise(1)
OPTIONS = ["a cat", "a dog"]
QUESTIONS = [{"question": "What?", "options": OPTIONS}]


@pytest.fixture(scope="module")
def served(smol, tiny_model, listening):  # noqa: F811
    models = [ModelOptions(smol.folder), ModelOptions(tiny_model)]
    limits = RequestLimits(max_images=2, max_request_images=3, max_path_chars=2000)
    app = build_app(Endpoint(models, limits=limits, api_key=None))
    with listening(app) as url, httpx.Client(base_url=url, timeout=60) as client:
        ours = openai.OpenAI(base_url=f"{url}v1", api_key="none", max_retries=0)
        yield SimpleNamespace(url=url, post=client.post, openai=ours, model=smol.folder)


def shares(answer):
    return near([*answer["distribution"].values()])


def chat(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


def test_score_takes_images_and_parts(served, smol, as_url):
    large = B.effect_spread(9)  # its text alone would pass --max-path-chars
    bodies = (
        {"prompt": "What?", "images": [as_url(A)]},
        {"prompt": chat(as_url(large)), "chat": True},
    )
    for body, image in zip(bodies, (A, large), strict=True):
        reply = served.post("/api/score", json=body | {"candidates": OPTIONS}).json()
        found = [candidate["log_prob"] for candidate in reply["candidates"]]
        assert found == near([smol.own("What?", [image], option) for option in OPTIONS])
        assert reply["usage"]["encoded_images"] == 1


def test_a_chat_completion_takes_image_url(served, smol, as_url):
    reply = served.openai.chat.completions.create(
        model=served.model, messages=chat(as_url(A)), max_tokens=1, logprobs=True
    )
    text = smol.processor.apply_chat_template(chat(""), add_generation_prompt=True)
    inputs = smol.processor(text=[text], images=[[A]], return_tensors="pt")
    best = smol.model(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert reply.choices[0].logprobs.content[0].logprob == near(best)
    assert reply.usage.prompt_tokens == inputs["input_ids"].numel()


def test_each_route_for_decisions_gives_what_python_does(served, seeing, as_url, as_file):
    requests = [{"images": [as_url(image)], "questions": QUESTIONS} for image in (A, B)]
    results = served.post("/api/evaluate", json={"requests": requests}).json()["results"]
    for result, image in zip(results, (A, B), strict=True):
        [right] = seeing.decide(None, QUESTIONS, images=[image])
        assert [*result["answers"][0]["distribution"].values()] == shares(right)

    [right] = seeing.decide("\nA photo.", QUESTIONS, images=[A])
    parts = [
        {"type": "input_image", "image_url": as_url(A)},
        {"type": "input_text", "text": "A photo."},
    ]
    asked = {"type": "choice", "instructions": "What?", "choices": [{"value": o} for o in OPTIONS]}
    reply = served.openai.decisions.create(
        model=served.model, input=[{"role": "user", "content": parts}], questions=[asked]
    )
    assert [one.probability for one in reply.answers[0].probabilities] == shares(right)

    client, image = (
        typesafe_sdk.TypeSafeClient(base_url=served.url, api_key="none"),
        typesafe_sdk.Image(as_file(A)),
    )
    choice = {"q": typesafe_sdk.Choice(instructions="What?", criteria=dict.fromkeys(OPTIONS))}
    reply = client.system_one(state="PHOTO\nA photo.", questions=choice, assets={"PHOTO": image})
    assert [*reply.choices["q"].probabilities.values()] == shares(right)


def test_an_asset_stands_where_its_placeholder_does(served, smol, seeing, as_file):
    client = typesafe_sdk.TypeSafeClient(base_url=served.url, api_key="none")
    one, other = (typesafe_sdk.Image(as_file(image)) for image in (A, B))
    choice = typesafe_sdk.Choice(instructions=["Like", other], criteria=dict.fromkeys(OPTIONS))
    found = client.system_one(state={"it": one}, questions={"q": choice}).choices["q"].probabilities
    asked = ['\n\nQuestion: ["Like","', None, '"]']
    gains = [
        smol.own(['{"it":"', None, '"}', *asked], [A, B], o) - smol.own(["N/A", *asked], [B], o)
        for o in OPTIONS
    ]
    assert found["a cat"] / found["a dog"] == near(2.718281828 ** ((gains[0] - gains[1]) / 3))
    with pytest.raises(typesafe_sdk.TypeSafeAPIError, match="cannot hold an image"):
        asked = typesafe_sdk.Choice(criteria={"a": one, "b": "text"})
        client.system_one(state="Which?", questions={"q": asked})


def test_no_path_is_read_and_no_url_fetched(served, as_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "a.png").write_bytes(as_file(A))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        mock.patch.object(ImageFolders, "_read") as read,
    ):
        for given in (
            "a.png",
            str(file),
            file.as_uri(),
            f"http://127.0.0.1:{listener.getsockname()[1]}/a.png",
        ):
            score, example = (
                {"prompt": "So?", "candidates": OPTIONS},
                {"gold": "a cat", "images": [given]},
            )
            part = [{"role": "user", "content": [{"type": "input_image", "image_url": given}]}]
            by_path = [{"role": "user", "content": [{"type": "image", "path": given}]}]
            state = {"state": "So?", "questions": QUESTIONS}
            for route, body in [
                ("/api/score", score | {"images": [given]}),
                ("/api/score", score | {"prompt": chat(given), "chat": True}),
                ("/api/score", score | {"prompt": str(by_path), "chat": True}),
                ("/api/score", score | {"examples": [example | {"prompt": "So?"}]}),
                ("/api/evaluate", state | {"images": [given]}),
                ("/api/evaluate", state | {"examples": [example | {"state": "Or?"}]}),
                ("/v1/chat/completions", {"messages": chat(given), "max_tokens": 1}),
                (
                    "/v1/decisions",
                    {"input": part, "questions": [{"type": "predicate", "instructions": "So?"}]},
                ),
            ]:
                reply = served.post(route, json=body)
                assert reply.status_code == 400 and "is not a data: URL" in reply.text, reply.text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not read.called


def test_limits_and_bad_bodies_are_named(served, as_url, tiny_model):
    score, url = {"prompt": "So?", "candidates": OPTIONS}, as_url(A)
    asked = {"state": "So?", "questions": {"q": {"type": "noul", "instructions": "So?"}}}
    for route, options, error in [
        ("/api/score", {"json": score | {"images": [url] * 3}}, "over 2, which is --max-images"),
        ("/api/score", {"json": score | {"images": [url] * 4}}, "--max-request-images"),
        ("/api/score", {"json": score | {"images": [url[:90]]}}, "bad image: image 1"),
        ("/api/score", {"json": score | {"images": [url], "model": tiny_model}}, "takes no images"),
        ("/api/score", {"json": score | {"image_root": "/"}}, "cannot be set in a request"),
        ("/v1/systemone", {"json": asked | {"assets": {"x": {"part": "a"}}}}, "bad image"),
        ("/v1/systemone", {"files": {"other": b"{}"}}, "needs a part named request"),
        ("/v1/systemone", {"files": {"request": b"{}", "a": b""}}, "none names the part 'a'"),
        ("/v1/systemone", {"files": dict.fromkeys("abcde", b"")}, "more than 3 images"),
    ]:
        reply = served.post(route, **options)
        assert reply.status_code == 400 and error in reply.text, reply.text


def test_the_playground_takes_a_picked_dropped_or_pasted_image(
    served, browser, smol, as_file, tmp_path
):
    page, name = browser.new_page(), "it's $a.png"
    (tmp_path / name).write_bytes(as_file(A))
    page.goto(served.url)
    page.wait_for_selector("#model option", state="attached")
    page.fill("#prompt", "What?")
    page.fill("#candidates", "\n".join(OPTIONS))
    with page.expect_file_chooser() as chooser:
        page.get_by_text("Add images").click()
    chooser.value.set_files(tmp_path / name)
    expect(page.get_by_alt_text(name)).to_be_visible()
    page.click("#run")
    right = smol.own("What?", [A], "a cat")
    expect(page.locator("#results")).to_contain_text(f"log p {right:.2f}")
    shell = subprocess.run(
        ["bash", "-c", page.inner_text("#curl")], cwd=tmp_path, capture_output=True
    )
    assert f'"log_prob":{right:.2f}'[:-1].encode() in shell.stdout

    def give(kind, name, type="image/png"):
        page.evaluate(
            """([kind, name, type, bytes]) => {
              const data = new DataTransfer();
              data.items.add(new File([new Uint8Array(bytes)], name, { type }));
              document.dispatchEvent(kind === "drop" ? new DragEvent(kind, { dataTransfer: data })
                : new ClipboardEvent(kind, { clipboardData: data }));
            }""",
            [kind, name, type, list(as_file(B))],
        )

    give("drop", "notes.txt", "text/plain")
    expect(page.locator(".fault")).to_have_text("notes.txt is not an image.")
    give("drop", "dropped.png")
    expect(page.locator("#old")).to_be_visible()
    give("paste", "pasted.png")
    expect(page.locator(".fault")).to_have_text("The server takes 2 images at most.")
    page.get_by_label("Remove dropped.png").click()
    give("paste", "pasted.png")
    expect(page.get_by_alt_text("pasted.png")).to_be_visible()
    page.click("#show-evaluate")
    page.fill("#state", "")
    page.fill("#questions", '[{"type": "boolean", "question": "Alike?"}]')
    with page.expect_request("**/api/evaluate") as request:
        page.click("#run")
    expect(page.locator(".question")).to_contain_text("Alike?")
    assert len(request.value.post_data_json["images"]) == 2
    page.click("#show-rerank")
    expect(page.locator("#pictures")).to_be_hidden()
