"""The body of Anthropic's Messages API, as chat messages and budwood's options."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from budwood.errors import RequestError
from budwood.server.bodies import items_of, text_in
from budwood.server.call import Json
from budwood.server.openai_requests import extra_options
from budwood.server.structured import grammar_options
from budwood.settings import refuse_unsupported

NEUTRAL: Json = {"container": None, "mcp_servers": [], "n": 1}
TEXT_BLOCKS = {"text": "text"}  # with their fields
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class CountBody(BaseModel):
    model_config = ConfigDict(extra="allow")
    model: str | None = Field(None, description="The adapter. Without it, the served model.")
    messages: list[dict[str, Any]] = Field(min_length=1)
    system: str | list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None

    def options(self) -> Json:
        given = {name: value for name, value in self if value is not None}
        refuse_unsupported(given, NEUTRAL)
        output = self.output_config or {}
        options = extra_options(given) | {
            **grammar_options(output.get("format") or given.get("output_format"), "output_config.format"),
            "stop": given.get("stop_sequences"),
            "tools": [_tool(tool) for tool in self.tools or ()],
            "reasoning_effort": output.get("effort"),
            "continue_final_message": self.messages[-1].get("role") == "assistant",
            "fit_to_context": True,
        }
        return options | _tool_choice(self.tool_choice or {"type": "auto"}) | self._thinking(options)

    def _thinking(self, options: Json) -> Json:
        """Where the body says nothing, the chat template decides."""
        if self.thinking is None:
            return {}
        if self.thinking.get("type") == "disabled":
            return {"thinking_budget": 0}
        variables = options.get("chat_template_kwargs") or {}
        switched_on = (
            {"enable_thinking": True, "thinking": True} | variables if isinstance(variables, dict) else variables
        )
        return {"thinking_budget": self.thinking.get("budget_tokens"), "chat_template_kwargs": switched_on}

    def chat(self) -> list[Json]:
        system = text_in(self.system or "", TEXT_BLOCKS, "system")
        chat: list[Json] = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            chat += _messages_for(message.get("role"), message.get("content"))
        return chat


class MessagesBody(CountBody):
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        message = f"tools takes only your own. The tool {tool['type']!a:.60} is not one that this server can run."
        raise RequestError(message, "tools")
    fields = {"name": "name", "description": "description", "parameters": "input_schema", "strict": "strict"}
    function = {ours: tool[theirs] for ours, theirs in fields.items() if tool.get(theirs) is not None}
    return {"type": "function", "function": function}


def _tool_choice(choice: Json) -> Json:
    kind = str(choice.get("type"))
    if kind != "tool" and kind not in TOOL_CHOICES:
        raise RequestError("tool_choice needs the type auto, any, tool or none.", "tool_choice")
    return {
        "tool_choice": TOOL_CHOICES.get(kind) or {"type": "function", "function": {"name": choice.get("name")}},
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
    }


def _messages_for(role: object, content: object) -> list[Json]:
    """A user's message holds the results of calls too, and each of those is a message to us."""
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results, calls, thoughts, others = [], [], [], []
    for block in items_of(content, "messages"):
        kind = block.get("type")
        if kind == "tool_result":
            text = text_in(block.get("content") or "", TEXT_BLOCKS, "messages")
            text = f"Error: {text}" if block.get("is_error") else text
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text})
        elif kind == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input") or {}}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        elif kind == "thinking":
            thoughts.append(block)
        elif kind != "redacted_thinking":  # that is encrypted, for another model
            others.append(block)
    message = {
        "role": role,
        "content": text_in(others, TEXT_BLOCKS, "messages"),
        "reasoning_content": text_in(thoughts, {"thinking": "thinking"}, "messages") or None,
        "tool_calls": calls or None,
    }
    return [*results, message] if others or calls or thoughts or not results else results
