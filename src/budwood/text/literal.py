"""Keeps control tokens that a user typed from becoming real ones.

`protect` puts a mark inside each, so that after a template has run, the unmarked ones are the template's own.
`encode` gives those their ids and spells the others out. Text with no mark takes the tokenizer's ordinary path.
"""

import json
import re
import secrets
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from budwood.errors import RequestError
from budwood.text.codec import Codec

PRIVATE_USE = range(0xE000, 0xF900)
_MARK = "".join(chr(secrets.choice(PRIVATE_USE)) for _ in range(5))
_MARKS = re.compile(f"{_MARK}|{re.escape(json.dumps(_MARK)[1:-1])}")  # a template may escape it as JSON
SEARCHED_CHARACTERS = 3  # of each control token. A pattern of whole ones is slow, and holds the GIL.

GAP = "<FILL_ME>"  # CodeLlama's: it stands for the text that the model is to write
GAP_TOKENS = ("▁<PRE>", "▁<SUF>", "▁<MID>")  # before the prefix, before the suffix, and after it


def unmarked(text: str) -> str:
    return _MARKS.sub("", text)


class _Speller(NamedTuple):
    """A copy of the tokenizer that spells special tokens out, and has a stand-in for each."""

    tokenizer: Tokenizer
    special_tokens: re.Pattern[str]
    real_ids: dict[int, int]  # by their stand-ins' ids


class Literal:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._gap_ids = [codec.tokenizer.token_to_id(text) for text in GAP_TOKENS]
        self._fills_gaps = None not in self._gap_ids
        texts = [*codec.controls.values(), *([GAP] if self._fills_gaps else [])]
        self._controls = {text.lower() for text in texts}  # a template may change the case
        self._lengths = {len(text) for text in self._controls}
        self._beginnings = {text[:end] for text in self._controls for end in range(1, len(text))}
        searched = "|".join({re.escape(text[:SEARCHED_CHARACTERS]) for text in self._controls})
        self._possible_start = re.compile(f"(?={searched or '(?!)'})(?s:.)", re.IGNORECASE)

    def protect(self, value: Any) -> Any:
        """Mark the strings within a JSON value."""
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item) for item in value]
        if isinstance(value, str):
            return self._mark_end(self._possible_start.sub(self._mark_control, value))
        return value

    def _mark_control(self, first_character: re.Match[str]) -> str:
        text, start = first_character.string, first_character.start()
        if any(text[start : start + length].lower() in self._controls for length in self._lengths):
            return first_character[0] + _MARK
        return first_character[0]

    def _mark_end(self, text: str) -> str:
        """If it ends with the beginning of a control token, which what the template puts next could complete."""
        end = len(text.rstrip())
        for start in reversed(range(max(0, end - max(self._lengths, default=0)), end)):
            if text[start:end].lower() in self._beginnings:
                return text[: start + 1] + _MARK + text[start + 1 :]
        return text

    def encode_prompt(self, text: str) -> list[int]:
        """Raw text or a recipe's, with what the tokenizer puts around it."""
        if not self._fills_gaps or GAP not in text:
            return self._codec.framed(self.encode(text))
        prefix, _, suffix = text.partition(GAP)
        if GAP in suffix:
            raise RequestError(f"A prompt may hold {GAP} only once.", "inputs")
        if not suffix:
            return self._codec.framed(self.encode(prefix))
        before, between, after = self._gap_ids
        return self._codec.framed([before, *self.encode(f" {prefix}"), between, *self.encode(suffix), after])

    def encode(self, text: str) -> list[int]:
        codec = self._codec
        if not _MARKS.search(text) and not (self._fills_gaps and GAP in text):
            return codec.encode(text)
        speller = self._speller
        text = unmarked(speller.special_tokens.sub(lambda found: self._stand_in(found[0]), text))
        ids: list[int] = []
        for token in codec.encode(text, speller.tokenizer):
            if token in codec.controls:  # some vocabularies hold them as ordinary pieces too
                ids += [piece for character in codec.controls[token] for piece in codec.encode(character)]
            else:
                ids.append(speller.real_ids.get(token, token))
        return ids

    def _stand_in(self, special_token: str) -> str:
        return f"{_MARK[::-1]}{self._codec.tokenizer.token_to_id(special_token)};"

    @cached_property
    def _speller(self) -> _Speller:
        codec = self._codec
        special = {
            token: entry
            for token, entry in codec.added.items()
            if (entry.special or token in codec.controls) and entry.content != GAP
        }
        tokenizer = Tokenizer.from_str(codec.tokenizer.to_str())
        tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in codec.controls.values()])
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                AddedToken(self._stand_in(one.content), lstrip=one.lstrip, rstrip=one.rstrip, normalized=one.normalized)
                for one in special.values()
            ]
        )
        longest_first = sorted((entry.content for entry in special.values()), key=len, reverse=True)
        real_ids = {tokenizer.token_to_id(self._stand_in(entry.content)): token for token, entry in special.items()}
        return _Speller(tokenizer, re.compile("|".join(map(re.escape, longest_first))), real_ids)
