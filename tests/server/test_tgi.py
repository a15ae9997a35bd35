import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from support.real import chat


@pytest.fixture(scope="module")
def client(server):
    return InferenceClient(f"{server.url}/generate", api_key="none")


def test_text_and_details(model, client):
    expected = model.generate("The type", adapter="one", max_new_tokens=6, temperature=0.7, seed=1, logprobs=0)
    options = {"adapter_id": "one", "max_new_tokens": 6, "temperature": 0.7, "seed": 1}
    assert client.text_generation("The type", **options) == expected.text
    reply = client.text_generation(
        "The type", details=True, decoder_input_details=True, top_n_tokens=2, return_full_text=True, **options
    )
    details = reply.details
    assert (reply.generated_text, details.finish_reason, details.seed) == ("The type" + expected.text, "length", 1)
    assert [(token.id, token.logprob) for token in details.tokens] == [
        (i, s.logprob) for i, s in zip(expected.token_ids, expected.scores, strict=True)
    ]
    assert [token.id for token in details.prefill] == expected.prompt_token_ids and len(details.top_tokens[0]) == 2


def test_the_root_route_and_streams(server):
    client, options = (
        InferenceClient(server.url, api_key="none"),
        {"grammar": {"type": "regex", "value": "é😀 one two"}, "stop": ["e t"]},
    )
    assert client.text_generation("a", **options) == "aé😀 on"  # as in TGI, this route includes the prompt
    assert client.text_generation("a", return_full_text=False, **options) == "é😀 on"
    assert "".join(client.text_generation("a", stream=True, **options)) == "é😀 on"
    *_, last = client.text_generation("a", stream=True, details=True, **options)
    assert (last.generated_text, last.details.finish_reason, last.details.input_length) == (
        "é😀 on",
        "stop_sequence",
        2,
    )
    assert server.call("/generate_stream", {"inputs": "a", "parameters": options}).text.startswith('data: {"index":1,')


def test_chat_completion(model, server):
    client = InferenceClient(server.url, api_key="none")
    assert (
        client.chat_completion(chat("a"), max_tokens=5).choices[0].message.content
        == model.generate(chat("a"), max_new_tokens=5).text
    )
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [[1], [2]]}}}
    chunks = client.chat_completion(chat("a"), response_format=shape, stream=True)
    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) in ([1], [2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_p": 3}, "top_p"),
        ({"adapter_id": "three"}, "three"),
        ({"watermark": True}, "watermark"),
        ({"best_of": 2}, "best_of"),
    ],
)
def test_errors(client, options, cause):
    with pytest.raises(ValidationError, match=cause):
        client.text_generation("a", **options)


def test_other_routes(server):
    assert [server.call(path).status for path in ("/", "/health", "/ping", "/docs")] == [200] * 4
    assert (
        InferenceClient(provider="hf-inference", api_key="none").get_endpoint_info(model=server.url)["max_total_tokens"]
        == 1024
    )
    assert server.call("/tokenize", {"inputs": "a"}).json[1] == {"id": 69, "text": "a", "start": 0, "stop": 1}
    body = {"inputs": "a", "parameters": {"max_new_tokens": 2}}
    assert server.call("/invocations", body).json == server.call("/predict", body).json == server.call("/", body).json
    assert server.call("/invocations", {"messages": chat("a"), "max_tokens": 1}).json["object"] == "chat.completion"
    schema = server.call("/openapi.json").json["paths"]["/generate"]["post"]["requestBody"]
    assert "typical_p" in schema["content"]["application/json"]["schema"]["properties"]["parameters"]["properties"]
