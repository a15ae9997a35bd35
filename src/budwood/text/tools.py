"""Functions that a reply may call, in OpenAI's form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from budwood.errors import RequestError
from budwood.text.json_text import as_text, texts_in

MAX_TOOLS = 128


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def texts(self) -> list[str]:
        """What a client gets of it: the name, the arguments as JSON, and each text in those."""
        return [self.name, as_text(self.arguments), *texts_in(self.arguments)]


@dataclass(frozen=True)
class Tools:
    definitions: list[Any]
    argument_schemas: dict[str, Any]  # of the functions that may be called
    required: bool
    allows_several: bool  # calls in one reply
    strict_names: frozenset[str]  # of the functions whose arguments must match their schema


def _function(tool: object, field: str) -> Mapping[str, Any]:
    if isinstance(tool, Mapping) and tool.get("type") not in (None, "function"):
        raise RequestError(f"{field} takes only functions, not {tool['type']!a:.60}.", field)
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f'{field} needs the form {{"type": "function", "function": {{"name": ...}}}}.', field)
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise RequestError("A function's parameters must be a JSON schema.", field)
    return function


def read_tools(tools: object, choice: object, allows_several: bool = True) -> Tools | None:
    if tools is not None and (not isinstance(tools, list) or len(tools) > MAX_TOOLS):
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS}.", "tools")
    definitions = tools or []
    functions = {function["name"]: function for function in (_function(tool, "tools") for tool in definitions)}
    if choice == "none" or (not functions and choice in (None, "auto")):
        return None

    names = list(functions)
    is_required = choice not in (None, "auto")
    if isinstance(choice, Mapping) and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        listed = allowed.get("tools")
        names = [_function(tool, "tool_choice")["name"] for tool in listed] if isinstance(listed, list) else []
        is_required = allowed.get("mode") == "required"
    elif is_required and choice != "required":
        names = [_function(choice, "tool_choice")["name"]]
        allows_several = False
    if not names or not functions.keys() >= set(names):
        raise RequestError("tool_choice asks for a function that is not in tools.", "tool_choice")
    is_narrowed = len(set(names)) < len(functions)  # only a grammar keeps the model from the others
    return Tools(
        definitions=definitions,
        argument_schemas={name: functions[name].get("parameters") or {} for name in names},
        required=is_required,
        allows_several=allows_several,
        strict_names=frozenset(name for name in names if is_required or is_narrowed or functions[name].get("strict")),
    )
