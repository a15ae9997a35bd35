"""The body of OpenAI's Responses API, as chat messages and budwood's options."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from budwood.errors import RequestError
from budwood.server.bodies import items_of, text_in
from budwood.server.call import Json
from budwood.server.openai_requests import extra_options
from budwood.server.structured import grammar_options
from budwood.settings import refuse_unsupported

STATEFUL = ("previous_response_id", "conversation", "prompt")
NEUTRAL = {
    "background": False, "truncation": "disabled", "top_logprobs": 0, "max_tool_calls": None,
    "context_management": [], "n": 1,
}  # fmt: skip
TEXT_PARTS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}  # with their fields


class ResponsesBody(BaseModel):
    model_config = ConfigDict(extra="allow")
    model: str | None = Field(None, description="The adapter. Without it, the served model.")
    input: str | list[dict[str, Any]] = Field(description="A user's message, or the whole conversation.")
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: dict[str, Any] | None = None
    text: dict[str, Any] | None = None
    include: list[str] | None = None

    def options(self) -> Json:
        given = {name: value for name, value in self if value is not None}
        for name in STATEFUL:
            if name in given:
                raise RequestError(f"{name} is not supported: nothing is stored. Send the whole input.", name)
        refuse_unsupported(given, NEUTRAL)
        if "message.output_text.logprobs" in (self.include or ()):
            raise RequestError("include cannot ask for logprobs here. Use chat completions.", "include")
        text_format = (self.text or {}).get("format")
        return {
            **extra_options(given),
            **grammar_options(text_format, "text.format"),
            "max_new_tokens": self.max_output_tokens,
            "tools": [_tool(tool, "tools") for tool in self.tools or ()],
            "tool_choice": _tool_choice(self.tool_choice),
            "reasoning_effort": (self.reasoning or {}).get("effort"),
        }

    def messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for item in items:
            _add_item(messages, item)
        return messages


def _tool(tool: Json, field: str) -> Json:
    if tool.get("type") != "function":
        message = (
            f"{field} takes only functions. The tool {tool.get('type')!a:.60} is not one that this server can run."
        )
        raise RequestError(message, field)
    described = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {key: tool[key] for key in described if tool.get(key) is not None}}


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _tool(choice, "tool_choice")
    tools = [_tool(tool, "tool_choice") for tool in items_of(choice.get("tools"), "tool_choice")]
    return {"allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _add_item(messages: list[Json], item: Json) -> None:
    """An assistant's reasoning, text and calls are separate items, and one message."""
    kind = item.get("type") or "message"
    if kind == "function_call_output":
        output = text_in(item.get("output"), TEXT_PARTS, "input")
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
    elif kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        _assistant_without(messages).setdefault("tool_calls", []).append(call)
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or []
        if reasoning := text_in(parts, {"reasoning_text": "text", "summary_text": "text"}, "input"):
            _assistant_without(messages, "reasoning_content", "content", "tool_calls")["reasoning_content"] = reasoning
    elif kind != "message":
        raise RequestError(f"input cannot hold an item of the type {kind!a:.60}.", "input")
    elif item.get("role") == "assistant":
        _assistant_without(messages, "content")["content"] = text_in(item.get("content"), TEXT_PARTS, "input")
    else:
        messages.append({"role": item.get("role"), "content": text_in(item.get("content"), TEXT_PARTS, "input")})


def _assistant_without(messages: list[Json], *fields: str) -> Json:
    """The last message if it is such a one, or else a new one."""
    if not messages or messages[-1]["role"] != "assistant" or any(field in messages[-1] for field in fields):
        messages.append({"role": "assistant"})
    return messages[-1]
