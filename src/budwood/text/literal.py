"""Keeps control tokens that a user typed from becoming real ones.

`protect` puts a mark inside each, so that after a template has run, the unmarked ones are the template's own.
`encode` gives those their ids and spells the others out. Text with no mark takes the tokenizer's ordinary path.
"""

import json
import re
import secrets
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from budwood.text.codec import Codec

_MARK = "".join(chr(0xE000 + secrets.randbelow(0x1900)) for _ in range(5))  # private-use characters
_MARKS = re.compile(f"{_MARK}|{re.escape(json.dumps(_MARK)[1:-1])}")


def unmarked(text: str) -> str:
    return _MARKS.sub("", text)


class Literal:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        controls = {text.lower() for text in codec.controls.values()}  # a template may change the case
        self._controls = re.compile(f"(?={'|'.join(map(re.escape, controls)) or '(?!)'})(?s:.)", re.IGNORECASE)
        self._beginnings = {text[:end] for text in controls for end in range(1, len(text))}
        self._longest = max(map(len, controls), default=0)

    def protect(self, value: Any) -> Any:
        """Mark the strings within a JSON value."""
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item) for item in value]
        if not isinstance(value, str):
            return value
        value = self._controls.sub(rf"\g<0>{_MARK}", value)
        end = len(value.rstrip())
        for start in reversed(range(max(0, end - self._longest), end)):
            if value[start:end].lower() in self._beginnings:  # what the template puts next could complete it
                return value[: start + 1] + _MARK + value[start + 1 :]
        return value

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        codec = self._codec
        if not _MARKS.search(text):
            return codec.encode(text, add_special_tokens)
        tokenizer, live, real_ids = self._spelling_tokenizer
        text = unmarked(live.sub(lambda found: self._stand_in(found[0]), text))
        ids: list[int] = []
        for token in codec.encode(text, False, tokenizer):
            if token in codec.controls:  # some vocabularies hold them as ordinary pieces too
                ids += [piece for character in codec.controls[token] for piece in codec.encode(character)]
            else:
                ids.append(real_ids.get(token, token))
        if add_special_tokens:
            around = codec.tokenizer.encode("a")
            start, end = (
                around.special_tokens_mask.index(0),
                len(around.ids) - around.special_tokens_mask[::-1].index(0),
            )
            ids = around.ids[:start] * (ids[:1] != [codec.bos_id]) + ids + around.ids[end:]
        return ids

    def _stand_in(self, token: str) -> str:
        return f"{_MARK[::-1]}{self._codec.tokenizer.token_to_id(token)};"

    @cached_property
    def _spelling_tokenizer(self) -> tuple[Tokenizer, re.Pattern[str], dict[Any, int]]:
        """A copy that spells special tokens out, and has a stand-in for each."""
        codec, tokenizer = self._codec, Tokenizer.from_str(self._codec.tokenizer.to_str())
        special = {i: token for i, token in codec.added.items() if token.special or i in codec.controls}
        tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in codec.controls.values()])
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                AddedToken(self._stand_in(t.content), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in special.values()
            ]
        )
        longest_first = sorted((token.content for token in special.values()), key=len, reverse=True)
        real_ids = {tokenizer.token_to_id(self._stand_in(token.content)): i for i, token in special.items()}
        return tokenizer, re.compile("|".join(map(re.escape, longest_first))), real_ids
