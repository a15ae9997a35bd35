"""Classifying, embedding and blending over HTTP, with the real clients."""

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from support.commands import serving
from support.readouts import TEXTS, served_adapters

import budwood


@pytest.fixture(scope="module")
def served(kinds):
    with serving(kinds, max_queue=300) as server:
        yield server


def test_openais_client_embeds(kinds, served):
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none")
    for options in ({}, {"encoding_format": "float"}, {"dimensions": 8}):  # it asks for base64 by default
        reply = client.embeddings.create(model="search", input=TEXTS, **options)
        expected = kinds.embed(TEXTS, adapter="search", dimensions=options.get("dimensions"))
        assert np.array_equal([item.embedding for item in reply.data], expected)
    assert reply.usage.prompt_tokens == sum(len(kinds.prepare(text).prompt.token_ids) for text in TEXTS)
    assert len(client.embeddings.create(model="search", input=[[1, 7]] * 2048).data) == 2048
    with pytest.raises(openai.BadRequestError, match="at most 2048"):
        client.embeddings.create(model="search", input=["x"] * 2049)


def test_vllms_classify(kinds, served):
    reply = served.call("/classify", {"model": "spam", "input": TEXTS}).json
    for index, (item, found) in enumerate(zip(reply["data"], kinds.classify_many(TEXTS, adapter="spam"), strict=True)):
        probs = list(found.scores.values())
        assert item == {"index": index, "label": found.label, "probs": probs, "num_classes": 3, "logits": found.logits}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    [item] = served.call("/classify", {"model": "reward", "messages": chat, "use_activation": False}).json["data"]
    assert item["probs"] == kinds.classify(chat, adapter="reward").logits
    cut = served.call("/classify", {"model": "spam", "input": TEXTS[2], "truncate_prompt_tokens": 5})
    assert cut.json["usage"]["prompt_tokens"] == 5 and "x-budwood-trimmed-tokens" in cut.headers


def test_inference_endpoints(tiny, kinds):
    adapters = served_adapters(tiny)
    found = kinds.classify("Hi", adapter="spam")
    ranked = [{"label": label, "score": score} for label, score in sorted(found.scores.items(), key=lambda x: -x[1])]
    handler = budwood.EndpointHandler(adapters["spam"], quantize="none")
    with handler.model as model, serving(model) as server:
        assert handler({"inputs": "Hi"}) == server.call("/predict", {"inputs": "Hi"}).json == ranked
        assert server.call("/predict", {"inputs": ["Hi"] * 2, "parameters": {"top_k": 1}}).json == [ranked[:1]] * 2
        raw = InferenceClient(server.url).text_classification("Hi", function_to_apply="none")
        assert [one.score for one in raw] == sorted(found.logits, reverse=True)
        assert server.call("/info").json["model_pipeline_tag"] == "text-classification"
    with budwood.load(adapters["search"], quantize="none") as model, serving(model) as server:
        assert np.array_equal(InferenceClient(server.url).feature_extraction("Hi"), model.embed("Hi"))


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/completions", {"model": "spam", "prompt": "Hi"}, 400, "or /classify on a server"),
        (
            "/v1/messages",
            {"model": "search", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
            400,
            "embed",
        ),
        ("/generate", {"inputs": "Hi", "parameters": {"adapter_id": "spam"}}, 422, "is a classifier"),
        ("/classify", {"model": "writer", "input": "Hi"}, 400, "writes text"),
        ("/v1/embeddings", {"model": "spam", "input": "Hi"}, 400, "cannot embed"),
        ("/v1/embeddings", {"model": "search", "input": []}, 400, "empty"),
        ("/v1/embeddings", {"model": "search", "input": ["Hi", None]}, 400, "An input is"),
        ("/v1/embeddings", {"model": "search", "input": "Hi", "prompt_name": "q"}, 400, "no prompt named"),
        ("/classify", {"model": "spam"}, 400, "either input or messages"),
        ("/v1/completions", {"model": "writer+nobody", "prompt": "Hi"}, 404, "nobody"),
    ],
)
def test_refusals(served, path, body, status, cause):
    reply = served.call(path, body)
    assert reply.status == status and cause in reply.text


def test_strengths_add_no_labels_to_the_metrics(kinds, served):
    for name in ("writer*0.1", "writer*0.2"):
        reply = served.call("/v1/completions", {"model": name, "prompt": "Hi", "max_tokens": 5, "temperature": 0}).json
        assert reply["model"] == name
        assert reply["choices"][0]["text"] == kinds.generate("Hi", adapter=name, max_new_tokens=5, temperature=0).text
    metrics = served.call("/metrics").text
    assert 'adapter="writer"' in metrics and "*" not in metrics
