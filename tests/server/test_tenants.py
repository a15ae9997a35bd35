"""One client learns nothing of another's text."""

import json
from http.client import HTTPConnection

import openai
import pytest
from support.commands import serving, serving_process

PATH = "/v1/completions"


def prompt(first):
    return list(range(first, first + 70))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_key_has_its_own_cache(tiny):
    variables = {"BUDWOOD_API_KEY": "not used"}
    with serving_process(tiny.base(), "--api-key", "ann", "--api-key", "bo", **variables) as server:

        def hits(key):
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key)
            return client.completions.create(model="", prompt=prompt(5), max_tokens=1).usage.prompt_tokens_details

        assert [hits(key).cached_tokens for key in ("ann", "bo", "ann", "bo")] == [0, 0, 64, 64]
        assert server.call("/info", Authorization="Bearer not used").status == 401


def test_keys_from_the_environment(tiny):
    with serving_process(tiny.base(), BUDWOOD_API_KEY="one long key", BUDWOOD_API_KEYS="two three") as server:
        statuses = [
            server.call("/info", Authorization=f"Bearer {key}").status for key in ("one long key", "three", "one")
        ]
    assert statuses == [200, 200, 401]


@pytest.mark.linux_only("a second loopback address")
def test_without_keys_each_address_has_its_own(model):
    def hits(address, **headers):
        connection = HTTPConnection("127.0.0.1", server.port, source_address=(address, 0))
        connection.request("POST", PATH, json.dumps({"prompt": prompt(6), "max_tokens": 1}), headers)
        return cached(json.load(connection.getresponse()))

    with serving(model) as server:
        forged = {"X-Forwarded-For": "127.0.0.1"}
        assert [hits("127.0.0.1"), hits("127.0.0.2", **forged), hits("127.0.0.1")] == [0, 0, 64]


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key", "user"])
def test_a_salt_divides_a_tenant(server, field):
    ids = prompt(100 + len(field))
    salts = [{}, {field: "a"}, {field: "b"}, {field: "a"}, {}]
    hits = [cached(server.call(PATH, {"prompt": ids, "max_tokens": 1} | salt).json) for salt in salts]
    assert hits == [0, 0, 0, 64, 64]
    before = server.metric("cached_tokens_total")
    for salt in "ca":
        server.call("/generate", {"inputs": ids, "parameters": {"max_new_tokens": 1, field: salt}})
    assert server.metric("cached_tokens_total") - before == 64


def test_speculation_remembers_for_each_tenant(model, monkeypatch):
    costs = model.engine.speculation.costs
    monkeypatch.setattr(costs, "time_step", lambda *_, **__: None)
    monkeypatch.setattr(costs, "break_even_chance", 0.02)

    def steps(salt):
        before = model.engine.steps
        model.generate("The", max_new_tokens=60, ignore_eos=True, no_repeat_ngram_size=1, cache_salt=salt)
        return model.engine.steps - before

    first, again, other = steps("first"), steps("first"), steps("other")
    assert again < first == other
