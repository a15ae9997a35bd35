"""The rows of a file of JSON Lines, a JSON array, CSV or Parquet, read one at a time."""

import json
import math
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from budwood.data.rows import MAX_LINE_CHARACTERS, Row
from budwood.data.tables import table_rows
from budwood.errors import BudwoodError, first_line, needs_extra
from budwood.text.files import ENCODING, not_utf8

PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
PARQUET_ROWS_AT_ONCE = 256
_JSON_OPENING = re.compile(r"\s*(\{|\[\s*(\{|$))")


def read_rows(path: Path, known_columns: Collection[str] = ()) -> Iterator[Row]:
    """Blank rows are skipped. `known_columns`, in lower case, help to tell a table's header from a title above it."""
    try:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            yield from _parquet_rows(path)
        else:
            with path.open(encoding=ENCODING) as file:
                yield from _text_rows(_lines(file, path), path, known_columns)
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    except OSError as error:
        raise BudwoodError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from error


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    longest = -1 if path.suffix.lower() == ".json" else MAX_LINE_CHARACTERS  # an array may be all on one line
    while line := file.readline(longest):
        if len(line) == longest:
            raise BudwoodError(f"{path} has a line of more than {MAX_LINE_CHARACTERS} characters.")
        if "\0" in line:
            raise not_utf8(path)
        yield line


def _text_rows(lines: Iterator[str], path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    blank_lines, first = next(((index, line) for index, line in enumerate(lines) if line.strip()), (0, ""))
    lines = chain([first], lines)
    suffix = path.suffix.lower()
    is_json = suffix in (".json", *JSON_LINES_SUFFIXES) or (suffix not in TABLE_SUFFIXES and _JSON_OPENING.match(first))
    if not is_json:
        return table_rows(lines, blank_lines, path, known_columns)
    if _opens_array(first, suffix):
        return _array_rows("\n" * blank_lines + "".join(lines), path)
    return _json_lines_rows(lines, blank_lines)


def _opens_array(first: str, suffix: str) -> bool:
    """In JSON Lines, a line may itself be a list, such as one chat's messages."""
    if suffix in JSON_LINES_SUFFIXES:
        return first.strip() == "["
    return first.lstrip().startswith("[")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def as_values(value: Any) -> dict[str, Any]:
    """A row that is no object is an input by itself."""
    return value if isinstance(value, dict) else {"inputs": value}


def _json_lines_rows(lines: Iterator[str], skipped_lines: int) -> Iterator[Row]:
    for number, line in enumerate(lines, skipped_lines + 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line.lstrip("\ufeff"), parse_constant=_refuse_constant)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield Row(number, {"line": line.rstrip("\n")}, f"Line {number} is not JSON: {cause}.")
        else:
            yield Row(number, as_values(value))


def _array_rows(text: str, path: Path) -> Iterator[Row]:
    try:
        items = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise BudwoodError(f"{path} is not one JSON array: {first_line(error)}.") from error
    for number, item in enumerate(items, 1):
        yield Row(number, as_values(item), unit="Row")


def _parquet_rows(path: Path) -> Iterator[Row]:
    with needs_extra("parquet", f"Reading {path}"):
        from pyarrow import ArrowException, parquet
    try:
        with path.open("rb") as file:
            batches = parquet.ParquetFile(file).iter_batches(PARQUET_ROWS_AT_ONCE)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield Row(number, {name: _as_json(value) for name, value in record.items()}, unit="Row")
    except ArrowException as error:
        raise BudwoodError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def _as_json(value: Any) -> Any:
    """Parquet gives each object every key that its column has in any row, with nulls. Those are dropped again."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and math.isnan(value):  # pandas' empty cell
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | float | None) else str(value)
