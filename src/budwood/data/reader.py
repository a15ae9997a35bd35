"""A data file with the user's word on how to read it, and the one line that says how it was read."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from budwood.api import Finetune
from budwood.data.columns import INPUT_NAMES, ROLE_OF_NAME, ROLES, Cells
from budwood.data.examples import Example, ExampleMaker
from budwood.data.files import as_values, read_rows
from budwood.data.pooled_examples import PooledExampleMaker
from budwood.data.rows import Row, column_key, is_empty
from budwood.errors import BudwoodError, RequestError, suggestion

Data = str | os.PathLike[str] | Iterable[Any]  # a file, or its rows
COLUMNS_LISTED = 10
LONGEST_LISTED_NAME = 40
MEANINGS = {  # of roles, in the line that says how a file was read. Any other role is a part of the prompt.
    "system": "the system message", "history": "earlier turns", "tools": "the tools",
    "chat_template_kwargs": "the template's variables", "output": "the reference", "label": "the label",
    "chosen": "the reference", "rejected": "the rejected answer", "score": "the label",
    "positive": "the match", "negative": "a wrong match",
}  # fmt: skip
PROMPT = "the prompt"
PROMPT_AND_REFERENCE = "the prompt, with its last answer as the reference"


@dataclass
class Survey:
    """What one pass over all the rows found."""

    row_count: int = 0
    columns: dict[str, None] = field(default_factory=dict)  # in order
    filled: set[str] = field(default_factory=set)
    meanings: dict[str, str] = field(default_factory=dict)  # of the columns that are used

    def describe(self, name: str) -> str:
        by_meaning: dict[str, list[str]] = {}
        for column, meaning in self.meanings.items():
            by_meaning.setdefault(meaning, []).append(column)
        parts = [f"{_listed(columns, ' + ')} as {meaning}" for meaning, columns in by_meaning.items()]
        unused = [column for column in self.columns if column in self.filled and column not in self.meanings]
        unused.sort(key=lambda column: column_key(column) not in ROLE_OF_NAME)  # so those that matter are listed
        rows = "1 row" if self.row_count == 1 else f"{self.row_count} rows"
        line = f"Read {rows} of {name}: {'; '.join(parts) or 'none has an input'}."
        return f"{line} Not used: {_listed(unused, ', ')}." if unused else line


class Reader:
    def __init__(
        self, data: Data, *, columns: Mapping[str, str] | None = None, system: str | None = None, raw: bool = False
    ) -> None:
        """`columns` gives the column for a role or for a recipe's field, and "" for none.

        It refuses a file that cannot be read, so that the user need not wait for a model first.
        """
        if raw and system is not None:
            raise BudwoodError("--system goes with a chat message, not with --raw.")
        self.columns = {column_key(role): column for role, column in (columns or {}).items()}
        self.system = system
        self.raw = raw
        self._known_columns = {*ROLE_OF_NAME, *map(column_key, self.columns.values())}
        self._source: Path | list[Row]
        if isinstance(data, str | os.PathLike):
            self.name = str(data)
            self._source = Path(data)
            if self._source.exists() and not self._source.is_file():
                raise BudwoodError(f"{data} must be a regular file, since it is read more than once.")
        else:
            self.name = "the data"
            self._source = [Row(number, as_values(row), unit="Row") for number, row in enumerate(data, 1)]
        if not sum(1 for _ in self.rows()):
            raise BudwoodError(f"{self.name} has no rows.")

    def rows(self) -> Iterator[Row]:
        return read_rows(self._source, self._known_columns) if isinstance(self._source, Path) else iter(self._source)

    def example(self, row: Row, finetune: Finetune) -> Example:
        """Raises RequestError for a row that is none."""
        return self._example(row, self._cells(row, finetune), finetune)

    def _cells(self, row: Row, finetune: Finetune) -> Cells:
        return Cells(row, self.columns, finetune.recipe.fields)

    def _example(self, row: Row, cells: Cells, finetune: Finetune) -> Example:
        if row.error:
            raise RequestError(row.error)
        maker = PooledExampleMaker if finetune.readout else ExampleMaker
        return maker(row, cells, finetune, system=self.system, raw=self.raw).make()

    def survey(self, finetune: Finetune, limit: int | None = None, other_columns: Iterable[str] = ()) -> Survey:
        """Of the first `limit` rows. Call it before any are used: a recipe's fields help to find a table's header.

        It refuses a file that lacks a column that the user named, or has no input and none of `other_columns`.
        """
        self._known_columns |= set(map(column_key, finetune.recipe.fields))
        survey = Survey()
        readable_columns: dict[str, None] = {}
        for row in islice(self.rows(), limit):
            survey.row_count += 1
            survey.columns |= dict.fromkeys(row.values)
            if not row.error:
                readable_columns |= dict.fromkeys(row.values)
                survey.filled.update(name for name, value in row.values.items() if not is_empty(value))
                self._note_meanings(row, finetune, survey)
        if readable_columns:
            self._check_columns(list(readable_columns), finetune, other_columns)
        return survey

    def _note_meanings(self, row: Row, finetune: Finetune, survey: Survey) -> None:
        cells = self._cells(row, finetune)
        with suppress(RequestError):
            example = self._example(row, cells, finetune)
            fields = example.input if isinstance(example.input, Mapping) else {}
            has_answer_column = bool({"output", "label", "chosen"} & (set(cells.taken.values()) - set(fields)))
            for column, role in cells.taken.items():
                meaning = "the recipe's fields" if role in fields else MEANINGS.get(role, PROMPT)
                if role in ("output", "chosen") and finetune.readout:
                    meaning = _pooled_meaning(example, row.values[column])
                if meaning == PROMPT and example.reference and not has_answer_column:
                    survey.meanings[column] = PROMPT_AND_REFERENCE
                survey.meanings.setdefault(column, meaning)

    def _check_columns(self, found: list[str], finetune: Finetune, other_columns: Iterable[str]) -> None:
        fields = list(finetune.recipe.fields)
        sentences = ROLES["sentence"] if finetune.readout else ()
        present = set(map(column_key, found))
        field_keys = list(map(column_key, fields))
        for role, column in self.columns.items():
            if role not in ROLE_OF_NAME and role not in field_keys:
                roles = [*ROLES, *field_keys]
                hint = suggestion(role, roles) or f" The roles are {', '.join(roles)}."
                raise BudwoodError(f"--column has no role {role!r}.{hint}")
            if column and column_key(column) not in present:
                raise BudwoodError(f"{self.name} has no column {column!r}. It has: {_listed(found, ', ')}.")
        named = {role for role, column in self.columns.items() if column}
        if not (present | named) & {*INPUT_NAMES, *field_keys, "chosen", *sentences, *other_columns}:
            wanted = " or ".join(
                dict.fromkeys([*fields, "messages", "prompt", "instruction", "input", "text", *sentences])
            )
            raise BudwoodError(
                f"{self.name} needs a column named {wanted}. It has: {_listed(found, ', ')}."
                " Name one with --column input=NAME."
            )


def _pooled_meaning(example: Example, answer: Any) -> str:
    if answer in example.targets:
        return MEANINGS["label"]
    return MEANINGS["positive"] if example.match is answer else "the answer to score"


def _listed(columns: list[str], separator: str) -> str:
    shown = [repr(name[:LONGEST_LISTED_NAME]) for name in columns[:COLUMNS_LISTED]]
    listed = separator.join(shown)
    return f"{listed} and {len(columns) - len(shown)} more" if len(columns) > len(shown) else listed
