"""A batch's output as CSV. The last column holds each row's mark, so a row that has one was written to its end."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from budwood.cli.batch.lines import MARK, NO_VERSION, Line, as_json, check_version, refusal
from budwood.data.rows import MAX_LINE_CHARACTERS
from budwood.data.tables import SEPARATORS
from budwood.text.files import not_utf8

TEXT_SIGN = "'"  # before a cell, it keeps a spreadsheet from running that as a formula
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_MARK_CELL = re.compile(r"v(?P<version>\d{1,9})-(?P<id>[0-9a-f]{16})")  # no spreadsheet takes it for a number
_UNDECODED = re.compile("[\udc80-\udcff]")


class Spreadsheet:
    def __init__(self, columns: Sequence[str]) -> None:
        """A file that exists keeps its own separator and order of columns, and any that its owner has added."""
        self._needed = [_cell(name) for name in (*columns, MARK)]
        self._columns = self._needed
        self._separator = ","
        self.head = codecs.BOM_UTF8 + self._record(self._columns)  # without that mark, Excel misreads UTF-8

    def encode(self, values: Mapping[str, Any]) -> bytes:
        cells = {_cell(name): _cell(value) for name, value in values.items()}
        cells[MARK] = f"v{values[MARK]['version']}-{values[MARK]['id']}"
        return self._record(cells.get(name, "") for name in self._columns)

    def _record(self, cells: Iterable[str]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._separator, quoting=csv.QUOTE_ALL).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")

    def read(self, file: BinaryIO, path: Path) -> Iterator[Line]:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        file.seek(0)
        if self.head.startswith(file.read(len(self.head) + 1)):  # no more than the header was written
            return
        file.seek(0)
        first = file.readline().decode("utf-8-sig", errors="replace")
        self._separator = max(SEPARATORS, key=first.count)
        file.seek(0)
        records = self._records(file, path)
        header = next(records, None)
        self._read_header(header, path)
        for record in records:
            cells = dict(zip(self._columns, record.values["cells"], strict=False))
            mark = _MARK_CELL.fullmatch(cells.get(MARK, ""))
            if not mark and record.data.startswith(b'"') and not record.data.endswith(b"\n"):
                return  # cut off between two cells
            if not mark:
                raise record.refusal(NO_VERSION)
            check_version(int(mark["version"]), path, record.number)
            values = {MARK: {"version": int(mark["version"]), "id": mark["id"]}, "error": cells.get("error") or None}
            yield record._replace(values=values)

    def _read_header(self, header: Line | None, path: Path) -> None:
        if not header or MARK not in header.values["cells"]:
            raise refusal(path, 1, "is not the header that a batch writes")
        self._columns = header.values["cells"]
        present = set(self._columns)
        if missing := [name for name in self._needed if name not in present]:
            raise header.refusal(f"lacks the column {missing[0]!r}")
        self.head = header.data if header.data.endswith(b"\n") else header.data + b"\r\n"

    def _records(self, file: BinaryIO, path: Path) -> Iterator[Line]:
        """Each has its `cells` as its only value."""
        stored: list[bytes] = []  # the lines of the record being read
        has_ended = False

        def texts() -> Iterator[str]:
            nonlocal has_ended
            for data in file:
                stored.append(data)
                yield data.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape")
            has_ended = True

        reader = csv.reader(texts(), delimiter=self._separator, strict=True)
        end_offset = 0
        try:
            for cells in reader:
                data = b"".join(stored)
                stored.clear()
                end_offset += len(data)
                if any(map(_UNDECODED.search, cells)):
                    raise not_utf8(path)
                if any(cell.strip() for cell in cells):
                    yield Line(path, reader.line_num, end_offset, data, {"cells": cells})
        except csv.Error as error:
            is_cut_off = has_ended and stored[0].startswith(b'"')  # within a cell
            if not is_cut_off:
                raise refusal(path, reader.line_num, "is damaged") from error


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else as_json(value)
    return TEXT_SIGN + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
