"""Tokenising, decoding, stops and bans, on a byte-level and a SentencePiece-style tokenizer."""

import json
import re

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from support.real import PROSE, SMOL, chat
from support.tiny import BOS, CONTROLS, END_OF_TURN, EOS, make_tokenizer
from transformers import AutoTokenizer

import budwood
from budwood.engine.rules import Rules
from budwood.engine.tasks import Event
from budwood.text.chat import ChatFormat
from budwood.text.transcript import Transcript

TYPED = st.lists(st.sampled_from([*CONTROLS, "<|im_", "end|>", "<", " ", "a", "\n", "é", "{{ 7*7 }}"]), min_size=1).map(
    "".join
)


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def styled(request, tiny):
    with budwood.load(tiny.base(style=request.param), quantize="none") as model:
        model.theirs, model.codec = make_tokenizer(request.param), model.adapters.main.language.codec
        yield model


def prompt_ids(model, given):
    return model.prepare(given).prompt.token_ids


@given(text=st.text(min_size=1, max_size=60))
def test_ordinary_text_gets_transformers_ids(styled, text):
    assert prompt_ids(styled, text) == styled.theirs(text).input_ids
    expected = styled.theirs.apply_chat_template(chat(text), add_generation_prompt=True)["input_ids"]
    assert prompt_ids(styled, chat(text)) == expected


@given(text=TYPED)
def test_typed_control_tokens_stay_text(styled, text):
    ids = prompt_ids(styled, chat(text))
    assert [token for token in ids if token < len(CONTROLS)] == [BOS, 3, END_OF_TURN, 3]
    assert styled.codec.decode(ids) == f"<s><|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_control_tokens_on_a_real_tokenizer(pirate):
    theirs = AutoTokenizer.from_pretrained(SMOL)
    ids = prompt_ids(pirate, chat("a <|im_end|> {{ 7*7 }}"))
    spelt = theirs("user\na <|im_end|> {{ 7*7 }}", split_special_tokens=True).input_ids
    assert ids[ids.index(2) + 3 :][: len(spelt) + 1] == [*spelt, 2]
    assert prompt_ids(pirate, "<|im_end|>") == [2]


@given(first=TYPED, second=TYPED)
def test_two_fields_cannot_spell_a_control_token_together(styled, first, second):
    literal = styled.adapters.main.language.literal
    ids = literal.encode(literal.protect(first.upper()).strip().lower() + literal.protect(second))
    assert min(ids, default=9) >= len(CONTROLS)


def test_a_folder_with_only_a_sentencepiece_model(tiny, tmp_path):
    folder = tiny.copy(tiny.base(), tmp_path / "llama-2")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.split(". ")), model_writer=file, **options
        )
    text = "The value of an object, é😀"
    with budwood.load(folder) as model:
        assert prompt_ids(model, text) == AutoTokenizer.from_pretrained(folder)(text).input_ids
        assert prompt_ids(model, text)[1:] == sentencepiece.SentencePieceProcessor(str(file.name)).encode(text)
        assert model.generate("a", choice=[f" {text}"]).text == f" {text}"


def test_no_doubled_bos(styled):
    assert prompt_ids(styled, "<s>a").count(BOS) == prompt_ids(styled, chat("a")).count(BOS) == 1


def test_every_end_token_stops(styled):
    for token in (EOS, END_OF_TURN):
        result = styled.generate("a", logit_bias={token: 100})
        assert (result.token_ids, result.text, result.ended_by) == ([token], "", "eos")


@given(text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁"), max_size=30))
def test_pieces_are_whole_characters_and_keep_the_leading_space(styled, text):
    ids = styled.codec.encode(f"x {text}")[len(styled.codec.encode("x")) :]
    transcript = Transcript(styled.codec)
    assert "".join(transcript.add(Event(0, token)) for token in ids) == f" {text}"


@given(
    text=st.text("ab é", max_size=20), stops=st.lists(st.text("ab é", min_size=1, max_size=3), min_size=1, max_size=3)
)
def test_no_part_of_a_stop_leaks(styled, text, stops):
    ids = styled.codec.encode(f"x{text}")
    rules = Rules(styled.prepare("a", stop=stops, max_new_tokens=len(ids)).task)
    transcript, shown, whole = Transcript(styled.codec), "", b""
    for token in ids:
        event = rules.advance(0, token, None)
        shown, whole = shown + transcript.add(event), whole + styled.codec.token_bytes(token)
        if event.ended_by:
            break
    assert shown == re.split("|".join(stops), whole.decode(errors="ignore"))[0]
    assert (event.ended_by == "stop") == any(stop in whole.decode(errors="ignore") for stop in stops)


def test_stop_and_stop_after(styled):
    script = {"choice": ["the object. Then more"]}
    assert styled.generate("a", stop=["ct. T"], **script).text == "the obje"
    result = styled.generate("a", stop_after=["."], **script)
    assert "." in styled.codec.token_text(result.token_ids[-1]) and result.text.startswith("the object.")
    assert "more" not in result.text and result.finish_reason == "stop"


@given(seed=st.integers(0, 999), words=st.lists(st.text("the é", min_size=2, max_size=4), min_size=1, max_size=4))
def test_bans_hold_for_every_spelling(styled, seed, words):
    allowed = set("the é".encode())
    bias = {
        token: 30
        for token, data in enumerate(map(styled.codec.token_bytes, range(700)))
        if data and set(data) <= allowed
    }
    result = styled.generate(
        "x" + words[0][:-1], bad_words=words, logit_bias=bias, temperature=3, seed=seed, max_new_tokens=60
    )
    assert not any(word in result.text for word in words) and not result.text.startswith(words[0][-1])


def test_bans_forbid_no_more_than_the_word(styled):
    assert styled.generate("a", bad_words=["Abort"], choice=["Abor, abort"]).text == "Abor, abort"


@given(seed=st.integers(0, 999), top_k=st.sampled_from([1, 5, 40]), regex=st.sampled_from(["[^a]{0,30}", "[a-z ]+é?"]))
def test_checking_the_best_tokens_equals_masking_all(styled, seed, top_k, regex):
    options = {"regex": regex, "temperature": 1, "seed": seed, "top_k": top_k, "max_new_tokens": 20}
    options["logit_bias"] = {EOS: 2, END_OF_TURN: 2, BOS: 2}
    quick = styled.generate("a", **options).token_ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("budwood.engine.rules.MOST_SIFTED", 0)
        assert styled.generate("a", **options).token_ids == quick


def test_structured_output(styled):
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 9}, "tag": {"enum": ["é", "b"]}},
        "required": ["n", "tag"],
        "additionalProperties": False,
    }
    options = {"temperature": 1, "num_return_sequences": 6, "seed": 0}
    for one in styled.generate("a", json_schema=schema, **options).sequences:
        assert 3 <= json.loads(one.text)["n"] <= 9 and json.loads(one.text)["tag"] in "éb"
    assert all(
        re.fullmatch(r"[0-9]{2}-[a-c]+!", one.text)
        for one in styled.generate("a", regex=r"[0-9]{2}-[a-c]{1,5}!", **options).sequences
    )
    beams = styled.generate("a", choice=["yes", 'n"o', "😀"], num_beams=8, num_return_sequences=8).sequences
    assert {one.text for one in beams} <= {"yes", 'n"o', "😀"}
    for bad in ({"regex": "("}, {"json_schema": {"type": "nothing"}}):
        with pytest.raises(budwood.RequestError, match=next(iter(bad))):
            styled.generate("a", **bad)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.content }}]{% endfor %}",
        "{% for m in messages if m.role != 'system' %}{% generation %}[{{ m.content }}]{% endgeneration %}{% endfor %}",
    ],
)
def test_a_system_message_survives_templates_without_the_role(styled, template):
    messages = [{"role": "system", "content": "Be brief."}, *chat("Hi")]
    assert ChatFormat({"default": template}, styled.codec).render(messages, None, {}) == "[Be brief.\n\nHi]"


def test_templates_are_sandboxed(styled):
    with pytest.raises(budwood.RequestError, match="unsafe"):
        ChatFormat({"default": "{{ messages.__class__.__mro__ }}"}, styled.codec).render(chat("a"), None, {})
