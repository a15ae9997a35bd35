"""The automaton behind stops and bans, against the plain way to find words."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import budwood
from budwood.text.words import Words


@settings(max_examples=300)
@given(words=st.lists(st.text("abé", min_size=1, max_size=5), min_size=1, max_size=6), text=st.text("abé", max_size=30))
def test_states_know_the_longest_beginning_and_the_longest_word(words, text):
    automaton, spelt = Words(words, "stop"), [word.encode() for word in words]
    state, seen = automaton.start, b""
    for byte in text.encode():
        state, seen = automaton.after(state, byte), seen + bytes([byte])
        ends = [seen[start:] for start in range(len(seen) + 1)]
        assert state.length == max(len(end) for end in ends if any(word.startswith(end) for word in spelt))
        assert state.matched_bytes == max(len(end) * (end in spelt) for end in ends)


@given(
    words=st.lists(st.text("the ", min_size=1, max_size=5), min_size=1, max_size=5), prompt=st.text("the ", min_size=1)
)
def test_exactly_the_tokens_that_would_complete_a_word_are_banned(model, words, prompt):
    request = model.prepare(prompt[-50:], bad_words=words)
    scores = model.logits([1])[0]
    request.task.constraints[0].restrict(scores)
    for token, score in enumerate(scores):
        text = prompt[-50:].encode() + model.adapters.main.codec.token_bytes(token)
        assert (score < -1e30) == any(
            word.encode() in text[max(0, len(prompt[-50:]) - len(word) + 1) :] for word in words
        )


def test_words_that_overlap_without_end_are_refused(model):
    text = "".join(f"{number:03}," for number in range(110))
    with pytest.raises(budwood.RequestError, match="bad_words overlap too much"):
        model.prepare(text, bad_words=[f"{text[start:]}!" for start in range(len(text))])
