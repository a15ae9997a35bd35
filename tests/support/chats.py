"""A tiny model that knows every family's control tokens, under any chat template, and that says what it is told."""

import re
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from tokenizers import AddedToken

from budwood.engine.penalties import Penalties
from budwood.text.language import Language
from support.real import SHARED
from support.tiny import VOCABULARY, make_tokenizer

SPECIAL = """
<|start|> <|end|> <|message|> <|channel|> <|call|> <|return|> <|constrain|>
<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|tool> <tool|> <|"|>
[INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]
<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|> <start_of_turn> <end_of_turn>
<|start_of_role|> <|end_of_role|> <|end_of_text|> <|tool_call_start|> <|tool_call_end|> <|user|> <|assistant|>
<｜end▁of▁sentence｜>
""".split()  # noqa: SIM905
ORDINARY = """
<think> </think> <tool_call> </tool_call> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|> <｜User｜> <｜Assistant｜>
<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>
""".split()  # noqa: SIM905
REAL_TEMPLATES = {path.stem: path.read_text() for path in sorted((SHARED / "templates").glob("*.jinja"))}


def chat_base(tiny):
    size = VOCABULARY + len(SPECIAL) + len(ORDINARY)
    folder = tiny.base(vocab_size=size, max_position_embeddings=8192)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in SPECIAL], special_tokens=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ORDINARY])
    tokenizer.save_pretrained(folder)
    return folder


def with_template(model, source, response_template=None):
    main = model.adapters.main
    templates = {"chat_templates": {"default": source}, "response_template": response_template}
    return replace(main, language=Language(main.language.description._replace(**templates), None))


def spelt_out(codec, text):
    """The ids of single characters, so with no control token among them."""
    return [token for character in text for token in codec.encode(character)]


def tokens_of(codec, text):
    """Text between « and » is spelt out."""
    stretches = re.split("[«»]", text)
    return [
        t for place, one in enumerate(stretches) for t in (spelt_out(codec, one) if place % 2 else codec.encode(one))
    ]


@contextmanager
def saying(script, ending=2):
    """Every model wants these tokens next, and then to end. What is written in between does not put it off."""
    apply = Penalties.apply

    def urge(self, scores, tokens, prompt_length):
        done = 0
        for token in tokens[prompt_length:]:
            done += done < len(script) and token == script[done]
        scores[ending] += 100
        if done < len(script):
            scores[script[done]] += 200
        apply(self, scores, tokens, prompt_length)

    with patch.object(Penalties, "apply", urge), patch.object(Penalties, "change_scores", lambda *_: True):
        yield
