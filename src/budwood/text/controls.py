"""Tells a tokenizer's control tokens from the markers that a fine-tune added for its task, such as `<|SPAM|>`.

A control token structures a prompt: typed into a message it stays text, and a reply leaves it out. A marker is text.
"""

import re

from tokenizers import Tokenizer

from budwood.checkpoints.description import Description

READABLE = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # they structure a reply, and no more
_BARRED = re.compile(r"<[|｜](?P<name>.*)[|｜]>")
# A merged model does not say which tokens its training added. These are the names that bases come with.
_NAMES_OF_BASES = re.compile(
    r"""
    (reserved|unused|placeholder|place_holder|dummy|extra|rsvd).* | /?(fim|im|tool|tools|python|vision|tts)_.*
    | (image|img|video|audio|box|quad|object_ref)(_(start|end|pad|split|sep|bos|eos|thumbnail|row_.*))?
    | (begin|start|end)_?of_?(text|sentence|turn|role|prompt|plugin|cite) | (start|end)_header_id | eo[stm](_id)? | bos
    | /?(system|user|assistant|tool|observation) | start | end | message | channel | call | return | constrain
    | (pad|eos|bos|mask)(_token)? | _pad_ | finetune_right_pad_id | step_id | repo_name | file_sep(arator)?
    """,
    re.VERBOSE | re.IGNORECASE,
)


def find_controls(tokenizer: Tokenizer, description: Description, base: Tokenizer | None) -> dict[int, str]:
    """Their texts by id. `base` is the base model's tokenizer, where this one is an adapter's."""
    templates = "".join(description.chat_templates.values())

    def is_control(text: str, is_special: bool) -> bool:
        if text in READABLE:
            return False
        barred = _BARRED.fullmatch(text)
        if text in description.special_tokens.values() or text in templates:
            if is_special:
                return True
            if barred and not (base and base.token_to_id(text) is None):
                return True
        if base and base.token_to_id(text) is None:
            return False
        if tokenizer.model.token_to_id(text) is not None:  # it was there when the vocabulary was trained
            return is_special or barred is not None
        return barred is not None and _NAMES_OF_BASES.fullmatch(barred["name"].replace("▁", "_")) is not None

    added = tokenizer.get_added_tokens_decoder()
    return {token: entry.content for token, entry in added.items() if is_control(entry.content, entry.special)}
