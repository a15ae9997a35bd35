"""A grammar cannot end the process, spoil another request, or stay in memory."""

import gc
import json
import re
import weakref

import psutil
import pytest
from support.tiny import EOS

import budwood
from budwood.text import grammar


def chain(count, link):
    links = {f"d{place}": link({"$ref": f"#/$defs/d{place + 1}"}) for place in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"const": 1}}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": chain(3000, dict)}, "chain of references"),
        ({"json_schema": chain(3000, lambda next_one: {"type": "array", "items": next_one})}, "chain of references"),
        ({"regex": "a?" * 30_000}, "at most 2000 groups"),
        ({"regex": "xy" + "(a|)" * 9000}, "at most 2000 groups"),
        ({"json_schema": {"type": "string", "pattern": "a?" * 30_000}}, "at most 2000 groups"),
        ({"json_schema": {"x-guidance": {"whitespace_pattern": "a?" * 30_000}}}, "at most 2000 groups"),
        ({"json_schema": {"x-guidance": 5}}, "json_schema cannot be used"),
        ({"json_schema": {"minLength": float("inf")}}, "json_schema cannot be used"),
        ({"json_schema": {"const": "a" * 1_200_000}}, "more than 1100000 characters"),
        (
            {"json_schema": {"type": "integer", "allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}],
                             "minimum": -1e17, "maximum": 1e17}},
            "compiling it takes more than",
        ),
    ],
    ids=lambda value: ascii(value)[:40],
)  # fmt: skip
def test_refusals_name_the_limit_and_harm_nothing(model, options, cause):
    with pytest.raises(budwood.RequestError, match=cause):
        model.generate("a", **options)
    assert model.generate("a", choice=[cause]).text == cause


def test_large_grammars_within_the_limits_work(model):
    assert model.generate("a", json_schema=chain(500, dict)).text == "1"
    assert set(model.generate("a", regex="((a{1000}){1000}){1000}", max_new_tokens=9).text) == {"a"}
    choices = [f"{place:04}" + "é" * 1020 for place in range(1024)]
    text = model.generate("a", choice=choices, max_new_tokens=6).text
    assert any(choice.startswith(text[:4]) for choice in choices)


def test_a_full_lexer_fails_no_request(model, monkeypatch):
    """Copies of a grammar share a lexer, whose states add up over requests."""
    monkeypatch.setattr(grammar, "LIMITS", type(grammar.LIMITS)(max_lexer_states=3000, verbose_errors=False))
    renewals = []
    renew = grammar.Compiled.renew
    monkeypatch.setattr(grammar.Compiled, "renew", lambda self: (renewals.append(1), renew(self)))
    options = {"regex": "[a-z ]*[aeiou][a-z ]{30}#", "temperature": 1, "top_k": 0, "max_new_tokens": 60, "seed": 1}
    results = [model.generate("a", num_return_sequences=3, **options).sequences for _ in range(2)]
    assert len(renewals) > 2 and results[0] == results[1]
    assert all(re.fullmatch("[a-z ]+#?", one.text) for one in results[0])


def test_each_request_has_its_own_end_tokens_on_one_tokenizer(model, monkeypatch):
    model.generate("a", regex="[0-9]+", max_new_tokens=1)
    monkeypatch.setattr(grammar, "LLTokenizer", None)
    for end in (300, 301, EOS):
        for sampling in ({}, {"temperature": 1, "top_k": 0}):
            result = model.generate("a", regex="[0-9]{3,}", eos_token_id=[end], logit_bias={end: 100}, **sampling)
            assert result.token_ids[-1] == end and re.match("[0-9]{3}", result.text)


def test_a_prepared_request_runs_twice(model):
    request = model.prepare("a", json_schema={"enum": [[1, 2], [3]]}, bad_words=["3"], stop=["x"])
    assert [json.loads(model.submit(request).result().text) for _ in range(2)] == [[1, 2]] * 2


def test_a_dropped_model_keeps_no_index_and_no_process(tiny):
    before = {child.pid for child in psutil.Process().children()}
    with budwood.load(tiny.base(style="pieces", rms_norm_eps=1e-4)) as model:
        model.generate("a", bad_words=["b"], regex="[a-c]", stop=["c"])
        codec = weakref.ref(model.adapters.main.codec)
    del model
    gc.collect()
    assert codec() is None and {child.pid for child in psutil.Process().children()} <= before
