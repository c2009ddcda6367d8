"""A published cross-encoder, through Cohere's client."""

import cohere
import httpx
from sentence_transformers import CrossEncoder

from tests.support import TEXT, near

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What is the capital of Italy?"
DOCUMENTS = ["Bananas are yellow.", "Rome is the capital of Italy.", TEXT * 16]


def test_cohere_gets_what_cross_encoder_predicts(make_app, listening):
    expected = CrossEncoder(MODEL).predict([(QUERY, document) for document in DOCUMENTS])
    with listening(make_app(MODEL)) as url:
        client = cohere.ClientV2("none", base_url=url.rstrip("/"))
        reply = client.rerank(model=MODEL, query=QUERY, documents=DOCUMENTS)
        refused = httpx.post(f"{url}v1/completions", json={"prompt": "a", "max_tokens": 1})
    assert [result.index for result in reply.results] == (-expected).argsort().tolist()
    assert [result.relevance_score for result in reply.results] == near(sorted(expected)[::-1])
    assert reply.results[0].index == 1 and "512 tokens cut" in reply.meta.warnings[0]
    assert refused.status_code == 400 and "/v2/rerank" in refused.text
