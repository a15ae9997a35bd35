"""A tokenizer: text to ids, and each id to its bytes."""

import re
from collections.abc import Iterable
from functools import cached_property

from tokenizers import Tokenizer

from budwood.checkpoints.description import Description
from budwood.errors import RequestError

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies spell each other byte with a character from U+0100 on.
_UNPRINTABLE = {0x100 + place: byte for place, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)}
READABLE = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # they structure a reply, and no more
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_CONTROL_SHAPE = re.compile(r"<[|｜].*[|｜]>")


class Codec:
    def __init__(self, description: Description, base: "Codec | None" = None) -> None:
        """`base` is the base model's, where this one is an adapter's."""
        self.definition = description.tokenizer or ""
        self.tokenizer = Tokenizer.from_str(self.definition)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.size: int = self.tokenizer.get_vocab_size()
        self.special_tokens = description.special_tokens
        self.added = self.tokenizer.get_added_tokens_decoder()
        self.bos_id, self.eos_id = (
            self.tokenizer.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None
            for name in ("bos_token", "eos_token")
        )
        templates = "".join(description.chat_templates.values())

        def is_control(token: str, special: bool) -> bool:
            if token in READABLE:
                return False
            if special and (token in self.special_tokens.values() or token in templates):
                return True
            if base and base.tokenizer.token_to_id(token) is None:  # a marker that the fine-tune added
                return False
            in_vocabulary = self.tokenizer.model.token_to_id(token) is not None
            return bool(_CONTROL_SHAPE.fullmatch(token)) or (special and in_vocabulary)

        self.controls: dict[int, str] = {
            i: t.content for i, t in self.added.items() if is_control(t.content, t.special)
        }
        self._is_byte_level = "ByteLevel" in repr(self.tokenizer.decoder)
        self._anchor = self.tokenizer.encode("a", add_special_tokens=False).ids
        self._bytes: dict[int, bytes] = dict.fromkeys(self.controls, b"")

    def encode(self, text: str, add_special_tokens: bool = False, tokenizer: Tokenizer | None = None) -> list[int]:
        check_unicode(text)
        # Only the batch call lets other threads run meanwhile.
        ids = (tokenizer or self.tokenizer).encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids[1:] if add_special_tokens and ids[:2] == [self.bos_id] * 2 else ids

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text before it. Control tokens add nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def token_text(self, token: int) -> str:
        return self.controls.get(token) or self.token_bytes(token).decode(errors="replace")

    def decode(self, tokens: Iterable[int]) -> str:
        """A whole prompt, with its control tokens."""
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False)

    @cached_property
    def all_bytes(self) -> list[bytes]:
        return [self.token_bytes(token) for token in range(self.size)]

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _spell(self, token: int) -> bytes:
        name = self.tokenizer.id_to_token(token) or ""
        if self._is_byte_level:
            return name.encode() if token in self.added else name.translate(_UNPRINTABLE).encode("latin-1", "replace")
        if match := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        return self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor)).encode()


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError("The input holds a lone surrogate, which is not Unicode text.", "inputs") from error
