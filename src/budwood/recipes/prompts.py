"""An input to the token ids of its prompt, in the format that the fine-tune was trained on."""

import json
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from budwood.errors import RequestError, suggestion
from budwood.recipes.recipe import Recipe
from budwood.text.chat import ChatFormat, Message, read_messages
from budwood.text.codec import Codec
from budwood.text.literal import Literal, unmarked
from budwood.text.templates import RECIPE, render

MAX_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    messages: list[Message] | None = None
    trimmed: int = 0  # tokens left out


@dataclass(frozen=True)
class Framing:
    """What a request says about its prompt, besides the input."""

    raw: bool = False
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


class TooLongError(RequestError):
    def __init__(self, size: str, limit: int) -> None:
        super().__init__(f"The prompt has {size}, and there is room for {limit} tokens.", "inputs")


class Prompter:
    def __init__(self, recipe: Recipe, codec: Codec, chat: ChatFormat, literal: Literal) -> None:
        self._recipe, self._rules, self._codec, self._chat, self._literal = recipe, recipe.prompt, codec, chat, literal
        self._is_chat = self._rules.system is not None or self._rules.user is not None
        self.formats_strings = self._is_chat or self._rules.string is not None

    def build(self, given: Any, framing: Framing, limit: int, truncate: int | None = None) -> Prompt:
        """At most `limit` tokens, by the recipe's rule for trimming. `truncate` is the request's own such rule."""
        given = self._interpret(given, framing)
        keeps_end = truncate is not None or self._rules.trim == "keep-end"
        trims_field = isinstance(given, dict) and self._rules.trim == "field" and truncate is None
        prompt = self._render(given, framing, None if keeps_end or trims_field else limit)
        if keeps_end:
            prompt = self._keep_end(prompt, min(truncate or limit, limit))
        elif trims_field and len(prompt.token_ids) > limit:
            prompt = self._shorten_field(prompt, given, partial(self._render, framing=framing), limit)
        if len(prompt.token_ids) > limit:
            raise TooLongError(f"{len(prompt.token_ids)} tokens", limit)
        if not prompt.token_ids or not prompt.text:
            raise RequestError("The prompt is empty.", "inputs")
        return prompt

    def _interpret(self, given: Any, framing: Framing) -> Any:
        """To raw text, an array of ids, a list of messages, or a dict of every field."""
        rules = self._rules
        given = given.tolist() if isinstance(given, np.ndarray) else given
        if isinstance(given, list | tuple) and all(
            type(i) is not bool and isinstance(i, numbers.Integral) for i in given
        ):
            if any(not 0 <= token < 2**31 for token in given):
                raise RequestError("A token id is negative or far too large.", "inputs")
            if not given or rules.other_values == "refuse" or framing.raw:
                return np.array(given, np.int64)
        if isinstance(given, str):
            if not given:
                raise RequestError("The prompt is empty.", "inputs")
            if framing.raw or not self.formats_strings:
                return given
            return self._fill({rules.string: given}) if rules.string else [{"role": "user", "content": given}]
        if isinstance(given, list | tuple) and all(isinstance(message, Mapping) for message in given):
            messages = read_messages(given)
            return self._from_messages(messages) if rules.messages and not framing.raw else messages
        required = {name for name, default in self._recipe.fields.items() if default is None}
        if rules.other_values == "text" and not (isinstance(given, Mapping) and required <= given.keys()):
            return self._interpret(_as_text(given), framing)
        if isinstance(given, Mapping) and self._recipe.fields:
            return self._fill(given)
        kinds = "a string, chat messages" + (", the recipe's fields" if self._recipe.fields else "")
        raise RequestError(f"An input is {kinds} or token ids, not {given!a:.60}.", "inputs")

    def _fill(self, given: Mapping[str, Any]) -> dict[str, Any]:
        known = self._recipe.fields
        for name in given.keys() - known.keys() if self._rules.other_values == "refuse" else ():
            hint = suggestion(str(name), known) or f" It has {', '.join(known)}."
            raise RequestError(f"The recipe has no field {name!a:.60}.{hint}", "inputs")
        fields = {name: default if given.get(name) is None else given[name] for name, default in known.items()}
        if missing := [name for name, value in fields.items() if value is None]:
            raise RequestError(f"The recipe needs the field {missing[0]!r}.", missing[0])
        return fields

    def _from_messages(self, messages: list[Message]) -> dict[str, Any]:
        places, roles = self._rules.messages, [message["role"] for message in messages]
        if len(set(roles)) < len(roles) or not places.keys() >= set(roles):
            allowed = " and ".join(f"one {role} message" for role in places)
            raise RequestError(f"This fine-tune's prompt format has room for {allowed}, and no more.", "messages")
        fields: dict[str, str] = {}
        for message in messages:
            name = places[message["role"]]
            fields[name] = "\n\n".join(filter(None, (fields.get(name), message["content"])))
        return self._fill(fields)

    def _render(self, given: Any, framing: Framing, limit: int | None = None) -> Prompt:
        codec, rules, protect = self._codec, self._rules, self._literal.protect
        if isinstance(given, np.ndarray):
            return Prompt(codec.decode(given.tolist()) or " ", given.tolist())
        if _characters(given) > MAX_CHARACTERS:
            raise RequestError(f"An input may have at most {MAX_CHARACTERS} characters.", "inputs")
        text, messages = given, None
        if not isinstance(given, str):
            is_fields = isinstance(given, dict)
            values = {name: codec.special_tokens.get(name, "") for name in ("bos_token", "eos_token")}
            values |= protect(given if is_fields else {k: v for k, v in self._recipe.fields.items() if v is not None})
            if is_fields and rules.template is not None:
                if framing.tools:
                    raise RequestError("This fine-tune's prompt format has no place for tools.", "tools")
                text = render(RECIPE, rules.template, values)
            else:
                messages = (
                    [{"role": "user", "content": render(RECIPE, rules.user or "", values)}]
                    if is_fields
                    else protect(given)
                )
                if rules.system is not None and not framing.raw and all(m["role"] != "system" for m in messages):
                    messages.insert(0, {"role": "system", "content": render(RECIPE, rules.system, values)})
                text = self._chat.render(messages, protect(framing.tools), protect(dict(framing.variables)))
                messages = [message | {"content": unmarked(message["content"])} for message in messages]
        if limit is not None and len(text) > 16 * limit and len(unmarked(text)) > codec.longest_token * limit:
            raise TooLongError(f"{len(text)} characters", limit)
        return Prompt(unmarked(text), self._literal.encode(text, add_special_tokens=messages is None), messages)

    def _keep_end(self, prompt: Prompt, limit: int) -> Prompt:
        ids = prompt.token_ids
        if len(ids) <= limit:
            return prompt
        start = ids[:1] if ids[0] == self._codec.bos_id and limit > 1 else []
        kept = start + ids[len(ids) - limit + len(start) :]
        return Prompt(self._codec.decode(kept[len(start) :]), kept, prompt.messages, len(ids) - limit)

    def _shorten_field(
        self, whole: Prompt, fields: dict[str, Any], build: Callable[[Any], Prompt], limit: int
    ) -> Prompt:
        """Keeps the field's beginning."""
        name, prompt = str(self._rules.trim_field), whole
        text = _as_text(fields[name])
        fits, too_long = -1, min(len(text), limit * self._codec.longest_token)  # lengths in characters
        guess = min(4 * limit, too_long // 2)
        while too_long - fits > 1:
            tried = build(fields | {name: text[:guess]})
            if len(tried.token_ids) <= limit:
                fits, prompt = guess, tried
            else:
                too_long = guess
            guess = len(text) if len(tried.token_ids) == limit else min((fits + too_long) // 2, 2 * guess + 1)
            if guess == len(text):
                break
        return replace(prompt, trimmed=len(whole.token_ids) - len(prompt.token_ids))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _characters(value: Any) -> int:
    if isinstance(value, list | dict):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
