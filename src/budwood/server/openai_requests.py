"""OpenAI's request bodies, as budwood's options."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from budwood.errors import RequestError
from budwood.settings import MAX_SEQUENCES, RULES, UNSUPPORTED, refuse_unsupported

RENAMED = {  # theirs, with vLLM's extras: ours. Of two for one setting, the later wins.
    "max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "n": "num_return_sequences",
    "min_tokens": "min_new_tokens", "stop_token_ids": "eos_token_id", "truncate_prompt_tokens": "truncate",
    "guided_json": "json_schema", "guided_regex": "regex", "guided_choice": "choice",
}  # fmt: skip
NEUTRAL = UNSUPPORTED | {  # what we lack, each with the value at which it does nothing
    "suffix": "", "functions": [], "function_call": "none", "audio": None, "modalities": ["text"],
    "web_search_options": None, "guided_grammar": None, "structured_outputs": None, "use_beam_search": False,
    "continue_final_message": False, "include_stop_str_in_output": False, "watermark": False,
}  # fmt: skip


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")
    model: str | None = Field(None, description="The adapter. Without it, the served model.")
    max_tokens: int | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        given = {name: value for name, value in self if value is not None}
        refuse_unsupported(given, NEUTRAL | {"best_of": given.get("n", 1)})
        own = given.keys() & {*RULES, "raw", "tools", "tool_choice", "chat_template_kwargs"}
        options = {name: given[name] for name in own - {"logprobs", "prompt_logprobs"}}
        options |= {ours: given[theirs] for theirs, ours in RENAMED.items() if theirs in given}
        if (self.n or 1) > 1 and "num_beams" not in given:
            options.setdefault("do_sample", True)
        return options | _grammar_options(self.response_format or {"type": "text"})

    @contextmanager
    def naming_own_fields(self) -> Iterator[None]:
        """An error names a setting as the client spelt it."""
        try:
            yield
        except RequestError as error:
            given = {name for name, value in self if value is not None}
            names = {"inputs": "prompt" if "prompt" in given else "messages"}
            if self.response_format:
                names["json_schema"] = "response_format"
            names |= {ours: theirs for theirs, ours in RENAMED.items() if theirs in given}
            if error.field not in names:
                raise
            their_name = names[error.field]
            raise RequestError(str(error).replace(error.field, their_name), their_name) from error


def _grammar_options(asked: Mapping[str, Any]) -> dict[str, Any]:
    kind = asked.get("type")
    nested = asked.get("json_schema")
    if kind == "text":
        return {}
    if kind in ("json_object", "json"):  # huggingface_hub sends its schema as `value`
        return {"json_schema": asked.get("value") or {"type": "object"}}
    if kind == "json_schema" and isinstance(nested, Mapping) and nested.get("schema") is not None:
        return {"json_schema": nested["schema"]}
    if kind == "regex" and asked.get("value") is not None:
        return {"regex": asked["value"]}
    raise RequestError(
        "response_format is text, json_object, json_schema with its schema, or regex.", "response_format"
    )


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
    chat_template_kwargs: dict[str, Any] | None = None

    def prompts(self) -> list[Any]:
        return [self.messages]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs set to true.", "top_logprobs")
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return super().options() | {
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "chat_template_kwargs": effort | (self.chat_template_kwargs or {}),
        }
