"""The body that Inference Endpoints and TGI take, `{"inputs", "parameters"}`, and the reply that a recipe shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from budwood.api.finetune import UNSUPPORTED, Finetune
from budwood.api.request import Request, make_request
from budwood.api.results import Completion, Result
from budwood.errors import RequestError
from budwood.recipes.recipe import ReplyShape
from budwood.settings import ADDITIVE, MAX_SEQUENCES, RULES, SWITCH, read_value

SYNONYMS = {"stop_sequences": "stop", "stop_sequence": "stop", "stop_strings": "stop_after"}
NEUTRAL: dict[str, Any] = UNSUPPORTED | {"watermark": False, "max_length": None, "suppress_tokens": []}
GRAMMAR_TYPES = {"json": "json_schema", "json_object": "json_schema", "json_schema": "json_schema", "regex": "regex"}


@dataclass(frozen=True)
class Call:
    requests: list[Request]
    is_list: bool
    full_text: bool | None
    debug: bool


def parameters_of(body: Any) -> Mapping[str, Any]:
    if not isinstance(body, Mapping):
        raise RequestError('The request must be an object such as {"inputs": "..."}.', "inputs")
    if not isinstance(parameters := {} if body.get("parameters") is None else body["parameters"], Mapping):
        raise RequestError("parameters must be an object.", "parameters")
    return parameters


def switch(values: Mapping[str, Any], name: str) -> bool | None:
    return None if values.get(name) is None else read_value(name, values[name], SWITCH)


def refuse_unsupported(given: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    """`others` are a protocol's own parameters that we lack, each with the value at which it does nothing."""
    for name, neutral in {**NEUTRAL, **others}.items():
        if given.get(name) is not None and given[name] != neutral:
            raise RequestError(f"{name} is not supported.", name)


def read_call(finetune: Finetune, context: int, body: Mapping[str, Any], **overrides: Any) -> Call:
    """Parameters that are unknown to us are ignored, as TGI does. Known ones are applied or refused."""
    recipe, parameters = finetune.recipe, parameters_of(body)
    refuse_unsupported(parameters, {"best_of": 1})
    options = {name: parameters[name] for name in parameters.keys() & {*RULES, "raw", "chat_template_kwargs"}}
    anywhere = {**body, **parameters}
    for own_name, name in {**SYNONYMS, **recipe.aliases}.items():
        if anywhere.get(own_name) is not None:
            value = read_value(own_name, anywhere[own_name], RULES[name])
            adds = name in ADDITIVE and options.get(name) is not None
            options[name] = read_value(name, options[name], RULES[name]) + value if adds else value
    if recipe.output.when:
        options["extract"] = switch(anywhere, recipe.output.when)
    options |= _grammar(parameters.get("grammar")) | overrides

    if (given := body.get("inputs")) is None:
        given = {name: body[name] for name in recipe.fields if name in body}
        if not given and (not recipe.fields or None in recipe.fields.values()):
            raise RequestError("The request has no inputs.", "inputs")
    is_list = _is_many(given) and recipe.prompt.other_values == "refuse"
    inputs = given if is_list else [given]
    if len(inputs) > MAX_SEQUENCES:
        raise RequestError(f"inputs may hold at most {MAX_SEQUENCES} items.", "inputs")
    requests = [make_request(finetune, context, item, options) for item in inputs]
    return Call(requests, is_list, switch(parameters, "return_full_text"), bool(switch(anywhere, "debug")))


def _is_many(given: Any) -> bool:
    """A list of inputs, and not one input that is a list of messages or token ids."""
    if not isinstance(given, list) or not given:
        return False
    return not any(isinstance(item, int) or (isinstance(item, Mapping) and "role" in item) for item in given)


def _grammar(grammar: Any) -> dict[str, Any]:
    if grammar is None:
        return {}
    if (
        not isinstance(grammar, Mapping)
        or str(grammar.get("type")) not in GRAMMAR_TYPES
        or grammar.get("value") is None
    ):
        raise RequestError("grammar needs a type, json or regex, and a value.", "grammar")
    value = grammar["value"]
    wrapped = grammar["type"] == "json_schema" and isinstance(value, Mapping) and "schema" in value
    return {GRAMMAR_TYPES[grammar["type"]]: value["schema"] if wrapped else value}


def reply_text(call: Call, result: Result, completion: Completion, default: bool = False) -> str:
    """`default` includes a raw prompt where neither the request nor the recipe says."""
    recipe = call.requests[0].finetune.recipe
    default = default and not call.requests[0].finetune.prompter.formats_strings and result.messages is None
    full = (recipe.output.include_prompt or default) if call.full_text is None else call.full_text
    return result.prompt * (full and not completion.extracted) + completion.text


def shape_reply(call: Call, results: Sequence[Result]) -> Any:
    shape = call.requests[0].finetune.recipe.reply or ReplyShape(array=True)
    items = []
    for result in results:
        for completion in result.sequences:
            values = {
                "text": reply_text(call, result, completion),
                "token_ids": completion.token_ids,
                "finish_reason": completion.finish_reason,
                "time": f"{result.seconds:.2f} s",
                "prompt": result.prompt,
                "messages": result.messages,
            }
            keys = {**shape.fields, **(shape.debug if call.debug else {})}
            items.append({key: values[name] for key, name in keys.items()})
    return items if shape.array or call.is_list or len(items) > 1 else items[0]
