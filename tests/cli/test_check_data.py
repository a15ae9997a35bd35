"""How `check` reads examples, and which quantisation it trusts."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.layouts import LAYOUTS, TOOLS, assistant, call, user
from support.real import PROSE

import budwood
from budwood.checkup import checks, quantisations
from budwood.checkup.examples import Choices, Examples
from budwood.data.reader import Reader
from budwood.evaluation.references import encode_reference
from budwood.text.language import Language


def scored_text(model, row):
    main = model.adapters.main
    [(token_ids, prompt_tokens)] = Examples(Reader([row]), main).encode(model, main)
    return main.codec.decode(token_ids[prompt_tokens:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_answer_is_what_is_scored(model, layout):
    assert scored_text(model, LAYOUTS[layout]("Name the capital.\n\nPeru", "Lima")) == "Lima"


def test_a_tool_call_is_scored(model):
    row = {"messages": [user("Lima?"), call(city="Lima")], "tools": TOOLS}
    assert '"arguments": {"city": "Lima"}' in scored_text(model, row)


def test_only_a_clear_choice_counts_as_changed():
    finest = Choices.of(np.array([[3.0, 0, 0], [0.1, 0, -1]]))
    assert not quantisations._has_changed(finest, Choices.of(np.array([[1.0, 0, 0], [0, 1, 0]])))
    assert quantisations._has_changed(finest, Choices.of(np.array([[0, 0, 1.0], [1, 0, 0]])))


def test_a_format_that_changes_answers_is_not_chosen_whatever_its_loss(tiny, monkeypatch):
    monkeypatch.setattr(quantisations, "AS_GOOD", math.inf)
    rows = [{"prompt": PROSE[start : start + 60], "completion": "the type"} for start in range(0, 1200, 60)]
    report = checks.check(lambda kind: budwood.load(tiny.adapter("plain"), quantize=kind, threads=1), Reader(rows))
    changed = {kind: row.changed_answers for kind, row in report.quantisations.items()}
    assert changed["nf4"] > changed["int8"] == 0
    assert report.recommended == ("int8" if changed["int4"] else "int4")  # its calibration differs by processor


def test_a_template_that_opens_a_thought_only_in_prompts(model):
    row = {"prompt": "a", "completion": "Hm.</think>b", "chat_template_kwargs": {"think": True}}
    assert scored_text(model, row) == "Hm.</think>b"


def test_a_token_that_spans_the_prompts_end_is_split(model):
    main = model.adapters.main
    source = "{{ messages[0].content }}<|im_start|> th{% if messages[1] %}e value {{ messages[1].content }}{% endif %}"
    language = Language(main.language.description._replace(chat_templates={"default": source}), base=None)
    finetune = replace(main, language=language)
    request = model.prepare([user("a")], adapter=finetune)
    assert main.codec.decode(encode_reference(model, request, assistant("b"), {})) == "e value b"


def test_spliced_prompts_keep_their_frame():
    assert quantisations._splice([1, 2, 10, 11, 12, 13, 3], [1, 2, 20, 21, 3]) == [1, 2, 10, 11, 21, 3]
