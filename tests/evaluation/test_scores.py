"""The scores of given answers, with no model."""

import numpy as np
import pytest
import sacrebleu
from support.layouts import assistant

from budwood.api import ToolCall
from budwood.evaluation import metrics
from budwood.evaluation.answers import Answer
from budwood.evaluation.bootstrap import difference, estimate
from budwood.evaluation.cases import Attempt, Case


def observe(pairs):
    def as_answer(given):
        return given if isinstance(given, Answer) else Answer(given)

    return [
        metrics.Observation(
            Case("", "", as_answer(reference), is_label=False, has_rejected=False, is_whole_text=False),
            Attempt(as_answer(answer), False, 1, reference_logprob=-1, rejected_logprob=0, own_score=0),
            of_base=None,
        )
        for answer, reference in pairs
    ]


def scores(pairs):
    seen = observe(pairs)
    found = estimate(metrics.suitable_metrics([one.case for one in seen]), seen)
    return {name: one.value for name, one in found.items() if name != "loss"}


def test_json_is_compared_by_value():
    reference = '{"a": 1, "b": [true]}'
    answers = ['{"b":[true],"a":1.0}', '{"a": 1, "b": [1]}', '{"a": 1, "b": [true], "c": 2}', "no JSON"]
    assert scores((answer, reference) for answer in answers) == {"exact_match": 1 / 4, "field_match": 5 / 8}


def test_labels():
    pairs = [("Spam.", "spam"), ("spam", "spam"), ("ham", "spam"), ("ｈａｍ", "ham"), ("It is ham", "ham")]
    found = scores(pairs)
    assert list(found) == ["accuracy", "macro_f1", "exact_match"]
    assert list(found.values()) == pytest.approx([3 / 5, (4 / 5 + 2 / 4) / 2, 1 / 5])
    seen = observe(pairs)
    table = metrics.confusion_table(metrics.find_labels([one.case for one in seen]), seen)
    assert table == {"ham": {"ham": 1, "(other)": 1}, "spam": {"spam": 2, "ham": 1}}


def test_free_text_gets_sacrebleus_chrf():
    answers = ["The cat sat on a mat.", "", "Tea is a drink made of leaves."]
    references = ["The cat sat on the mat.", "Nothing was said at all here.", "Tea is brewed from dried leaves."]
    found = scores(zip(answers, references, strict=True))
    assert list(found) == ["chrf", "exact_match"]
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(answers, [references]).score / 100)


def test_tool_calls():
    lima, rome = (ToolCall("weather", {"city": city}) for city in ("Lima", "Rome"))
    spelt = '<think>Hm.</think><tool_call>{"name": "weather", "arguments": {"city": "Lima"}}</tool_call>'
    found = scores(
        [
            (Answer("", (rome, lima)), Answer("", (lima, rome))),
            (Answer("Let me see.", (lima,)), Answer.of_reference(assistant(spelt))),
            (Answer("", (rome,)), Answer("", (lima,))),
            (Answer("", (lima,)), "Hello."),
            ("Hi.", "Hello."),
        ]
    )
    assert (found["tool_calls"], found["tool_names"], found["exact_match"]) == (3 / 5, 4 / 5, 2 / 5)


def exact(rights):
    seen = observe(("a" if is_right else "b", "a") for is_right in rights)
    return estimate([metrics.EXACT_MATCH], seen)["exact_match"]


def test_intervals_are_the_binomials_and_pair_up():
    rights = np.arange(400) < 200
    assert exact(rights).interval == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.006)
    ten_more = np.arange(400) < 210
    paired = difference(metrics.EXACT_MATCH, exact(ten_more), exact(rights))
    assert (paired.could_be_chance, paired.better_rows, paired.worse_rows) == (False, 10, 0)
    assert difference(metrics.EXACT_MATCH, exact(ten_more[::-1]), exact(rights)).could_be_chance


def test_a_handful_of_rows_proves_nothing():
    assert difference(metrics.EXACT_MATCH, exact([True] * 5), exact([False] * 5)).could_be_chance
    assert not difference(metrics.EXACT_MATCH, exact([True] * 6), exact([False] * 6)).could_be_chance
