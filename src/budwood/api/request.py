"""The one request type: an input and its options, checked and made into a task for the engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from budwood.api.finetune import Finetune
from budwood.engine.jobs import Constraint, Task
from budwood.errors import RequestError
from budwood.recipes.prompts import Framing, Prompt
from budwood.settings import SWITCH, Settings, combine, read_settings, read_value
from budwood.text.bans import Bans
from budwood.text.tools import Tools, read_tools
from budwood.text.transcript import Transcript


@dataclass(frozen=True)
class Request:
    finetune: Finetune
    prompt: Prompt
    task: Task
    extracts: bool = False
    tools: Tools | None = None  # those that the reply may call


def make_request(finetune: Finetune, context: int, given: Any, options: Mapping[str, Any]) -> Request:
    options, recipe = dict(options), finetune.recipe
    raw, extract = (options.pop(name, None) for name in ("raw", "extract"))
    raw = raw is not None and read_value("raw", raw, SWITCH)
    extracts = not recipe.output.when if extract is None else read_value("extract", extract, SWITCH)
    tools = read_tools(options.pop("tools", None), options.pop("tool_choice", None))
    if not isinstance(variables := options.pop("chat_template_kwargs", None) or {}, Mapping):
        raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")
    framing, asked = Framing(raw, tools.definitions if tools else None, variables), read_settings(options)
    if tools and tools.required:
        asked |= {"json_schema": tools.schema(), "regex": None, "choice": ()}
    settings = combine(finetune.defaults, recipe.generation, asked, recipe.limits)

    if finetune.guards and settings.logprobs:
        raise RequestError(
            "With safety checks on, the likeliest other tokens are not reported: none checks them.", "logprobs"
        )

    total = min(context, recipe.prompt.max_total_tokens or context)
    wanted, trims = settings.max_new_tokens, recipe.prompt.trim != "refuse" or settings.truncate is not None
    if "max_new_tokens" in asked:
        reserved = wanted if trims and wanted < total else min(wanted, 1)
    else:  # a default length gives way to the prompt, but keeps some room if the prompt is trimmed anyway
        reserved = min(wanted, total // 2) if trims and "max_new_tokens" in recipe.generation else 1
    limit = min(total - reserved, recipe.prompt.max_tokens or total)
    prompt = finetune.prompter.build(given, framing, limit, settings.truncate)
    room = total - len(prompt.token_ids)
    if wanted > room and "max_new_tokens" in asked and "max_new_tokens" not in recipe.limits:
        sizes = f"The prompt has {len(prompt.token_ids)} tokens, which leaves room for {room} of the {total}"
        raise RequestError(f"{sizes} that fit, but max_new_tokens is {wanted}.", "max_new_tokens")
    task = _make_task(finetune, prompt.token_ids, replace(settings, max_new_tokens=min(wanted, room)), asked)
    return Request(finetune, prompt, task, bool(extracts and recipe.output.extract), tools)


def _make_task(finetune: Finetune, prompt: list[int], settings: Settings, asked: Mapping[str, Any]) -> Task:
    codec, vocabulary = finetune.language.codec, finetune.adapter.vocabulary
    _check_ids("inputs", prompt, vocabulary)
    _check_ids("bad_words_ids", (token for ids in settings.bad_words_ids for token in ids), vocabulary)
    _check_ids("logit_bias", settings.logit_bias or (), vocabulary)
    _check_ids("eos_token_id", asked.get("eos_token_id", ()), vocabulary)
    end_ids = finetune.end_ids | {token for token in settings.eos_token_id if token < vocabulary}
    constraints: list[Constraint] = []
    if settings.stop or settings.stop_after:
        constraints.append(Transcript(codec, settings.stop, settings.stop_after))
    if settings.bad_words:
        constraints.append(Bans.after(prompt, codec, settings.bad_words))
    if settings.json_schema is not None or settings.regex or settings.choice:
        from budwood.text.grammar import Grammar

        constraints.append(Grammar.of(settings, codec, vocabulary, end_ids))
    return Task(prompt, finetune.adapter, settings, end_ids, constraints)


def _check_ids(field: str, ids: Iterable[int], vocabulary: int) -> None:
    if (highest := max(ids, default=0)) >= vocabulary:
        raise RequestError(
            f"{field} holds the token id {highest}, but this model's ids end at {vocabulary - 1}.", field
        )
