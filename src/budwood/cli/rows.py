"""The rows of a JSON Lines or CSV file, read one at a time."""

import csv
import json
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from budwood.errors import BudwoodError
from budwood.text.files import ENCODING, not_utf8

MAX_LINE_CHARACTERS = 16_000_000
SEPARATORS = ",;\t|"
SEPARATOR_HINT = "sep="  # Excel may name the separator in a line above the header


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
            blank_lines, first = next(((index, line) for index, line in enumerate(lines) if line.strip()), (0, ""))
            lines = chain([first], lines)
            if _is_json_lines(path, first):
                yield from _json_rows(lines, blank_lines)
            else:
                yield from _csv_rows(lines, blank_lines, path)
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    except OSError as error:
        raise BudwoodError(f"Cannot read {path}: {error.strerror}.") from error


def _is_json_lines(path: Path, first_line: str) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".json" and first_line.lstrip().startswith("["):
        raise BudwoodError(f"{path} is one JSON array. Save it as JSON Lines: one object on each line.")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    return suffix not in (".csv", ".tsv") and first_line.lstrip().startswith("{")


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise BudwoodError(f"{path} has a line of more than {MAX_LINE_CHARACTERS} characters.")
        if "\0" in line:
            raise not_utf8(path)
        yield line


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def _json_rows(lines: Iterator[str], skipped_lines: int) -> Iterator[Row]:
    for number, line in enumerate(lines, skipped_lines + 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line.lstrip("\ufeff"), parse_constant=_refuse_constant)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield Row(number, {"line": line.rstrip("\n")}, f"Line {number} is not JSON: {cause}.")
        else:
            yield Row(number, value if isinstance(value, dict) else {"inputs": value})


def _named_separator(line: str) -> str | None:
    return next((one for one in SEPARATORS if line.lower().startswith(SEPARATOR_HINT + one)), None)


def _likeliest_separator(header_line: str) -> str:
    def cell_count(separator: str) -> int:
        return len(next(csv.reader([header_line], delimiter=separator), []))

    return max(SEPARATORS, key=cell_count)


def _csv_rows(lines: Iterator[str], skipped_lines: int, path: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    first = next(lines)
    separator = _named_separator(first)
    if separator:
        skipped_lines += 1
    else:
        separator = _likeliest_separator(first)
        lines = chain([first], lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=f"{separator} " in first, strict=True)
    filled_rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = _read_header(next(filled_rows, []), path)
        for cells in filled_rows:
            yield _csv_row(skipped_lines + reader.line_num, header, cells, separator)
    except csv.Error as error:
        number = skipped_lines + reader.line_num
        raise BudwoodError(f"{path} has a misplaced quote at or before line {number}.") from error


def _read_header(cells: list[str], path: Path) -> list[str]:
    header = [cell.strip() for cell in cells]
    for name in header:
        if name and header.count(name) > 1:
            raise BudwoodError(f"{path} has two columns named {name!r}.")
    return header


def _csv_row(number: int, header: list[str], cells: list[str], separator: str) -> Row:
    values = {}
    for place, (heading, cell) in enumerate(zip_longest(header, cells, fillvalue=""), 1):
        name = heading or f"column {place}"
        if cell or name in header:
            values[name] = cell
    if any(cells[len(header) :]):
        fault = f"Line {number} has more cells than the header. Put quotes around a cell with {separator!r} in it."
        return Row(number, values, fault)
    return Row(number, values)
