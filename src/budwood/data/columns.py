"""Which column of a row plays which role."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from budwood.data.rows import Row, column_key, is_empty

ROLES = {  # each with the columns that play it by default. The first that is filled wins.
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "instruction": ("instruction",),
    "prompt": ("inputs", "prompt", "question", "query"),
    "input": ("input",),
    "text": ("text",),
    "context": ("context",),
    "tools": ("tools",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "output": ("output", "completion", "response", "answer", "target", "reference"),
    "label": ("label_text", "label", "kto_tag"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    # Only for classifiers and embedding models
    "sentence": ("sentence", "sentence1", "anchor"),
    "positive": ("positive", "sentence2", "passage", "document"),
    "negative": ("negative",),
    "score": ("score", "labels"),
}
ROLE_OF_NAME = {name: role for role, names in ROLES.items() for name in names}
RIVAL_ROLES = ("messages", "prompt", "input", "text")  # a column that is named for one stands for them all
RIVAL_REFERENCES = ("output", "label")  # the same holds for these
INPUT_NAMES = tuple(name for role in ("instruction", *RIVAL_ROLES) for name in ROLES[role])


class Cells:
    """A row's cells by their roles. It notes each column that is taken, so that the others can be named."""

    def __init__(self, row: Row, named: Mapping[str, str], fields: Collection[str]) -> None:
        """`named` gives the user's column for a role or for one of a recipe's `fields`, and "" for none."""
        self._row = row
        self._named_fields = {field: named[column_key(field)] for field in fields if column_key(field) in named}
        self._named_roles = {ROLE_OF_NAME[name]: column for name, column in named.items() if name in ROLE_OF_NAME}
        self._reserved = {row.find(column) for column in named.values() if column}
        self._fields = fields
        self.taken: dict[str, str] = {}  # the role of each column

    def is_named(self, role: str) -> bool:
        return bool(self._named_roles.get(role))

    def _columns(self, role: str) -> list[str]:
        if role in self._named_roles:
            found = [self._row.find(self._named_roles[role])] if self.is_named(role) else []
        elif any(role in rivals and any(map(self.is_named, rivals)) for rivals in (RIVAL_ROLES, RIVAL_REFERENCES)):
            found = []
        else:
            found = [column for column in map(self._row.find, ROLES[role]) if column not in self._reserved]
        return [column for column in found if column is not None and column not in self.taken]

    def has(self, role: str) -> bool:
        """Even if it is empty."""
        return bool(self._columns(role))

    def take(self, role: str, accepts: Callable[[Any], bool] = lambda _: True) -> Any:
        """None if no column for it is filled with a value that it `accepts`."""
        for column in self._columns(role):
            value = self._row.values[column]
            if not is_empty(value) and (self.is_named(role) or accepts(value)):
                self.taken[column] = role
                return value
        return None

    def take_fields(self) -> dict[str, Any]:
        """Those of the recipe's fields that the row has."""
        if not self._named_fields and any(map(self.is_named, RIVAL_ROLES)):
            return {}
        values = {}
        for field in self._fields:
            name = self._named_fields.get(field, field)
            column = self._row.find(name) if name else None
            if column is not None and (field in self._named_fields or column not in self._reserved):
                self.taken[column] = field
                values[field] = self._row.values[column]
        return values
