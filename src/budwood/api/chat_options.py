"""The options that shape a chat's prompt: where it ends, and whether the model is to think."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from budwood.errors import RequestError
from budwood.settings import read_switch
from budwood.text.chat import ChatFormat
from budwood.text.chat_template import THINKING_SWITCHES

CHAT_OPTIONS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message", "reasoning_effort")
# Tokens of thinking, for a template that knows no efforts. All fit in the default length, beside an answer.
EFFORT_BUDGETS = {"none": 0, "minimal": 64, "low": 256, "medium": 1024, "high": None, "xhigh": None, "max": None}
TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know only three


class ChatOptions(NamedTuple):
    variables: Mapping[str, Any]  # the client's, for the template
    derived: Mapping[str, Any]  # more of them, from the other options
    continues: bool
    asks_to_think: bool
    budget_tokens: int | None  # from the effort


def read_chat_options(options: Mapping[str, Any], chat: ChatFormat, budget_tokens: int | None) -> ChatOptions:
    """`budget_tokens` is the setting `thinking_budget`."""
    variables = options.get("chat_template_kwargs") or {}
    if not isinstance(variables, Mapping):
        raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")
    derived: dict[str, Any] = {}
    continues = bool(read_switch(options, "continue_final_message"))
    if (adds_prompt := read_switch(options, "add_generation_prompt")) is not None:
        derived["add_generation_prompt"] = adds_prompt
    if continues and adds_prompt:
        raise RequestError(
            "Give only one of continue_final_message and add_generation_prompt.", "add_generation_prompt"
        )

    effort = _read_effort(options.get("reasoning_effort"), chat)
    if effort and chat.default.takes_effort:
        derived["reasoning_effort"] = TEMPLATE_EFFORTS.get(effort, effort)
    if effort and budget_tokens is None and (effort == "none" or not chat.default.takes_effort):
        budget_tokens = EFFORT_BUDGETS[effort]
    if effort or budget_tokens is not None:
        derived |= dict.fromkeys(chat.default.thinking_switches, budget_tokens != 0)

    switches = [variables.get(name, derived.get(name)) for name in THINKING_SWITCHES]
    is_asked = bool(effort or budget_tokens) or any(switches)
    asks_to_think = is_asked and budget_tokens != 0 and False not in switches and chat.can_think
    return ChatOptions(variables, derived, continues, asks_to_think, budget_tokens)


def _read_effort(effort: object, chat: ChatFormat) -> str | None:
    if effort is None:
        return None
    if not isinstance(effort, str) or effort not in EFFORT_BUDGETS:
        message = f"reasoning_effort must be one of {', '.join(EFFORT_BUDGETS)}, not {effort!a:.60}."
        raise RequestError(message, "reasoning_effort")
    if effort != "none" and not chat.can_think:
        message = "reasoning_effort cannot be applied: this model's chat template and tokenizer have no thinking."
        raise RequestError(message, "reasoning_effort")
    return effort
