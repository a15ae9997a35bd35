import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from support.commands import serving
from support.real import chat

import budwood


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


@pytest.fixture(scope="module")
def sampler(tiny, tmp_path_factory):
    """Its generation_config.json samples, and so does the recipe of its adapter `told`."""
    folder = tiny.copy(tiny.base(), tmp_path_factory.mktemp("sampler") / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 2, "top_p": 0.99}')
    with budwood.load(folder) as model, serving(model) as running:
        model.add_adapter("told", tiny.adapter("plain"), recipe="task-list")
        model.add_adapter("greedy", tiny.adapter("plain"), recipe="grounded-qa")
        yield running


def samples(server, path, parameters):
    def reply(seed):
        body = {"inputs": "The", "parameters": {"max_new_tokens": 12, "ignore_eos": True, "seed": seed} | parameters}
        return server.call(path, body).text

    return reply(1) != reply(2)


@pytest.mark.parametrize("path", ["/generate", "/", "/generate_stream", "/invocations"])
@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, False),
        ({"do_sample": False, "temperature": 0.5}, False),
        ({"top_p": 1, "typical_p": 1, "top_k": 0, "temperature": None}, False),
        ({"top_p": 0.9, "temperature": 0}, False),
        ({"do_sample": True}, True),
        ({"temperature": 0.9}, True),
        ({"top_p": 0.9}, True),
        ({"top_k": 9}, True),
        ({"typical_p": 0.9}, True),
    ],
    ids=str,
)
def test_the_request_decides_whether_to_sample(server, sampler, path, parameters, expected):
    assert samples(server, path, parameters) == samples(sampler, path, parameters) == expected


def test_a_recipe_decides_too_and_openais_routes_keep_the_models_default(sampler):
    assert samples(sampler, "/", {"adapter_id": "told"})
    assert not samples(sampler, "/", {"adapter_id": "greedy", "top_p": 0.9})
    texts = [sampler.call("/v1/completions", {"prompt": "a", "max_tokens": 9, "seed": seed}).json for seed in (1, 2)]
    assert texts[0]["choices"] != texts[1]["choices"]
