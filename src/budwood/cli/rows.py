"""The rows of a JSON Lines or CSV file, read one at a time."""

import csv
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from budwood.errors import BudwoodError
from budwood.text.files import ENCODING, not_utf8

MAX_LINE = 16_000_000  # characters
SEPARATORS = ",;\t|"


class Row(NamedTuple):
    line: int
    values: dict[str, Any]
    error: str | None = None

    @property
    def columns(self) -> dict[str, Any]:
        """Also by their names in lower case. An exact name wins."""
        return {name.strip().lower(): value for name, value in self.values.items()} | self.values


def read_rows(path: Path) -> Iterator[Row]:
    """Blank rows are skipped."""
    try:
        with path.open(encoding=ENCODING) as file:
            lines = _lines(file, path)
            number, first = next(((number, line) for number, line in enumerate(lines) if line.strip()), (0, ""))
            suffix = path.suffix.lower()
            is_json = suffix in (".jsonl", ".ndjson", ".json") or (
                suffix not in (".csv", ".tsv") and first.lstrip()[:1] == "{"
            )
            if is_json and first.lstrip().startswith("[") and suffix == ".json":
                raise BudwoodError(f"{path} is one JSON array. Save it as JSON Lines: one object on each line.")
            yield from (_json_rows if is_json else _csv_rows)(chain([first], lines), number, path)
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    except OSError as error:
        raise BudwoodError(f"Cannot read {path}: {error.strerror}.") from error


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise BudwoodError(f"{path} has a line of more than {MAX_LINE} characters.")
        if "\0" in line:
            raise not_utf8(path)
        yield line


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def _json_rows(lines: Iterator[str], skipped: int, path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines, skipped + 1):
        if line.strip():
            try:
                value = json.loads(line.lstrip("\ufeff"), parse_constant=_refuse_constant)
                yield Row(number, value if isinstance(value, dict) else {"inputs": value})
            except (ValueError, RecursionError) as error:
                yield Row(
                    number, {"line": line.rstrip("\n")}, f"Line {number} is not JSON: {getattr(error, 'msg', error)}."
                )


def _csv_rows(lines: Iterator[str], skipped: int, path: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE)
    first = next(lines)
    if first.lower().startswith("sep=") and first[4:5] in SEPARATORS:  # Excel's way to say so
        separator, skipped = first[4], skipped + 1
    else:
        separator = max(SEPARATORS, key=lambda one: len(next(csv.reader([first], delimiter=one), [])))
        lines = chain([first], lines)
    reader, header = (
        csv.reader(lines, delimiter=separator, skipinitialspace=f"{separator} " in first, strict=True),
        None,
    )
    try:
        for cells in reader:
            number = skipped + reader.line_num
            if not any(cell.strip() for cell in cells):
                continue
            if header is None:
                header = [cell.strip() for cell in cells]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise BudwoodError(f"{path} has two columns named {twice[0]!r}.")
                continue
            names = [name or f"column {place}" for place, name in enumerate(chain(header, [""] * len(cells)), 1)]
            cells += [""] * (len(header) - len(cells))
            values = {name: cell for name, cell in zip(names, cells, strict=False) if cell or name in header}
            fault = f"Line {number} has more cells than the header. Put quotes around a cell with {separator!r} in it."
            yield Row(number, values, fault if any(cells[len(header) :]) else None)
    except csv.Error as error:
        raise BudwoodError(f"{path} has a misplaced quote at or before line {skipped + reader.line_num}.") from error
