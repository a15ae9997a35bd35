"""The body that Inference Endpoints and TGI take, `{"inputs", "parameters"}`, and the reply that a recipe shapes."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from budwood.api import Completion, Finetune, Model, Request, Stream, is_list_of_inputs
from budwood.errors import RequestError
from budwood.settings import ADDITIVE, MAX_SEQUENCES, RULES, UNSUPPORTED, read_switch, read_value, refuse_unsupported

SYNONYMS = {"stop_sequences": "stop", "stop_sequence": "stop", "stop_strings": "stop_after"}
NEUTRAL = UNSUPPORTED | {"watermark": False, "best_of": 1}
GRAMMAR_TYPES = {"json": "json_schema", "json_object": "json_schema", "json_schema": "json_schema", "regex": "regex"}
PLAIN_REPLY = {"generated_text": "text"}
MISSPELLING = 0.8  # how alike a key and a field's name must be


class EndpointBody:
    """Parameters that are unknown to us are ignored, as TGI does. Known ones are applied or refused."""

    def __init__(self, body: Any) -> None:
        if not isinstance(body, Mapping):
            raise RequestError('The request must be an object such as {"inputs": "..."}.', "inputs")
        parameters = {} if body.get("parameters") is None else body["parameters"]
        if not isinstance(parameters, Mapping):
            raise RequestError("parameters must be an object.", "parameters")
        refuse_unsupported(parameters, NEUTRAL)
        self._body = body
        self.parameters: Mapping[str, Any] = parameters
        self.anywhere = {**body, **parameters}
        self.adapter = parameters.get("adapter_id")
        self._full_text = read_switch(parameters, "return_full_text")
        self._debug = read_switch(self.anywhere, "debug")

    def options(self, finetune: Finetune) -> dict[str, Any]:
        recipe = finetune.recipe
        known = self.parameters.keys() & {
            *RULES,
            "raw",
            "chat_template_kwargs",
            "add_generation_prompt",
            "continue_final_message",
        }
        options = {name: self.parameters[name] for name in known}
        for alias, name in {**SYNONYMS, **recipe.aliases}.items():
            if self.anywhere.get(alias) is None:
                continue
            value = read_value(alias, self.anywhere[alias], RULES[name])
            if name in ADDITIVE and options.get(name) is not None:
                value = read_value(name, options[name], RULES[name]) + value
            options[name] = value
        if recipe.output.when:
            options["extract"] = read_switch(self.anywhere, recipe.output.when)
        return options | _grammar(self.parameters.get("grammar"))

    def has_list_of_inputs(self, finetune: Finetune) -> bool:
        return is_list_of_inputs(self._body.get("inputs")) and finetune.recipe.prompt.other_values == "refuse"

    def requests(self, model: Model, finetune: Finetune, options: Mapping[str, Any], tenant: str = "") -> list[Request]:
        inputs = self.inputs(finetune)
        maker = model.request_maker(finetune, options, tenant)
        return [maker.make(item) for item in inputs]

    def inputs(self, finetune: Finetune) -> list[Any]:
        recipe = finetune.recipe
        given: Any = self._body.get("inputs")
        if given is None:
            given = {name: self._body[name] for name in recipe.fields if name in self._body}
            if not given and (not recipe.fields or recipe.required_fields):
                raise RequestError("The request has no inputs.", "inputs")
        inputs = given if self.has_list_of_inputs(finetune) else [given]
        if len(inputs) > MAX_SEQUENCES:
            raise RequestError(f"inputs may hold at most {MAX_SEQUENCES} items.", "inputs")
        if recipe.fields and not recipe.required_fields:
            inputs = [_without_extras(item, recipe.fields) for item in inputs]
        return inputs

    def reply_text(self, request: Request, completion: Completion, with_raw_prompt: bool = False) -> str:
        """`with_raw_prompt` counts where neither the request nor the recipe asks for the prompt."""
        recipe = request.finetune.recipe
        is_raw = not recipe.prompt.formats_strings and request.prompt.messages is None
        with_prompt = self._full_text
        if with_prompt is None:
            with_prompt = recipe.output.include_prompt or (with_raw_prompt and is_raw)
        return request.prompt.text + completion.text if with_prompt and not completion.extracted else completion.text

    def reply_item(self, stream: Stream, completion: Completion, with_raw_prompt: bool = False) -> dict[str, Any]:
        request = stream.request
        shape = request.finetune.recipe.reply
        values = {
            "text": self.reply_text(request, completion, with_raw_prompt and not shape),
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "time": f"{stream.progress.seconds:.2f} s",
            "prompt": request.prompt.text,
            "messages": request.prompt.messages,
        }
        keys = PLAIN_REPLY
        if shape:
            keys = {**shape.fields, **(shape.debug if self._debug else {})}
        return {key: values[name] for key, name in keys.items()}

    def replies_with_array(self, request: Request, by_default: bool) -> bool:
        """`request` is any of this body's."""
        shape = request.finetune.recipe.reply
        has_several = self.has_list_of_inputs(request.finetune) or request.settings.num_return_sequences > 1
        return has_several or (shape.array if shape else by_default)


def _without_extras(given: Any, fields: Iterable[str]) -> Any:
    """A recipe that requires no field stands for a handler that picked its keys from any object.

    A key that looks like a misspelling of an absent field is kept, to be refused.
    """
    if not isinstance(given, Mapping):
        return given
    absent = [name for name in fields if name not in given]

    def is_misspelt(key: object) -> bool:
        return bool(difflib.get_close_matches(str(key)[:100].lower(), absent, cutoff=MISSPELLING))

    return {key: value for key, value in given.items() if key in fields or (absent and is_misspelt(key))}


def _grammar(grammar: Any) -> dict[str, Any]:
    if grammar is None:
        return {}
    is_well_formed = isinstance(grammar, Mapping) and str(grammar.get("type")) in GRAMMAR_TYPES
    if not is_well_formed or grammar.get("value") is None:
        raise RequestError("grammar needs a type, json or regex, and a value.", "grammar")
    value = grammar["value"]
    is_wrapped = grammar["type"] == "json_schema" and isinstance(value, Mapping) and "schema" in value
    return {GRAMMAR_TYPES[grammar["type"]]: value["schema"] if is_wrapped else value}
