"""A question as a `curl` command, which gets the page's answer from the same server."""

import json
import shlex
from typing import Any

from budwood.api import Input, Model
from budwood.errors import RequestError
from budwood.playground.comparison import Question


def as_curl(model: Model, question: Question, url: str, needs_key: bool) -> str:
    side = question.side
    given, options = question.given, question.options
    comments = []
    if side.lender:
        given, options = _without_recipe(model, question)
        comments.append("# The page lends this model the other side's recipe, which is written out here.")
        if question.request.extracts or side.lender.recipe.output.strip:
            comments.append("# That recipe also trims the answer, which this request cannot ask for.")

    parameters = {"adapter_id": side.own.name, **options}
    if side.own.recipe.output.include_prompt:
        parameters["return_full_text"] = False
    if question.request.settings.num_beams > 1:  # /generate does not read it from generation_config.json
        parameters["num_beams"] = question.request.settings.num_beams
    body = json.dumps({"inputs": given, "parameters": parameters}, ensure_ascii=False)
    key = ' -H "Authorization: Bearer $BUDWOOD_API_KEY"' if needs_key else ""
    return "\n".join([*comments, f"curl {shlex.quote(url + '/generate')}{key} \\", f"  --json {shlex.quote(body)}"])


def _without_recipe(model: Model, question: Question) -> tuple[Input, dict[str, Any]]:
    """An input and options that give the same request, for a fine-tune with no recipe."""
    request = question.request
    recipe = request.finetune.recipe
    limited = {name: getattr(request.settings, name) for name in recipe.limits}
    options = {**recipe.generation, **question.options, **limited}
    options["max_new_tokens"] = request.settings.max_new_tokens

    prompt = request.prompt
    raw_options = options | {"raw": True}
    readable: tuple[Input, dict[str, Any]] = (
        (prompt.messages, options) if prompt.messages else (prompt.text, raw_options)
    )
    if _token_ids(model, question, *readable) == prompt.token_ids:
        return readable
    return prompt.token_ids, raw_options  # it was trimmed, or a control token was typed into it


def _token_ids(model: Model, question: Question, given: Input, options: dict[str, Any]) -> list[int] | None:
    try:
        return model.prepare(given, adapter=question.side.own, **options).prompt.token_ids
    except RequestError:
        return None
