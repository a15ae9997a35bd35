"""A tokenizer with its chat templates, and all that is worked out from them."""

import weakref
from typing import ClassVar

import numpy as np

from budwood import cache
from budwood.checkpoints.description import Description
from budwood.errors import RequestError
from budwood.text.bans import TokenIndex
from budwood.text.chat import ChatFormat
from budwood.text.codec import Codec
from budwood.text.grammar import Compiler
from budwood.text.literal import Literal
from budwood.text.slices import split_off_end


def _content(description: Description) -> tuple[object, ...]:
    """What a `Language` is made from, beyond what its base's key covers."""
    templates = description.chat_templates, description.response_template
    return description.tokenizer, description.special_tokens, templates, description.config


class Language:
    """Adapters that carry equal copies of the files share one. Its indexes are freed with it."""

    _known: ClassVar[weakref.WeakValueDictionary[str, "Language"]] = weakref.WeakValueDictionary()

    def __init__(self, description: Description, base: "Language | None") -> None:
        self.description = description
        self.codec: Codec = Codec(description, base.codec if base else None)
        self.chat = ChatFormat(description.chat_templates, self.codec, description.response_template)
        self.literal = Literal(self.codec)
        self.grammars = Compiler(self.codec)
        self.tokens = TokenIndex(self.codec, shows_controls=False)
        self.tokens_with_controls = TokenIndex(self.codec, shows_controls=True)
        self.end_ids = self.chat.end_ids()
        if self.codec.eos_id is not None:
            self.end_ids.add(self.codec.eos_id)

    def locate_tokens(self, text: str, limit: int) -> np.ndarray:
        """[tokens, 3]: each id of a raw text, with the characters where it starts and stops."""
        skipped, end = split_off_end(text, limit, self.codec.encode)
        if skipped or len(self.codec.encode(end)) > limit:
            raise RequestError(f"The text has more than {limit} tokens.", "inputs")
        [encoding] = self.codec.tokenizer.encode_batch([text], add_special_tokens=False)
        ids = self.codec.framed(encoding.ids)
        opening = ids[: len(ids) - len(self.codec.closing) - len(encoding.ids)]
        offsets = [(0, 0)] * len(opening) + encoding.offsets + [(0, 0)] * len(self.codec.closing)
        return np.column_stack([ids, np.reshape(offsets, (-1, 2))]).astype(np.int32)

    @classmethod
    def of(cls, description: Description, base: "Language | None" = None) -> "Language":
        """What an adapter lacks comes from `base`."""
        if base:
            if not description.key:
                return base
            templates = description.chat_templates or base.description.chat_templates
            with_tokenizer = description if description.tokenizer else base.description
            response_template = description.response_template
            if templates == base.description.chat_templates:
                response_template = response_template or base.description.response_template
            description = with_tokenizer._replace(chat_templates=templates, response_template=response_template)
            if _content(description) == _content(base.description):
                return base
        key = cache.digest(_content(description), (base.description if base else description).key, base is None)
        return cls._known.get(key) or cls._known.setdefault(key, cls(description, base))
