"""A row as an example: what the model is given, and the reference, which it is never given."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from budwood.api import Finetune, Input
from budwood.data import conversations
from budwood.data.columns import RIVAL_ROLES, Cells
from budwood.data.conversations import first_reply, is_chat, is_structured, read_chat, split_off_reply
from budwood.data.rows import Row, is_empty
from budwood.errors import RequestError
from budwood.prefixes import shared_length
from budwood.text.json_text import as_text
from budwood.text.messages import Message

PART_SEPARATOR = "\n\n"  # between an instruction and its input


@dataclass(frozen=True)
class Example:
    row: Row
    input: Input
    options: dict[str, Any] = field(default_factory=dict)  # for the request: tools and chat_template_kwargs
    reference: Message | None = None  # the assistant's
    rejected: Message | None = None  # a worse answer than the reference
    is_label: bool = False  # the reference is from a column of labels
    whole_text: str | None = None  # where the row is only a `text`, as in data for continued pre-training
    # For a classifier or an embedding model, in place of the references
    targets: tuple[Any, ...] = ()  # the cells that may hold its labels or values
    match: Input | None = None  # what an embedding should be near
    rival: Input | None = None  # what it should be far from, or what a reward model should score lower


class _Replies(NamedTuple):
    reference: Message | None = None
    rejected: Message | None = None
    is_label: bool = False
    prompt: str | list[Message] | None = None  # what a chosen and a rejected answer both begin with


class ExampleMaker:
    """For one row and one fine-tune, whose recipe may have fields."""

    def __init__(self, row: Row, cells: Cells, finetune: Finetune, *, system: str | None, raw: bool) -> None:
        self._row = row
        self._cells = cells
        self._finetune = finetune
        self._system = system
        self._raw = raw

    def make(self) -> Example:
        cells = self._cells
        fields = {} if self._raw else cells.take_fields()
        replies = self._preference(has_fields=bool(fields))
        given: Any = self._checked(fields) if fields else self._prompt(replies.prompt)
        last_reply = None
        if isinstance(given, list) and is_chat(given):
            given, last_reply = split_off_reply(given)
        if is_empty(given):
            raise RequestError(f"{self._row.place} has no input.")
        if not replies.reference:
            replies = _Replies(last_reply) if last_reply else self._answer()

        whole_text = self._whole_text() if not replies.reference else None
        return Example(
            row=self._row,
            input=given if fields else self._with_earlier_turns(given),
            options=self._options(),
            reference=replies.reference,
            rejected=replies.rejected,
            is_label=replies.is_label,
            whole_text=whole_text,
        )

    def _whole_text(self) -> str | None:
        """Asked once the prompt's columns are taken. `text` may also be the one field of a recipe."""
        cells = self._cells
        if list(cells.taken.values()) != ["text"] or cells.has("output") or cells.has("label"):
            return None
        [column] = cells.taken
        text = self._row.values[column]
        return text if isinstance(text, str) and not is_chat(text) else None

    def _checked(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self._system is not None:
            raise RequestError("--system goes with a chat message, not with a recipe's fields.")
        for name in self._finetune.recipe.required_fields:
            if name in fields and is_empty(fields[name]):
                raise RequestError(f"{self._row.place} has nothing for {name!r}, which the recipe needs.")
        return fields

    def _prompt(self, implied: str | list[Message] | None) -> Any:
        """Messages, a text, or another input of `Model`'s, such as token ids."""
        if isinstance(implied, list):
            return implied
        cells = self._cells
        messages = cells.take("messages", is_structured)
        if is_structured(messages):
            return read_chat(messages)
        prompt = cells.take("prompt") if messages is None else messages
        if prompt is None:
            prompt = cells.take("messages")  # which holds plain text
        if is_chat(prompt):
            return read_chat(prompt)

        instruction = cells.take("instruction")
        body = cells.take("input")
        if prompt is None and body is None:
            body = cells.take("text", lambda text: self._is_input(text, instruction))
        parts = [part for part in (instruction, prompt, body) if part is not None]
        if not parts:
            return implied
        if len(parts) == 1 and isinstance(parts[0], list | dict):
            return read_chat(parts[0]) if is_chat(parts[0]) else parts[0]
        parts.append(cells.take("context"))
        return PART_SEPARATOR.join(as_text(part) for part in parts if part is not None)

    def _is_input(self, text: Any, instruction: Any) -> bool:
        """Beside other columns, `text` is often the whole example as it was trained, with the answer."""
        cells = self._cells
        if cells.has("output") and any(map(cells.has, ("messages", "prompt", "input"))):
            return False
        return instruction is None or as_text(instruction).strip() not in as_text(text)

    def _with_earlier_turns(self, given: Any) -> Input:
        """With the system message and the history."""
        is_text = isinstance(given, str)
        if self._raw and is_text:
            return given
        if not is_text and not is_chat(given):
            if self._system is not None:
                raise RequestError("--system goes with a text or a chat, which this row's input is not.")
            return given
        history = self._cells.take("history", is_structured)
        turns = [] if history is None else conversations.read_history(history)
        turns += [] if is_text else given
        system = self._system
        if system is not None:
            turns = [turn for turn in turns if turn["role"] not in ("system", "developer")]
        elif not any(turn["role"] == "system" for turn in turns):
            system = self._cells.take("system")
        if system:
            turns.insert(0, {"role": "system", "content": as_text(system)})
        return self._finetune.as_input(given, turns) if is_text else turns

    def _options(self) -> dict[str, Any]:
        options = {}
        tools = self._cells.take("tools", is_structured)
        if tools and (definitions := conversations.read_tools(tools)):
            options["tools"] = definitions
        if variables := self._cells.take("chat_template_kwargs"):
            options["chat_template_kwargs"] = conversations.decoded(variables, "chat_template_kwargs")
        return options

    def _answer(self) -> _Replies:
        cells = self._cells
        output = cells.take("output")
        if output is not None:
            is_bad = _is_bad_mark(cells.take("label", _is_bad_mark))
            return _Replies(None if is_bad else reply_in(output))
        label = cells.take("label")
        return _Replies() if label is None else _Replies(reply_in(as_text(label).strip()), is_label=True)

    def _preference(self, has_fields: bool) -> _Replies:
        """Each of the two may begin with the prompt, which then needs no column of its own."""
        cells = self._cells
        chosen = cells.take("chosen")
        if chosen is None:
            return _Replies()
        rejected = cells.take("rejected")
        if is_chat(chosen) and read_chat(chosen)[0]["role"] != "assistant":
            prompt, reference = split_off_reply(read_chat(chosen))
            if not is_chat(rejected):
                return _Replies(reference, reply_in(rejected), prompt=prompt)
            other_prompt, worse = split_off_reply(read_chat(rejected))
            if other_prompt not in (prompt, []):
                raise RequestError(f"{self._row.place} has different prompts in its chosen and its rejected chat.")
            return _Replies(reference, worse, prompt=prompt)
        if not has_fields and not any(map(cells.has, ("instruction", *RIVAL_ROLES))):
            return _split_texts(as_text(chosen), as_text(rejected or ""))
        return _Replies(reply_in(chosen), reply_in(rejected))


def _is_bad_mark(label: Any) -> bool:
    """KTO's label for an answer that the model should not give."""
    return label is False or (isinstance(label, str) and label.strip().lower() == "false")


def reply_in(value: Any) -> Message | None:
    if is_empty(value):
        return None
    return first_reply(read_chat(value)) if is_chat(value) else {"role": "assistant", "content": as_text(value)}


def _split_texts(chosen: str, rejected: str) -> _Replies:
    """At the last space before they differ."""
    prompt, _, _ = chosen[: shared_length(chosen, rejected)].rpartition(" ")
    return _Replies(reply_in(chosen.removeprefix(prompt)), reply_in(rejected.removeprefix(prompt)), prompt=prompt)
