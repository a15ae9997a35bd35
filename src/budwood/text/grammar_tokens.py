"""A tokenizer as llguidance needs it.

Where only one text can follow, llguidance tokenises that text. If it spelt a control token, it would get the real one.
So here control tokens have names that nobody can type, and grammars give them by their ids.
"""

import json
import re
import secrets
from typing import Any

from llguidance import LLTokenizer

from budwood.text.codec import Codec

MADE_UP_END = "<|the grammar's end|>"
PLAIN_ENTRY = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)  # of an added token
# In Lark: a comment, a string, a pattern, or a token's name. Closing marks are optional, so no text is scanned twice.
_LARK_PIECE = re.compile(r"""(?:#|//).*|"(?:\\.|[^"\\])*"?|/(?:\\.|[^/\\])*/?|<[^<>\s]+>""")


def with_control_ids(lark: str, codec: Codec) -> str:
    by_name = {name: f"<[{token}]>" for token, name in codec.controls.items()}
    return _LARK_PIECE.sub(lambda piece: by_name.get(piece[0], piece[0]), lark)


def matching_tokenizer(codec: Codec) -> LLTokenizer:
    """llguidance misreads added tokens of the form `<...>` or beyond ASCII, so those become ordinary ones.

    Its end token is a made-up id, since each request has end tokens of its own.
    """
    definition = json.loads(codec.definition)
    vocabulary = definition["model"]["vocab"]
    made_up_id = max([codec.size - 1, *codec.added]) + 1
    made_up: dict[str, Any] = {**PLAIN_ENTRY, "id": made_up_id, "content": MADE_UP_END}
    kept = []
    for entry in (*definition["added_tokens"], made_up):
        is_text = entry["id"] not in codec.controls and entry is not made_up
        can_move = isinstance(vocabulary, dict)  # a Unigram model's is a list
        if can_move and codec.tokenizer.model.token_to_id(entry["content"]) is None:
            name = codec.as_vocabulary_entry(entry["content"]) if is_text else entry["content"]
            vocabulary.setdefault(name, entry["id"])  # all of them, or those left would get other ids
        is_misread = entry["content"].startswith("<") or not entry["content"].isascii()
        if not (can_move and is_text and is_misread):
            kept.append(entry | {"special": not is_text})
    definition["added_tokens"] = kept
    _rename_controls(definition)
    return LLTokenizer(json.dumps(definition), eos_token=made_up_id)


def _rename_controls(definition: dict[str, Any]) -> None:
    secret = secrets.token_hex(8)
    names: dict[str, str] = {}  # by the old ones
    for entry in definition["added_tokens"]:
        if entry["special"]:
            entry["content"] = names.setdefault(entry["content"], f"<{secret}:{entry['id']}>")

    model = definition["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(name, name): token for name, token in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(name, name), score] for name, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:  # some vocabularies can also build a control token from its pieces
        model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))]
