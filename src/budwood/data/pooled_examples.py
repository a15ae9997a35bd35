"""A row as an example for a classifier or an embedding model. A chat's last answer is then part of the input."""

from contextlib import suppress
from typing import Any

from budwood.api import Input, Kind
from budwood.data.conversations import is_chat
from budwood.data.examples import Example, ExampleMaker, reply_in
from budwood.data.rows import is_empty
from budwood.errors import RequestError
from budwood.text.json_text import as_text
from budwood.text.messages import Message


def as_number(cell: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(cell)
    return None


def _is_no_number(cell: Any) -> bool:
    return as_number(cell) is None


class PooledExampleMaker(ExampleMaker):
    def make(self) -> Example:
        cells = self._cells
        readout = self._finetune.readout
        assert readout
        is_embedder = readout.kind is Kind.EMBEDDER
        gives_one_score = not is_embedder and readout.dimensions == 1
        fields = {} if self._raw else cells.take_fields()
        pair = self._preference(has_fields=bool(fields)) if gives_one_score and not fields else None
        given = self._checked(fields) if fields else cells.take("sentence") or self._prompt(pair and pair.prompt)
        if is_empty(given) and not (pair and pair.reference):
            raise RequestError(f"{self._row.place} has no input.")

        match = rival = None
        if pair and pair.reference:
            rival = pair.rejected and self._answered(given, pair.rejected)
            given = self._answered(given, pair.reference)
        elif gives_one_score and not fields and (answer := reply_in(cells.take("output", _is_no_number))):
            given = self._answered(given, answer)
        elif not fields:
            given = self._with_earlier_turns(given)
        if is_embedder:
            match = cells.take("positive") or cells.take("output")
            rival = cells.take("negative")
        elif not fields:
            self._refuse_second_text()
        variables = self._options().get("chat_template_kwargs") if is_chat(given) else None
        options = {"chat_template_kwargs": variables} if variables else {}
        return Example(self._row, given, options, targets=self._targets(), match=match, rival=rival)

    def _refuse_second_text(self) -> None:
        """Nothing says how a pair was joined in training, and half of one would get a wrong label."""
        if self._cells.take("positive") is not None:
            *_, column = self._cells.taken
            raise RequestError(
                f"{self._row.place} has a second text in {column!r:.60}, and a classifier reads one. Join them in a"
                " recipe's template, or leave it out with --column positive=."
            )

    def _targets(self) -> tuple[Any, ...]:
        targets = []
        for role in ("label", "score", "output"):
            while (cell := self._cells.take(role)) is not None:
                targets.append(cell)
        return tuple(targets)

    def _answered(self, prompt: Any, answer: Message) -> Input:
        """As a chat. With `raw`, or with no chat template, texts are joined end to end."""
        if is_chat(prompt):
            return [*prompt, answer]
        if self._raw or not self._finetune.language.chat.templates:
            return as_text(prompt or "") + answer["content"]
        return [*([{"role": "user", "content": as_text(prompt)}] if prompt else []), answer]
