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

    def schema(self) -> dict[str, Any]:
        """Of one call."""
        places = {name: f"tool{index}" for index, name in enumerate(self.argument_schemas)}
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{place}"}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for name, place in places.items()
        ]
        closed = {"type": "object", "additionalProperties": False}
        definitions = {
            place: closed | _moved(self.argument_schemas[name], f"#/$defs/{place}") for name, place in places.items()
        }
        return {"anyOf": calls, "$defs": definitions}

    def read_calls(self, value: Any) -> list[ToolCall]:
        """The calls in a JSON value that the model wrote. Empty unless all of it is calls."""
        calls = []
        for item in value if isinstance(value, list) else [value]:
            arguments = item.get("arguments", item.get("parameters", {})) if isinstance(item, dict) else None
            if not isinstance(arguments, dict) or str(item.get("name")) not in self.argument_schemas:
                return []
            calls.append(ToolCall(item["name"], arguments))
        return calls


def _moved(schema: Any, root: str) -> Any:
    """The schema as it reads at `root` within a larger one: its references to itself start there."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        moved["$ref"] = root + reference.removeprefix("#")
    return moved


def _function(tool: object, field: str) -> Mapping[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f'{field} needs the form {{"type": "function", "function": {{"name": ...}}}}.', field)
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise RequestError("A function's parameters must be a JSON schema.", field)
    return function


def read_tools(tools: object, choice: object) -> Tools | None:
    if tools is not None and (not isinstance(tools, list) or len(tools) > MAX_TOOLS):
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS}.", "tools")
    definitions = tools or []
    functions = [_function(tool, "tools") for tool in definitions]
    schemas = {function["name"]: function.get("parameters") or {} for function in functions}
    is_required = choice not in (None, "auto", "none")
    if choice == "none" or not (schemas or is_required):
        return None
    if is_required and choice != "required":
        name = _function(choice, "tool_choice")["name"]
        schemas = {name: schemas[name]} if name in schemas else {}
    if not schemas:
        raise RequestError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return Tools(definitions=definitions, argument_schemas=schemas, required=is_required)
