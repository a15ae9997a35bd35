"""An input to the token ids that a classifier or an embedding model reads. Nothing will continue them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from budwood.errors import RequestError
from budwood.prefixes import shared_length
from budwood.recipes.inputs import EMPTY, Conversation, Input, TokenIds, read_input
from budwood.recipes.prompts import Framing, Prompt, Prompter, Rendered
from budwood.recipes.recipe import Recipe
from budwood.text.language import Language
from budwood.text.messages import Message
from budwood.text.slices import LONG_TEXT, Encode, count_tokens, cut

OTHER_TEXT = "\N{SNOWMAN}"  # put in a message's place, to see what a template ends with


class Reading(NamedTuple):
    """What a model and a request say about such prompts."""

    prefix: str = ""  # goes before a text, or is a chat's system message
    texts_are_chats: bool = False
    keeps_start: bool = False  # of a prompt that is too long, which is otherwise the recipe's concern


class WholePrompter(Prompter):
    def __init__(self, recipe: Recipe, language: Language, framing: Framing, reading: Reading) -> None:
        variables = {"add_generation_prompt": False, **framing.derived_variables}
        super().__init__(recipe, language, replace(framing, derived_variables=variables))
        self._reading = reading

    def build(self, given: Any, limit: int) -> Prompt:
        if not self._reading.keeps_start:
            return super().build(given, limit)
        read = read_input(given, self._recipe, self._framing.raw)
        return self._keep_start(read, self._render(read), limit)

    def prefix_tokens(self) -> int:
        """How many of a text's first ids are the prefix's, as sentence-transformers counts them."""
        codec = self._language.codec
        ids = codec.framed(codec.encode(self._reading.prefix), is_whole=True) if self._reading.prefix else []
        return len(ids) - 1 if ids and ids[-1] in codec.controls else len(ids)

    def _render(self, read: Input) -> Rendered:
        if isinstance(read, str) and self._reading.texts_are_chats and not self._framing.raw:
            read = Conversation([{"role": "user", "content": read}], [read])
        rendered = super()._render(read)
        if not self._reading.prefix or rendered.messages:
            return rendered
        if isinstance(read, TokenIds):
            raise RequestError("Token ids cannot take this model's prompt. Send text, or set raw.", "inputs")
        text = self._language.literal.protect(rendered.text) if isinstance(read, str) else rendered.text
        return Rendered(self._reading.prefix + text)

    def _render_chat(self, messages: list[Message], values: Mapping[str, Any]) -> Rendered:
        opening = [{"role": "system", "content": self._reading.prefix}] if self._reading.prefix else []
        return super()._render_chat([*opening, *messages], values)

    def _encoder(self, rendered: Rendered) -> Encode:
        encode = self._language.literal.encode
        return encode if rendered.messages else lambda text: self._language.codec.framed(encode(text), is_whole=True)

    def _keep_start(self, read: Input, rendered: Rendered, limit: int) -> Prompt:
        """What the tokenizer or the template puts at the end stays, since that is where such models pool."""
        encode = self._language.literal.encode
        slices = cut(rendered.text) if len(rendered.text) > LONG_TEXT else [rendered.text]
        needed = tokens = 0
        while needed < len(slices) - 1 and tokens <= limit + 2 * needed:
            tokens += len(encode(slices[needed]))
            needed += 1
        *middle, last = slices[needed:]
        text = "".join([*slices[:needed], last])
        ids = read.ids if isinstance(read, TokenIds) else self._encoder(rendered)(text)
        if not ids:
            raise RequestError(EMPTY, "inputs")
        prompt = self._prompt(read, rendered, ids)
        if len(ids) <= limit:
            return prompt
        closing = min(limit - 1, self._closing_tokens(read, rendered, ids))
        kept = ids[: limit - closing] + ids[len(ids) - closing :]
        trimmed_tokens = len(ids) + count_tokens(middle, encode) - limit
        return replace(prompt, text=self._language.codec.decode(kept), token_ids=kept, trimmed_tokens=trimmed_tokens)

    def _closing_tokens(self, read: Input, rendered: Rendered, ids: list[int]) -> int:
        if not rendered.messages:
            return 0 if isinstance(read, TokenIds) else len(self._language.codec.whole_closing)
        others = [message | {"content": OTHER_TEXT} for message in rendered.messages]
        other_text = self._language.chat.render(others, None, self._variables)
        return shared_length(ids[::-1], self._language.literal.encode(other_text)[::-1])
