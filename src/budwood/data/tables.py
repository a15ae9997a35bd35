"""CSV as spreadsheets save it: with any of four separators, and perhaps a title above the header."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from budwood.data.rows import MAX_LINE_CHARACTERS, Row, column_key
from budwood.errors import BudwoodError

SEPARATORS = ",;\t|"
SEPARATOR_HINT = "sep="  # Excel may name the separator in a line above the header
LINES_SEARCHED_FOR_HEADER = 20
LONGEST_COLUMN_NAME = 64


class _Record(NamedTuple):
    """One of a file's first rows, which may be its header."""

    first_line: int  # counted from 0
    cells: list[str]
    separator: str

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def holds_names(self) -> bool:
        """Rather than numbers or sentences."""
        return all(
            len(cell) <= LONGEST_COLUMN_NAME and any(map(str.isalpha, cell)) and not cell.endswith((".", "?", "!"))
            for cell in self.filled
        )

    def names_any(self, columns: Collection[str]) -> bool:
        return any(column_key(cell) in columns for cell in self.filled)


def table_rows(lines: Iterator[str], skipped_lines: int, path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    top = list(islice(lines, LINES_SEARCHED_FOR_HEADER))
    separators = SEPARATORS
    if named := _named_separator(top[0]):
        separators = named
        top[0] = "\n"
    headers = (_find_header(_records(top, separator), known_columns) for separator in separators)
    found = max(filter(None, headers), key=lambda one: (one.names_any(known_columns), len(one.cells)), default=None)
    if not found:
        return
    skipped_lines += found.first_line
    reader = csv.reader(
        chain(top[found.first_line :], lines),
        delimiter=found.separator,
        skipinitialspace=f"{found.separator} " in top[found.first_line],
        strict=True,
    )
    try:
        header = _read_header(next(reader), path)
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _row(skipped_lines + reader.line_num, header, cells, found.separator)
    except csv.Error as error:
        number = skipped_lines + reader.line_num
        raise BudwoodError(f"{path} has a misplaced quote at or before line {number}.") from error


def _named_separator(line: str) -> str | None:
    return next((one for one in SEPARATORS if line.lower().startswith(SEPARATOR_HINT + one)), None)


def _records(lines: list[str], separator: str) -> list[_Record]:
    """Those that are not blank, however they were saved."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    records = []
    first_line = 0
    with suppress(csv.Error):  # it is reported when the rows are read
        for cells in reader:
            if any(cell.strip(f"{SEPARATORS} ") for cell in cells):
                records.append(_Record(first_line, cells, separator))
            first_line = reader.line_num
    return records


def _find_header(records: list[_Record], known_columns: Collection[str]) -> _Record | None:
    for index, record in enumerate(records):
        if not _is_title(record, records[index + 1 :], known_columns):
            return record
    return None


def _is_title(record: _Record, below: list[_Record], known_columns: Collection[str]) -> bool:
    """A title has fewer cells filled than the header, and a row of names follows it."""
    filled_count = len(record.filled)
    is_lone_cell = filled_count == 1 and bool(record.cells[0].strip())
    is_known = record.names_any(known_columns)
    wider = next((other for other in below if len(other.filled) > filled_count), None)
    if wider and wider.holds_names:
        is_padded = len(record.cells) >= len(wider.cells)  # as a spreadsheet saves a title
        is_next = wider is below[0]
        if wider.names_any(known_columns) and (not is_known or (is_lone_cell and (is_padded or is_next))):
            return True
        if is_lone_cell and is_padded and (is_next or not is_known):
            return True
    # Above a table of one column
    return not is_known and is_lone_cell and any(one.holds_names and one.names_any(known_columns) for one in below)


def _read_header(cells: list[str], path: Path) -> list[str]:
    header = [cell.strip() for cell in cells]
    for name, count in Counter(header).items():
        if name and count > 1:
            raise BudwoodError(f"{path} has two columns named {name!r}.")
    return header


def _row(number: int, header: list[str], cells: list[str], separator: str) -> Row:
    values = {}
    for place, (heading, cell) in enumerate(zip_longest(header, cells, fillvalue=""), 1):
        if heading or cell:
            values[heading or f"column {place}"] = cell
    if any(cells[len(header) :]):
        fault = f"Line {number} has more cells than the header. Put quotes around a cell with {separator!r} in it."
        return Row(number, values, fault)
    return Row(number, values)
