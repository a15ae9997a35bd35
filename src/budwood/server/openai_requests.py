"""OpenAI's request bodies, as budwood's options."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from budwood.errors import RequestError
from budwood.server.structured import STRUCTURED_OUTPUTS, grammar_options, structured_outputs
from budwood.settings import MAX_SEQUENCES, RULES, UNSUPPORTED, refuse_unsupported

RENAMED = {  # theirs, with vLLM's and llama.cpp's extras: ours. Of two for one setting, the later wins.
    "max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "n": "num_return_sequences",
    "min_tokens": "min_new_tokens", "stop_token_ids": "eos_token_id", "truncate_prompt_tokens": "truncate",
    "guided_json": "json_schema", "guided_regex": "regex", "guided_choice": "choice", "guided_grammar": "ebnf",
    "grammar": "ebnf", "thinking_token_budget": "thinking_budget", "thinking_budget_tokens": "thinking_budget",
}  # fmt: skip
NEUTRAL = UNSUPPORTED | {  # what we lack, each with the value at which it does nothing
    "suffix": "", "functions": [], "function_call": "none", "audio": None, "modalities": ["text"],
    "web_search_options": None, "use_beam_search": False, "include_stop_str_in_output": False, "watermark": False,
    "structural_tag": None, "chat_template": None,
}  # fmt: skip
OWN_NAMES = {
    *RULES.keys() - {"logprobs", "prompt_logprobs"}, "raw", "tools", "tool_choice", "parallel_tool_calls",
    "chat_template_kwargs", "reasoning_effort", "add_generation_prompt", "continue_final_message",
}  # fmt: skip


def extra_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """What every route under /v1/ takes: our options by their own names, and the peers' names for them."""
    refuse_unsupported(given, NEUTRAL | {"best_of": given.get("n", 1)})
    options = {name: given[name] for name in given.keys() & OWN_NAMES}
    return options | {ours: given[theirs] for theirs, ours in RENAMED.items() if theirs in given}


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")
    model: str | None = Field(None, description="The adapter. Without it, the served model.")
    max_tokens: int | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        given = {name: value for name, value in self if value is not None}
        options = extra_options(given) | structured_outputs(self.structured_outputs or {})
        if (self.n or 1) > 1 and "num_beams" not in given:
            options.setdefault("do_sample", True)
        return options | grammar_options(self.response_format, "response_format")

    def field_names(self) -> dict[str, str]:
        """The client's, for ours."""
        given = {name for name, value in self if value is not None}
        names = {"inputs": "prompt" if "prompt" in given else "messages"}
        if self.structured_outputs:
            names |= {ours: f"structured_outputs.{theirs}" for theirs, ours in STRUCTURED_OUTPUTS.items()}
        if self.response_format:
            names["json_schema"] = "response_format"
        return names | {ours: theirs for theirs, ours in RENAMED.items() if theirs in given}


class CompletionBody(Body):
    prompt: str | list[Any] = Field(description="A string or token ids, or a list of either.")
    echo: bool | None = None
    logprobs: int | None = None

    def prompts(self) -> list[Any]:
        is_many = isinstance(self.prompt, list) and any(isinstance(item, str | list) for item in self.prompt)
        if is_many and len(self.prompt) > MAX_SEQUENCES:
            raise RequestError(f"prompt may hold at most {MAX_SEQUENCES} prompts.", "prompt")
        return list(self.prompt) if is_many else [self.prompt]

    def options(self) -> dict[str, Any]:
        scores_prompt = bool(self.echo) and self.logprobs is not None
        return super().options() | {"logprobs": self.logprobs, "prompt_logprobs": scores_prompt}


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def prompts(self) -> list[Any]:
        return [self.messages]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs set to true.", "top_logprobs")
        options = super().options() | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
        last = self.messages[-1]
        says_how_to_end = self.add_generation_prompt is not None or "add_generation_prompt" in (
            self.chat_template_kwargs or {}
        )
        if last.get("role") == "assistant" and not last.get("tool_calls") and not says_how_to_end:
            options.setdefault("continue_final_message", True)  # as TGI does
        return options
