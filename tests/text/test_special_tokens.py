"""A task's own tokens are text, and a tokenizer's habits from training do not spoil a prompt."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import get_peft_model
from support import oracle
from support.commands import serving
from support.real import PROSE, chat
from support.tiny import BOS, END_OF_TURN, EOS, VOCABULARY, LoraConfig, make_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, CodeLlamaTokenizer

import budwood
from budwood.text.grammar_tokens import MADE_UP_END

MARKERS = ["<|SPAM|>", "<|ham|>", "<|end_of_thought|>", "<SQL>", "[é]"]
OF_BASES = ["<|reserved_special_token_3|>", "<|fim_middle|>", "<|eom_id|>", "<｜User｜>", "<|vision_start|>"]
SPAM = VOCABULARY + len(OF_BASES)


def grow(model, tokenizer, tokens):
    tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)


@pytest.fixture(scope="module", params=["merged", "merged pieces", "adapter"])
def tuned(request, tiny, tmp_path_factory):
    torch.manual_seed(0)
    base, folder = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("tuned")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny.base()),
        make_tokenizer("pieces" if "pieces" in request.param else "bytes"),
    )
    grow(model, tokenizer, OF_BASES)
    model.save_pretrained(base), tokenizer.save_pretrained(base)
    grow(model, tokenizer, MARKERS)
    if request.param == "adapter":
        model = get_peft_model(
            model, LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
        )
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    with budwood.load(folder, quantize="none", base=base if request.param == "adapter" else None) as loaded:
        yield loaded


@pytest.mark.parametrize("place", range(len(MARKERS)))
def test_a_marker_works_wherever_text_does(tuned, place):
    marker, token = MARKERS[place], SPAM + place
    eager = {"logit_bias": {token: 100}, "max_new_tokens": 2}
    assert tuned.generate("a", **eager).text == marker * 2
    assert token in tuned.prepare(chat(f"a {marker}")).prompt.token_ids
    assert tuned.generate("a", stop=[marker], **eager).token_ids == [token]
    assert token not in tuned.generate("a", bad_words=[marker[1:]], **eager).token_ids
    for sampling in ({}, {"temperature": 1, "top_k": 0}):
        assert tuned.generate("a", choice=[*MARKERS, "other"], **eager, **sampling).token_ids == [token]
    answer = tuned.generate("a", json_schema={"enum": [*MARKERS, "other"]}, logit_bias={token: 100})
    assert json.loads(answer.text) in [*MARKERS, "other"] and tuned.generate("a", choice=[marker]).text == marker


@pytest.mark.parametrize("place", range(len(OF_BASES)))
def test_a_bases_own_tokens_stay_controls(tuned, place):
    control, token = OF_BASES[place], VOCABULARY + place
    assert token not in tuned.prepare(chat(control)).prompt.token_ids
    assert tuned.generate("a", logit_bias={token: 100}, max_new_tokens=1).text == ""
    assert token not in tuned.generate("a", logit_bias={token: 100}, regex=".+", max_new_tokens=3).token_ids


@pytest.mark.parametrize("control", ["<|im_end|>", "</s>", "<s>", *OF_BASES[-2:], MADE_UP_END])
def test_a_control_token_that_a_grammar_spells_stays_text(tuned, control):
    text = f"a{control}b"
    quoted = json.dumps(text, ensure_ascii=False)
    for grammar in ({"choice": [text]}, {"regex": re.escape(text)}, {"ebnf": f"start: {quoted}"}):
        assert tuned.generate("a", **grammar).text == text
    assert json.loads(tuned.generate("a", json_schema={"const": text}).text) == text


def test_lark_can_name_a_control_token(model):
    lark = '// a lone " <s>\nstart: /<s>/ <|im_start|> "\\"<|im_start|>"'
    result = model.generate("a", ebnf=lark)
    assert (result.text, result.token_ids.count(3), BOS in result.token_ids) == ('<s>"<|im_start|>', 1, False)


def test_control_tokens_are_shown_on_request(model):
    options = {"logit_bias": {3: 100}, "skip_special_tokens": False}
    assert model.generate("a", max_new_tokens=2, **options).text == "<|im_start|>" * 2
    assert model.generate("a", max_new_tokens=2, stop=["|><"], **options).text == "<|im_start"
    assert 3 not in model.generate("a", max_new_tokens=2, bad_words=["start"], **options).token_ids
    ending = model.generate("a", logit_bias={END_OF_TURN: 100}, bad_words=["end"], skip_special_tokens=False)
    assert (ending.text, ending.token_ids) == ("", [END_OF_TURN])
    with serving(model) as server:
        choice = server.call("/v1/completions", {"prompt": "a", "max_tokens": 2, "logprobs": 0} | options).json[
            "choices"
        ][0]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<|im_start|>" * 2, [0, 12])


def test_a_tokenizer_that_adds_eos(tiny, tmp_path):
    folder = tiny.copy(tiny.base(), tmp_path / "model")
    AutoTokenizer.from_pretrained(folder, add_bos_token=True, add_eos_token=True).save_pretrained(folder)
    theirs = AutoTokenizer.from_pretrained(folder)
    with budwood.load(folder, recipe="alpaca") as model, serving(model) as server:
        for text, raw in (("The type", True), ("The type", False), ("a </s>", False)):
            ids = model.prepare(text, raw=raw).prompt.token_ids
            assert ids[0] == BOS and EOS not in ids
        assert [*model.prepare("The", raw=True).prompt.token_ids, EOS] == theirs("The").input_ids
        assert model.prepare("a</s>", raw=True).prompt.token_ids[-1] == EOS
        assert [token["id"] for token in server.call("/tokenize", {"inputs": "The"}).json] == theirs("The").input_ids[
            :-1
        ]


@pytest.fixture(scope="module")
def code_llama(tiny):
    folder = tiny.base(vocab_size=VOCABULARY + 10)
    stored = json.loads(make_tokenizer("pieces").backend_tokenizer.to_str())["model"]
    CodeLlamaTokenizer(stored["vocab"], [tuple(pair) for pair in stored["merges"]]).save_pretrained(folder)
    recipe = folder / "budwood.toml"
    recipe.write_text('version = 1\n[prompt]\ntemplate = "{{ before }}<FILL_ME>{{ after }}"')
    with budwood.load(folder) as model:
        yield model, lambda text: AutoTokenizer.from_pretrained(folder)(text).input_ids


@pytest.mark.parametrize(("before", "after"), [("def f(", "):\n    pass"), ("", " x"), (" a\n", "\nb"), ("a", "")])
def test_code_llamas_gap(code_llama, before, after):
    model, theirs = code_llama
    expected = theirs(f"{before}<FILL_ME>{after}")
    assert model.prepare(f"{before}<FILL_ME>{after}").prompt.token_ids == expected
    assert model.prepare({"before": before, "after": after}).prompt.token_ids == expected


def test_a_typed_gap_stays_text_and_two_are_refused(code_llama):
    model, _ = code_llama
    ids = model.prepare({"before": "a<FILL_ME>", "after": "b"}).prompt.token_ids
    assert model.adapters.main.codec.decode(ids).count("<FILL_ME>") == 1 == sum(token == ids[-1] for token in ids)
    assert sum(token >= VOCABULARY for token in ids) == 3
    with pytest.raises(budwood.RequestError, match="only once"):
        model.prepare("a<FILL_ME>b<FILL_ME>c")


def test_suppressed_end_tokens(tiny, tmp_path):
    folder = tiny.copy(tiny.base(), tmp_path / "model")
    prompt = [1, 50, 60]
    [first, *_] = oracle.generate(oracle.reference(folder), prompt, max_new_tokens=1)[0]
    config = {"eos_token_id": [EOS, first], "suppress_tokens": [first, 9999], "max_length": 4}
    (folder / "generation_config.json").write_text(json.dumps(config))
    with budwood.load(folder, quantize="none") as model:
        ours = model.generate(prompt, max_new_tokens=6).token_ids
        assert model.prepare(prompt).settings.max_new_tokens == 1021
    assert first not in ours and [ours] == oracle.generate(oracle.reference(folder), prompt, max_new_tokens=6)


@given(limit=st.integers(1, 900), as_chat=st.booleans())
def test_the_end_of_a_very_long_text_gets_the_ids_that_it_has_in_the_whole(model, limit, as_chat):
    text = PROSE[:9000]
    given = chat(text) if as_chat else text
    whole = model.prepare(given, truncate=limit).prompt
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("budwood.text.slices.LONG_TEXT", 1000)
        patch.setattr("budwood.text.slices.SLICE_CHARACTERS", 500)
        assert model.prepare(given, truncate=limit).prompt == whole
        with pytest.raises(budwood.RequestError, match="characters"):
            model.prepare(given)
