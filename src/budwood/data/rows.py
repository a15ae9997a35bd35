"""One row of a data file, whatever the file's format."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

MAX_LINE_CHARACTERS = 16_000_000


def column_key(name: str) -> str:
    """What the spellings of a column's name have in common."""
    return name.strip().lower()


@dataclass(frozen=True)
class Row:
    number: int  # counted from 1
    values: dict[str, Any]
    error: str | None = None
    unit: str = "Line"  # what `number` counts. It is "Row" where a row has no line of its own.

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"

    @cached_property
    def _names(self) -> dict[str, str]:
        return {column_key(name): name for name in self.values}

    def find(self, name: str) -> str | None:
        """The column of that name in any letter case, as the file spells it. An exact name wins."""
        return name if name in self.values else self._names.get(column_key(name))

    def get(self, name: str) -> Any:
        column = self.find(name)
        return None if column is None else self.values[column]


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list) and not value)
