"""The clients that people already have, against a listening server."""

from types import SimpleNamespace

import cohere
import openai
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from prefixscore import Scorer
from tests.support import TEXT, eager_log_probs, near, save_model, tiny_module, tiny_tokenizer
from tests.tasks.test_pairs import classifier
from tests.text.test_spelling import sentencepiece

KEY = "sesame"
DOCUMENTS = ["It is about billing", "I play football", "The parcel is late"]


@pytest.fixture(scope="module")
def served(make_app, listening, tiny_model, tmp_path_factory):
    pieces = sentencepiece()
    pieces.add_bos_token = True
    ranker = save_model(tmp_path_factory.mktemp("ranker"), classifier())
    with_bos = save_model(tmp_path_factory.mktemp("with_bos"), tiny_module(), pieces)
    with listening(make_app(tiny_model, ranker, with_bos, api_key=KEY)) as url:
        ours = openai.OpenAI(base_url=f"{url}v1", api_key=KEY, max_retries=0)
        yield SimpleNamespace(
            url=url, model=tiny_model, ranker=ranker, with_bos=with_bos, openai=ours
        )


def test_echo_gives_every_tokens_log_probability_and_offset(served):
    module, prompts = tiny_module(), ["The café 日本 is late", "The café 日本 is a parcel", "I"]
    for _ in ("cold", "from what was remembered", "from the prefix cache too"):
        reply = served.openai.completions.create(
            model=served.model, prompt=prompts, echo=True, logprobs=2, max_tokens=1
        )
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            ids, found = tiny_tokenizer()(prompt)["input_ids"], choice.logprobs
            top = module(torch.tensor([ids])).logits[0].log_softmax(-1).max(-1)
            expected = eager_log_probs(module, [*ids, top.indices[-1]], 1)
            assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
            assert found.token_logprobs[1:] == near(expected)
            assert [max(rivals.values()) for rivals in found.top_logprobs[1:]] == near(
                top.values.tolist()
            )
            assert choice.text == prompt + tiny_tokenizer().decode(top.indices[-1])
            assert all(map(choice.text.startswith, found.tokens[:-1], found.text_offset))
            assert found.text_offset[-1] == len(prompt)
    assert reply.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens / 2


def test_the_other_forms_of_completion(served):
    def complete(prompt, model=served.model, **options):
        return served.openai.completions.create(model=model, prompt=prompt, **options).choices[0]

    whole = complete([5, 6, 7], echo=True, logprobs=0, max_tokens=1)
    scored = complete([[5, 6, 7]], echo=True, logprobs=0, max_tokens=0, temperature=1)
    new = complete([5, 6, 7], logprobs=1, max_tokens=1)
    assert scored.logprobs.token_logprobs[1:] == near(whole.logprobs.token_logprobs[1:-1])
    assert new.logprobs.token_logprobs == near(whole.logprobs.token_logprobs[-1:])
    assert new.logprobs.text_offset == [len(scored.text)] and scored.text + new.text == whole.text
    assert complete([5, 6, 7], echo=True, max_tokens=1).text == whole.text
    opened = complete("a 日", served.with_bos, echo=True, logprobs=0, max_tokens=0)
    assert opened.logprobs.tokens == ["", "a", " ", "", "", "日"] and opened.text == "a 日"


def test_separate_requests_share_their_start(served):
    computed = []
    for ending in ("one", "two", "three"):
        options = {"echo": True, "logprobs": 1, "max_tokens": 0}
        usage = served.openai.completions.create(
            model=served.model, prompt=f"{TEXT} {ending}", **options
        ).usage
        computed.append(usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens)
    assert computed[2] < 10 < computed[0]


def test_a_chat_gives_the_first_token_of_the_reply(served, scorer):
    messages = [{"role": "developer", "content": "Hi"}, {"role": "user", "content": "Late?"}]
    [choice] = served.openai.chat.completions.create(
        model=served.model,
        messages=messages,
        max_completion_tokens=1,
        logprobs=True,
        top_logprobs=3,
    ).choices
    prompt = "system: Hi<|end|>\nuser: Late?<|end|>\nassistant:"
    [score] = scorer.score(prompt, ["Q"], top_logprobs=3)
    [token], expected = choice.logprobs.content, score.tokens[0].top_logprobs
    assert [(t.token, t.logprob) for t in token.top_logprobs] == [
        (t.token, near(t.log_prob)) for t in expected
    ]
    assert choice.message.content == token.token == expected[0].token


def test_decisions_and_the_list_of_models(served, scorer):
    asked = [
        {"type": "predicate", "instructions": "Late?", "name": "late"},
        {
            "type": "choice",
            "instructions": "Who?",
            "choices": [{"value": "a", "description": "billing"}, {"value": True}],
        },
        {
            "type": "score",
            "instructions": [{"type": "input_text", "text": "How?"}],
            "levels": [{"label": "low"}, {"label": "high"}],
        },
    ]
    ours = [
        {"type": "boolean", "question": "Late?"},
        {"question": "Who?", "options": ["billing", "TRUE"]},
        {"type": "score", "question": "How?", "levels": ["low", "high"]},
    ]
    late, who, how = scorer.decide("It is late", ours)
    for given in (
        "It is late",
        [{"role": "user", "content": [{"type": "input_text", "text": "It is late"}]}],
    ):
        reply = served.openai.decisions.create(model=served.model, input=given, questions=asked)
        predicate, choice, score = type(reply).model_validate(reply.model_dump()).answers
        assert (predicate.name, predicate.probability) == ("late", near(late["probability"]))
        assert (choice.choice, choice.confidence) == (
            ["a", True][int(who["value"])],
            near(2 * who["top_probability"] - 1),
        )
        assert (score.score, score.probabilities[1].label) == (near(how["score"]), "high")
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
    with pytest.raises(openai.BadRequestError, match="not a data: URL"):
        served.openai.decisions.create(model=served.model, input=image, questions=asked)
    assert [m.id for m in served.openai.models.list()] == [
        served.model,
        served.ranker,
        served.with_bos,
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"max_tokens": 16},
        {"max_tokens": None},
        {"temperature": 0.7},
        {"n": 2},
        {"stream": True},
        {"stop": ["\n"]},
        {"logit_bias": {"5": 1}},
        {"presence_penalty": 1},
        {"suffix": "a"},
        {"logprobs": 21},
        {"min_p": 0.1},
    ],
    ids=str,
)
def test_what_would_change_the_result_is_refused_by_name(served, change):
    with pytest.raises(openai.BadRequestError) as refusal:
        served.openai.completions.create(
            model=served.model, prompt="a", max_tokens=1, extra_body=change
        )
    assert [refusal.value.param] == list(change)


def test_each_family_raises_its_own_errors(served):
    with pytest.raises(openai.AuthenticationError) as wrong_key:
        served.openai.with_options(api_key="no").completions.create(model="a", prompt="a")
    with pytest.raises(openai.NotFoundError) as unknown:
        served.openai.completions.create(model="other", prompt="a")
    assert (wrong_key.value.code, unknown.value.code) == ("invalid_api_key", "model_not_found")
    for model, prompt in ((served.model, TEXT * 9), (served.model, [999]), (served.ranker, "a")):
        with pytest.raises(openai.BadRequestError):
            served.openai.completions.create(model=model, prompt=prompt, max_tokens=1)
    for error, key, model, documents in (
        (cohere.UnauthorizedError, "no", served.model, ["a"]),
        (cohere.NotFoundError, KEY, "other", ["a"]),
        (cohere.BadRequestError, KEY, served.model, []),
        (cohere.BadRequestError, KEY, served.model, [TEXT * 9]),
    ):
        with pytest.raises(error) as refusal:
            cohere.ClientV2(key, base_url=served.url.rstrip("/")).rerank(
                model=model, query="a", documents=documents
            )
        assert list(refusal.value.body) == ["message"]


@pytest.mark.parametrize("name", ["model", "ranker"])
def test_cohere_reranks(served, name):
    model, url = getattr(served, name), served.url.rstrip("/")
    relevance = Scorer(model).rerank("Where?", DOCUMENTS)
    best = sorted(range(3), key=relevance.__getitem__, reverse=True)[:2]
    asked = {"model": model, "query": "Where?", "top_n": 2}
    objects = [{"text": text} for text in DOCUMENTS]
    first = cohere.Client(KEY, base_url=url).rerank(
        documents=objects, return_documents=True, **asked
    )
    second = cohere.ClientV2(KEY, base_url=url).rerank(documents=DOCUMENTS, **asked)
    for reply in (first, second):
        assert [(r.index, r.relevance_score) for r in reply.results] == [
            (n, near(relevance[n])) for n in best
        ]
    assert first.results[0].document.text == DOCUMENTS[best[0]]
    cut = cohere.ClientV2(KEY, base_url=url).rerank(
        documents=["I play" + TEXT * 9],
        max_tokens_per_doc=len(tiny_tokenizer()("I play")["input_ids"]),
        **asked,
    )
    assert [cut.results[0].relevance_score] == near(Scorer(model).rerank("Where?", ["I play"]))
    assert "cut document 0" in cut.meta.warnings[0]


@pytest.mark.parametrize(
    "options",
    [
        {"tokenizer_backend": "huggingface", "batch_size": 8},
        {"tokenizer_backend": "remote", "auth_token": KEY},
        {"tokenizer_backend": "remote", "auth_token": KEY, "tokenized_requests": False},
    ],
    ids=str,
)
def test_lm_evals_local_completions_equals_its_hf_model(served, options, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    greedy = served.openai.completions.create(model=served.model, prompt="The", max_tokens=1)
    pairs = [(TEXT[:n], ending) for n in (0, 30, 50) for ending in (" yes", " a refund", " é")]
    requests = [SimpleNamespace(args=pair) for pair in [*pairs, ("The", greedy.choices[0].text)]]
    remote = LocalCompletionsAPI(
        model=served.model, base_url=f"{served.url}v1/completions", **options
    )
    expected = HFLM(served.model, device="cpu").loglikelihood(requests)
    assert remote.loglikelihood(requests) == [(near(total), top) for total, top in expected]
