"""What vLLM's and Jina's clients send and read. Cohere's own package is in test_clients.py."""

import pytest
import torch
from fastapi.testclient import TestClient
from sentence_transformers import CrossEncoder

from tests.support import TEXT, near, save_model, tiny_module, tiny_tokenizer

ASKED = {"query": "Where?", "documents": ["It is about billing", "I play football", "It is late"]}


def scores(reply):
    results = sorted(reply.json()["results"], key=lambda result: result["index"])
    return [result["relevance_score"] for result in results]


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Tanh()], ids=str)
def test_scores_are_from_0_to_1_whatever_the_checkpoints_activation(make_app, tmp_path, activation):
    from transformers import AutoModelForSequenceClassification as Auto

    tokenizer, saved = tiny_tokenizer(), str(tmp_path / "saved")
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, None
    model = save_model(tmp_path, Auto.from_config(tiny_module(num_labels=1).config), tokenizer)
    theirs = CrossEncoder(model, activation_fn=activation)
    theirs.save_pretrained(saved, create_model_card=False)
    pairs = [(ASKED["query"], document) for document in ASKED["documents"]]
    with TestClient(make_app(saved)) as client:
        for instruction in (None, "Find it. "):
            reply = client.post("/v2/rerank", json=ASKED | {"instruction": instruction})
            expected = theirs.predict(pairs, prompt=instruction, activation_fn=torch.nn.Sigmoid())
            assert scores(reply) == near(expected.tolist())


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank"])
def test_the_reply_has_the_model_the_usage_and_the_documents(client, scorer, tiny_model, route):
    reply = client.post(route, json=ASKED | {"top_n": 0, "max_tokens_per_doc": 0})
    found, again = reply.json(), client.post(route, json=ASKED | {"return_documents": False}).json()

    assert (found["model"], scores(reply)) == (tiny_model, near(scorer.rerank(**ASKED)))
    assert all(r["document"] == {"text": ASKED["documents"][r["index"]]} for r in found["results"])
    assert "document" not in again["results"][0]
    alone = [client.post(route, json=ASKED | {"documents": d}).json() for d in ASKED["documents"]]
    total = sum(one["usage"]["prompt_tokens"] for one in alone)
    assert found["usage"]["total_tokens"] == again["usage"]["total_tokens"] == total


def test_an_instruction_reaches_a_plain_language_model(client, scorer):
    reply = client.post("/rerank", json=ASKED | {"instruction": "Find {it}."})
    assert scores(reply) == near(scorer.rerank(**ASKED, instruction="Find {it}."))
    assert scores(reply) != near(scorer.rerank(**ASKED))


def test_a_prompt_is_cut_to_a_length_by_the_end_of_its_document(client):
    def ask(document, **options):
        return client.post("/rerank", json={"query": "Where?", "documents": [document], **options})

    short, long = ask("I play"), "I play " + TEXT * 9
    cut = ask(long, truncate_prompt_tokens=short.json()["usage"]["prompt_tokens"])
    assert scores(cut) == near(scores(short))
    assert "document 0" in cut.json()["meta"]["warnings"][0]
    assert 500 < ask(long, truncate_prompt_tokens=-1).json()["usage"]["prompt_tokens"] <= 512
    assert ask(long).status_code == ask(long, truncate_prompt_tokens=5).status_code == 400
    most = len(tiny_tokenizer()("Where?")["input_ids"])
    assert scores(ask("I play", query=f"Where? {TEXT}", max_tokens_per_query=most)) == near(
        scores(short)
    )
