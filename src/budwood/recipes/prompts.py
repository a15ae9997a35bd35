"""An input to the token ids of its prompt, in the format that the fine-tune was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from budwood.errors import ContextError, RequestError
from budwood.recipes.inputs import EMPTY, Conversation, Fields, Input, TokenIds, read_input
from budwood.recipes.recipe import Recipe
from budwood.text.json_text import as_text, texts_in
from budwood.text.language import Language
from budwood.text.literal import unmarked
from budwood.text.messages import Message
from budwood.text.slices import Encode, count_tokens, split_off_end
from budwood.text.templates import RECIPE, render

MAX_CHARACTERS = 4_000_000
CHARACTERS_A_TOKEN = 4  # a first guess


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    messages: list[Message] | None = None
    trimmed_tokens: int = 0
    supplied: Sequence[Any] | None = None  # the client's texts and JSON values in it; None if all of it is the client's


@dataclass(frozen=True)
class Framing:
    """What a request says about its prompts, besides the inputs."""

    raw: bool = False
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    derived_variables: Mapping[str, Any] = field(default_factory=dict)  # more, which are not the client's text
    continues: bool = False  # the last message
    truncate: int | None = None  # the request's own rule for trimming


class Rendered(NamedTuple):
    text: str  # with typed control tokens marked
    messages: list[Message] | None = None


class _Encoded(NamedTuple):
    """Of a text that is far too long, only the end is tokenised."""

    ids: list[int]
    skipped: list[str]  # the slices before that end


class Prompter:
    """For the inputs of one request."""

    def __init__(self, recipe: Recipe, language: Language, framing: Framing) -> None:
        self._recipe = recipe
        self._rules = recipe.prompt
        self._language = language
        self._framing = framing
        self._tools = language.literal.protect(framing.tools)
        self._variables = language.literal.protect({**framing.derived_variables, **framing.variables})

    def build(self, given: Any, limit: int) -> Prompt:
        """At most `limit` tokens, by the request's rule for trimming or else the recipe's."""
        read = read_input(given, self._recipe, self._framing.raw)
        rendered = self._render(read)
        if self._framing.truncate is not None or self._rules.trim == "keep-end":
            prompt = self._keep_end(read, rendered, min(self._framing.truncate or limit, limit))
        else:
            prompt = self._keep_whole(read, rendered, limit)
        if not prompt.token_ids or not prompt.text:
            raise RequestError(EMPTY, "inputs")
        return prompt

    def count_tokens(self, given: Any, limit: int) -> int:
        """However many there are. A text with far more than `limit` is counted in slices."""
        read = read_input(given, self._recipe, self._framing.raw)
        return self._token_count(self._encode(read, self._render(read), limit))

    def _render(self, read: Input) -> Rendered:
        if isinstance(read, TokenIds):
            return Rendered(self._language.codec.decode(read.ids) or " ")
        if sum(map(len, texts_in(read if isinstance(read, str) else read.supplied))) > MAX_CHARACTERS:
            raise ContextError(f"An input may have at most {MAX_CHARACTERS} characters.", "inputs")
        if isinstance(read, str):
            return Rendered(read)

        protect = self._language.literal.protect
        values = {name: self._language.codec.special_tokens.get(name, "") for name in ("bos_token", "eos_token")}
        if isinstance(read, Conversation):
            values |= protect({name: value for name, value in self._recipe.fields.items() if value is not None})
            return self._render_chat(protect(read.messages), values)
        values |= protect(read.values)
        if self._framing.continues:
            raise RequestError("This fine-tune's prompt format has no place for a message to continue.", "messages")
        if self._rules.template is None:
            return self._render_chat(
                [{"role": "user", "content": render(RECIPE, self._rules.user or "", values)}], values
            )
        if self._tools:
            raise RequestError("This fine-tune's prompt format has no place for tools.", "tools")
        return Rendered(render(RECIPE, self._rules.template, values))

    def _render_chat(self, messages: list[Message], values: Mapping[str, Any]) -> Rendered:
        has_system = any(message["role"] == "system" for message in messages)
        if self._rules.system is not None and not self._framing.raw and not has_system:
            messages = [{"role": "system", "content": render(RECIPE, self._rules.system, values)}, *messages]
        text = self._language.chat.render(messages, self._tools, self._variables, self._framing.continues)
        return Rendered(text, [message | {"content": unmarked(message["content"])} for message in messages])

    def _encode(self, read: Input, rendered: Rendered, limit: int) -> _Encoded:
        if isinstance(read, TokenIds):
            return _Encoded(read.ids, [])
        skipped, end = split_off_end(rendered.text, limit, self._language.literal.encode)
        return _Encoded(self._encoder(rendered)(end), skipped)

    def _encoder(self, rendered: Rendered) -> Encode:
        """A chat template writes its own BOS."""
        return self._language.literal.encode if rendered.messages else self._language.literal.encode_prompt

    def _token_count(self, encoded: _Encoded) -> int:
        return len(encoded.ids) + count_tokens(encoded.skipped, self._language.literal.encode)

    def _prompt(self, read: Input, rendered: Rendered, ids: list[int]) -> Prompt:
        supplied = None
        if isinstance(read, Conversation | Fields):
            framing = [self._framing.tools, self._framing.variables] if rendered.messages else []
            supplied = [*read.supplied, *filter(None, framing)]
        return Prompt(unmarked(rendered.text), ids, rendered.messages, supplied=supplied)

    def _keep_whole(self, read: Input, rendered: Rendered, limit: int) -> Prompt:
        encoded = self._encode(read, rendered, limit)
        if len(encoded.ids) <= limit:
            return self._prompt(read, rendered, encoded.ids)
        if isinstance(read, Fields) and self._rules.trim_field and (shorter := self._shorten_field(read, limit)):
            return replace(shorter, trimmed_tokens=self._token_count(encoded) - len(shorter.token_ids))
        size = f"{len(unmarked(rendered.text))} characters" if encoded.skipped else f"{len(encoded.ids)} tokens"
        raise ContextError(f"The prompt has {size}, and there is room for {limit} tokens.", "inputs")

    def _keep_end(self, read: Input, rendered: Rendered, limit: int) -> Prompt:
        codec = self._language.codec
        encoded = self._encode(read, rendered, limit)
        prompt = self._prompt(read, rendered, encoded.ids)
        if len(encoded.ids) <= limit:
            return prompt
        first, *_ = self._encoder(rendered)(encoded.skipped[0]) if encoded.skipped else encoded.ids
        start = [first] if first == codec.bos_id and limit > 1 else []
        end = encoded.ids[len(start) - limit :]
        return replace(
            prompt, text=codec.decode(end), token_ids=start + end, trimmed_tokens=self._token_count(encoded) - limit
        )

    def _shorten_field(self, read: Fields, limit: int) -> Prompt | None:
        """Keeps as much of the field's beginning as fits, by bisection. None if the rest is too long already."""
        name = str(self._rules.trim_field)
        text = as_text(read.values[name])
        best = None
        fitting = -1  # these are lengths in characters
        too_long = min(len(text), limit * self._language.codec.longest_token)
        guess = min(CHARACTERS_A_TOKEN * limit, too_long // 2)
        while too_long - fitting > 1:
            supplied = [text[:guess] if value == read.values[name] else value for value in read.supplied]
            shorter = Fields(read.values | {name: text[:guess]}, supplied)
            rendered = self._render(shorter)
            ids = self._encode(shorter, rendered, limit).ids
            if len(ids) > limit:
                too_long = guess
            else:
                fitting = guess
                best = self._prompt(shorter, rendered, ids)
            if len(ids) == limit:
                break
            guess = min((fitting + too_long) // 2, 2 * guess + 1)
        return best
