"""Ways to say the same conversation in messages that a chat template may take more kindly."""

import hashlib
import json
from collections.abc import Callable

from budwood.text.messages import REASONING_FIELDS, RESULT_ROLES, Message, reasoning_of
from budwood.text.replies.formats import Calls, Thinking
from budwood.text.tools import ToolCall

Rewrite = Callable[[list[Message]], list[Message]]
ID_LENGTH = 9  # Mistral's templates take no other


def unchanged(messages: list[Message]) -> list[Message]:
    return messages


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def with_ids(messages: list[Message], is_short: bool) -> list[Message]:
    """Every call gets a type and an id, and a result that names none gets that of the next unanswered call."""

    def fitting(given: object) -> str:
        text = str(given)
        fits = not is_short or (len(text) == ID_LENGTH and text.isalnum())
        return text if fits else hashlib.sha256(text.encode()).hexdigest()[:ID_LENGTH]

    rewritten = []
    unanswered: list[str] = []
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                {**call, "type": "function", "id": fitting(call.get("id") or f"call_{place}_{number}")}
                for number, call in enumerate(message["tool_calls"])
            ]
            unanswered = [call["id"] for call in calls]
            message = message | {"tool_calls": calls}
        elif message["role"] in RESULT_ROLES:
            answered = fitting(message.get("tool_call_id") or next(iter(unanswered), place))
            unanswered = [one for one in unanswered if one != answered]
            message = message | {"tool_call_id": answered}
        rewritten.append(message)
    return rewritten


def results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so the model can match results to calls only by their order."""
    keys = []
    latest = 0  # the place of the latest message that is no result
    call_places: dict[str, int] = {}
    for place, message in enumerate(messages):
        if message["role"] in RESULT_ROLES:
            keys.append((latest, call_places.get(message["tool_call_id"], len(call_places)), place))
        else:
            latest = place
            call_places = {call["id"]: number for number, call in enumerate(message.get("tool_calls", ()))}
            keys.append((place, -1, place))
    return [messages[place] for _, _, place in sorted(keys)]


def arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return [
        message | {"tool_calls": [as_text(call) for call in message["tool_calls"]]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def reasoning_under(name: str | None, thinking: Thinking, messages: list[Message]) -> list[Message]:
    """If the template has no `name` for it, the thinking behind this turn's calls goes before their content."""
    last_question = max((place for place, one in enumerate(messages) if one["role"] == "user"), default=-1)
    rewritten = []
    for place, message in enumerate(messages):
        reasoning = reasoning_of(message)
        if reasoning and name:
            message = message | {name: reasoning}
        elif reasoning and place > last_question:
            line = "\n" if thinking.resumption.isspace() else ""
            thought = f"{thinking.opening}{line}{reasoning}{line}{thinking.closing}{thinking.resumption}"
            message = message | {"content": thought + message["content"]}
        rewritten.append(message)
    return rewritten


def content_apart(messages: list[Message]) -> list[Message]:
    """What an assistant says beside its calls becomes a message before them."""
    rewritten = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            rewritten += [_without(message, "tool_calls", *REASONING_FIELDS), message | {"content": ""}]
        else:
            rewritten.append(message)
    return rewritten


def one_call_each(messages: list[Message]) -> list[Message]:
    """Each call becomes a message, and its result follows it."""
    rewritten = []
    waiting: list[Message] = []  # calls that have not been placed yet
    for message in messages:
        if message["role"] not in RESULT_ROLES:
            rewritten += waiting
            waiting = []
        while any(one["tool_calls"][0]["id"] == message.get("tool_call_id") for one in waiting):
            rewritten.append(waiting.pop(0))
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            message = message | {"tool_calls": [first]}
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
        rewritten.append(message)
    return rewritten + waiting


def calls_as_content(calls: Calls, messages: list[Message]) -> list[Message]:
    """Written as the model writes them."""
    rewritten = []
    for message in messages:
        if "tool_calls" in message:
            written = calls.write([ToolCall(**call["function"]) for call in message["tool_calls"]])
            line = "\n" if calls.between == "\n" and message["content"].rstrip("\n") == message["content"] != "" else ""
            message = _without(message, "tool_calls") | {"content": message["content"] + line + written}
        rewritten.append(message)
    return rewritten


def results_from_user(messages: list[Message]) -> list[Message]:
    return [
        {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message["role"] in RESULT_ROLES
        else message
        for message in messages
    ]


def alternating(messages: list[Message]) -> list[Message]:
    """Neighbours of one role are joined, and a system message after the start is the user's."""
    rewritten: list[Message] = []
    for message in messages:
        if message["role"] == "system" and rewritten and rewritten[-1]["role"] != "system":
            message = message | {"role": "user"}
        previous = rewritten[-1] if rewritten else {}
        if previous.get("role") == message["role"] not in RESULT_ROLES and "tool_calls" not in previous:
            joined = "\n\n".join(filter(None, (previous["content"], message["content"])))
            rewritten[-1] = previous | message | {"content": joined}
        else:
            rewritten.append(message)
    return rewritten


def system_from_user(messages: list[Message]) -> list[Message]:
    return alternating([message | {"role": "user"} if message["role"] == "system" else message for message in messages])
