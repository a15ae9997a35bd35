"""Reading JSON schemas, as pydantic and zod write them."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

MOST_STEPS = 200  # through references and unions, for one value
LARGEST_BOUND = 2**53  # of a number in a grammar
_UNIONS = ("anyOf", "oneOf")
_TYPES: dict[type, set[str]] = {
    str: {"string"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"},
    dict: {"object"}, type(None): {"null"},
}  # fmt: skip
_ESCAPED_BACKSLASH = re.compile(r"\\\\")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[bB1-9]")


def type_of(value: Any) -> set[str]:
    """The types that a JSON value has."""
    return _TYPES[int if isinstance(value, float) and value.is_integer() else type(value)]


def _target(reference: Any, root: Schema) -> Schema:
    """Nothing is known of what a reference leads to outside the schema."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return {}
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(place): item for place, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target if isinstance(target, Mapping) else {}


def resolved(schema: Any, root: Schema) -> Schema:
    """With what its `$ref`, or an `allOf` of one, stands for."""
    merged = dict(schema) if isinstance(schema, Mapping) else {}
    for _ in range(MOST_STEPS):
        parts = merged.get("allOf")
        if "$ref" in merged:
            target = _target(merged.pop("$ref"), root)
        elif isinstance(parts, list) and len(parts) == 1 and isinstance(parts[0], Mapping):
            [target] = merged.pop("allOf")
        else:
            break
        merged = {**merged, **target}
    return merged


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas with no union of their own, of which a value must match one."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(MOST_STEPS):
        one = resolved(waiting.pop(0), root)
        branches = [branch for name in _UNIONS if isinstance(one.get(name), list) for branch in one[name]]
        waiting += branches[:MOST_STEPS]
        if not branches:
            found.append(one)
        if not waiting:
            return found
    return [{}]


def types_of(schema: Any, root: Schema) -> set[str]:
    """Empty if a value may have any."""
    types: set[str] = set()
    for one in alternatives(schema, root):
        declared = one.get("type", [])
        own = set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
        listed = [one["const"]] if "const" in one else one.get("enum")
        if not own and isinstance(listed, list):
            own = {name for value in listed for name in type_of(value)}
        if not own:
            return set()
        types |= own | ({"null"} if one.get("nullable") else set())
    return types


def argument_types(parameters: Schema, key: str) -> set[str]:
    properties = resolved(parameters, parameters).get("properties")
    return types_of(properties.get(key), parameters) if isinstance(properties, Mapping) else set()


def moved(schema: Any, root: str) -> Any:
    """The schema as it reads at `root` within a larger one: its references to itself start there."""
    if isinstance(schema, list):
        return [moved(item, root) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = {key: moved(value, root) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        copy["$ref"] = root + reference.removeprefix("#")
    return copy


def inlined(root: Schema) -> Any:
    """With references replaced by their targets, as far as `MOST_STEPS` of them go. One within itself stays."""
    steps = iter(range(MOST_STEPS))

    def inline(schema: Any, within: tuple[str, ...]) -> Any:
        if isinstance(schema, list):
            return [inline(item, within) for item in schema]
        if not isinstance(schema, Mapping):
            return schema
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in within and next(steps, None) is not None:
            return inline(resolved(schema, root), (*within, reference))
        return {key: inline(value, within) for key, value in schema.items() if key not in ("$defs", "definitions")}

    return inline(root, ())


def can_follow(pattern: str) -> bool:
    """Whether a grammar can. It cannot look around or back."""
    return _LOOKS_AROUND.search(_ESCAPED_BACKSLASH.sub("", pattern)) is None


def for_grammar(schema: Any) -> Any:
    """Without the patterns and bounds that llguidance would refuse. The finished value is validated against them."""
    if isinstance(schema, list):
        return [for_grammar(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {key: for_grammar(value) for key, value in schema.items() if not _is_beyond_grammar(key, value)}


def _is_beyond_grammar(key: str, value: Any) -> bool:
    if key == "pattern":
        return isinstance(value, str) and not can_follow(value)
    is_bound = key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    return is_bound and isinstance(value, int | float) and abs(value) > LARGEST_BOUND
