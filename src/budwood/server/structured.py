"""The forms in which OpenAI's, vLLM's, TGI's, SGLang's, llama.cpp's and Anthropic's clients ask for a grammar."""

from collections.abc import Mapping
from typing import Any

from budwood.errors import RequestError
from budwood.server.call import Json

ANY_OBJECT = {"type": "object"}
STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "ebnf"}


def grammar_options(asked: Any, field: str) -> Json:
    """From a `response_format`, or its like under the name `field`."""
    if asked is None:
        return {}
    kind = asked.get("type") if isinstance(asked, Mapping) else None
    if kind == "text":
        return {}
    if kind == "regex" and asked.get("value") is not None:
        return {"regex": asked["value"]}
    if kind in ("json_object", "json", "json_schema"):
        schema = _schema_in(asked)
        if schema is not None or kind != "json_schema":
            return {"json_schema": ANY_OBJECT if schema is None else schema}
    raise RequestError(f"{field} is text, json_object, json_schema with its schema, or regex.", field)


def _schema_in(asked: Mapping[str, Any]) -> Any:
    if asked.get("schema") is not None:
        return asked["schema"]
    given = asked.get("value") if asked.get("json_schema") is None else asked["json_schema"]
    if asked["type"] != "json_schema" or not isinstance(given, Mapping):
        return given
    is_only_a_wrapper = given.keys() <= {"name", "description", "strict", "schema"}
    return given.get("schema") if is_only_a_wrapper or "schema" in given else given


def structured_outputs(asked: Mapping[str, Any]) -> Json:
    """vLLM's."""
    given = {name: value for name, value in asked.items() if value not in (None, False)}
    options = {STRUCTURED_OUTPUTS[name]: value for name, value in given.items() if name in STRUCTURED_OUTPUTS}
    if "json_object" in given:
        options.setdefault("json_schema", ANY_OBJECT)
    for name in given.keys() - {*STRUCTURED_OUTPUTS, "json_object", "disable_any_whitespace", "disable_fallback"}:
        raise RequestError(f"structured_outputs cannot take {name!a:.60}.", "structured_outputs")
    return options
