"""A tokenizer: text to ids, and each id to its bytes."""

import re
from collections.abc import Iterable
from functools import cached_property

from tokenizers import Tokenizer

from budwood.checkpoints.description import Description
from budwood.errors import RequestError
from budwood.text.controls import find_controls

# Byte-level vocabularies spell these bytes as themselves, and the others with characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF_CHARACTER = {0x100 + place: byte for place, byte in enumerate(_OTHERS)}
_CHARACTER_OF_BYTE = {byte: character for character, byte in _BYTE_OF_CHARACTER.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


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
        self.controls = find_controls(self.tokenizer, description, base.tokenizer if base else None)
        self.bos_id = self.named_id("bos_token")
        self.eos_id = self.named_id("eos_token")
        self.is_byte_level = "ByteLevel" in repr(self.tokenizer.decoder)

        sample = self.tokenizer.encode("a")
        is_text = [not special for special in sample.special_tokens_mask]
        self._anchor = self.tokenizer.encode("a", add_special_tokens=False).ids
        self._opening: list[int] = sample.ids[: is_text.index(True)]
        self.whole_closing: list[int] = sample.ids[len(self._opening) + sum(is_text) :]
        # A tokenizer saved for training may add EOS, which would tell the model that the text is over.
        self.closing = [token for token in self.whole_closing if token != self.eos_id]
        self._bytes: dict[int, bytes] = dict.fromkeys(self.controls, b"")

    def named_id(self, name: str) -> int | None:
        return self.tokenizer.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None

    def has_tokens_of(self, other: "Codec") -> bool:
        """Whether every id stands for the same text in both."""
        return self is other or self._vocabulary_hash == other._vocabulary_hash

    @cached_property
    def _vocabulary_hash(self) -> int:
        return hash(frozenset(self.tokenizer.get_vocab().items()))

    def encode(self, text: str, tokenizer: Tokenizer | None = None) -> list[int]:
        check_unicode(text)
        # Only the batch call lets other threads run meanwhile.
        return (tokenizer or self.tokenizer).encode_batch_fast([text], add_special_tokens=False)[0].ids

    def framed(self, ids: list[int], is_whole: bool = False) -> list[int]:
        """With what the tokenizer puts around a raw prompt, such as BOS, which is never doubled.

        Only a whole text, which nothing will continue, gets the tokenizer's EOS.
        """
        has_bos = self._opening == ids[:1] == [self.bos_id]
        return [*([] if has_bos else self._opening), *ids, *(self.whole_closing if is_whole else self.closing)]

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text before it. Control tokens add nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def shown_bytes(self, token: int) -> bytes:
        """The same, with control tokens written out."""
        return self.controls[token].encode() if token in self.controls else self.token_bytes(token)

    def token_text(self, token: int) -> str:
        return self.shown_bytes(token).decode(errors="replace")

    def decode(self, tokens: Iterable[int]) -> str:
        """A whole prompt, with its control tokens."""
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False)

    def as_vocabulary_entry(self, text: str) -> str:
        """How an ordinary token with this text would stand in the vocabulary."""
        return text.encode().decode("latin-1").translate(_CHARACTER_OF_BYTE) if self.is_byte_level else text

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _spell(self, token: int) -> bytes:
        name = self.tokenizer.id_to_token(token) or ""
        if self.is_byte_level and token in self.added:
            return name.encode()
        if self.is_byte_level:
            return name.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")
        if match := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        # Alone, a token would lose its leading space.
        return self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor)).encode()


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError("The input holds a lone surrogate, which is not Unicode text.", "inputs") from error
