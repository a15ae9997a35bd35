"""What kind of input a value is, under a recipe's rules."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from budwood.errors import RequestError, suggestion
from budwood.recipes.recipe import Recipe
from budwood.text.json_text import as_text
from budwood.text.messages import Message, read_messages

LARGEST_ID = 2**31 - 1
EMPTY = "The prompt is empty."


class TokenIds(NamedTuple):
    ids: list[int]


class Conversation(NamedTuple):
    messages: list[Message]
    supplied: list[Any]  # what the client wrote: texts, and JSON values


class Fields(NamedTuple):
    values: dict[str, Any]  # of every field
    supplied: list[Any]


Input = str | TokenIds | Conversation | Fields  # a string is raw text


def read_input(given: Any, recipe: Recipe, raw: bool) -> Input:
    rules = recipe.prompt
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, str | list | tuple) and not given:
        raise RequestError(EMPTY, "inputs")
    if isinstance(given, str):
        return given if raw else _read_string(given, recipe)
    if isinstance(given, list | tuple):
        if _are_ids(given) and (raw or rules.other_values == "refuse"):
            return TokenIds([int(token) for token in given])
        if all(isinstance(message, Mapping) for message in given):
            conversation = _read_conversation(given)
            return _as_fields(conversation, recipe) if rules.messages and not raw else conversation
    has_required_fields = isinstance(given, Mapping) and given.keys() >= set(recipe.required_fields)
    if rules.other_values == "text" and not has_required_fields:
        return read_input(as_text(given), recipe, raw)
    if isinstance(given, Mapping) and recipe.fields:
        return _fill(given, recipe)
    kinds = "a string, chat messages, the recipe's fields" if recipe.fields else "a string, chat messages"
    raise RequestError(f"An input is {kinds} or token ids, not {given!a:.60}.", "inputs")


def is_list_of_inputs(given: Any) -> bool:
    """And not one input that is a list of messages or token ids."""
    if not isinstance(given, list) or not given:
        return False
    return not any(
        isinstance(item, int | np.integer) or (isinstance(item, Mapping) and "role" in item) for item in given
    )


def _are_ids(items: Sequence[Any]) -> bool:
    if not all(type(item) is int or isinstance(item, np.integer) for item in items):
        return False
    if min(items) < 0 or max(items) > LARGEST_ID:
        raise RequestError("A token id is negative or far too large.", "inputs")
    return True


def _read_string(text: str, recipe: Recipe) -> Input:
    if recipe.prompt.string:
        return _fill({recipe.prompt.string: text}, recipe)
    return Conversation([{"role": "user", "content": text}], [text]) if recipe.prompt.formats_strings else text


def _read_conversation(given: Sequence[Mapping[str, Any]]) -> Conversation:
    messages = read_messages(given)
    supplied: list[Any] = []
    for original, message in zip(given, messages, strict=True):
        if isinstance(original.get("content"), list):
            supplied += [part["text"] for part in original["content"]]
        else:
            supplied.append(message["content"])
        if others := {key: value for key, value in message.items() if key not in ("role", "content")}:
            supplied.append(others)
    return Conversation(messages, supplied)


def _as_fields(conversation: Conversation, recipe: Recipe) -> Fields:
    field_of_role = recipe.prompt.messages
    roles = [message["role"] for message in conversation.messages]
    if len(set(roles)) < len(roles) or not field_of_role.keys() >= set(roles):
        allowed = " and ".join(f"one {role} message" for role in field_of_role)
        raise RequestError(f"This fine-tune's prompt format has room for {allowed}, and no more.", "messages")
    texts: dict[str, list[str]] = {}
    for message in conversation.messages:
        texts.setdefault(field_of_role[message["role"]], []).append(message["content"])
    joined = {name: "\n\n".join(filter(None, parts)) for name, parts in texts.items()}
    return Fields(_fill(joined, recipe).values, conversation.supplied)


def _fill(given: Mapping[str, Any], recipe: Recipe) -> Fields:
    known = recipe.fields
    unknown = [name for name in given if name not in known]
    if unknown and recipe.prompt.other_values == "refuse":
        hint = suggestion(str(unknown[0]), known) or f" It has {', '.join(known)}."
        raise RequestError(f"The recipe has no field {unknown[0]!a:.60}.{hint}", "inputs")
    own = {name: given[name] for name in known if given.get(name) is not None}
    if missing := [name for name in recipe.required_fields if name not in own]:
        raise RequestError(f"The recipe needs the field {missing[0]!r}.", missing[0])
    return Fields({**known, **own}, list(own.values()))
