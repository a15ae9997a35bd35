"""A batch's output file: one line for each row, in order. A kill at any moment loses no finished line.

New rows are appended. A retried row belongs in the middle, so its line goes to a journal beside the file first.
When the retries are done, a copy with those lines in place replaces the file in one step.
"""

import codecs
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from budwood.errors import BudwoodError
from budwood.text.files import not_utf8

FORMAT_VERSION = 2
MARK = "budwood"  # the first key of each line, with the format's version and the row's id
OPENING = b'{"budwood": {'
JOURNAL_INDEX = "index"  # in a journal, a line's mark also says which row it is for, counted from 0


class Line(NamedTuple):
    path: Path
    number: int  # in its file, counted from 1
    end_offset: int  # in bytes
    data: bytes  # as stored
    values: dict[str, Any]

    @property
    def failed(self) -> bool:
        return "error" in self.values and "generated_text" not in self.values

    def refusal(self, reason: str) -> BudwoodError:
        return _refusal(self.path, self.number, reason)


class Output:
    def __init__(self, path: Path, closing: ExitStack) -> None:
        self._path = path
        self._closing = closing
        self._real_path = path.resolve()  # a link stays a link
        self._journal_path = self._real_path.with_name(f".{self._real_path.name}.retried")
        self._file = self._open_locked(self._real_path)

    def lines(self) -> Iterator[Line]:
        return _read_lines(self._file, self._path)

    def journal(self) -> dict[int, Line]:
        """What an interrupted run had retried, by the row's index."""
        if not self._journal_path.exists():
            return {}
        with self._journal_path.open("rb") as file:
            return {line.values[MARK].pop(JOURNAL_INDEX, -1): line for line in _read_lines(file, self._journal_path)}

    def keep_through(self, last: Line | None) -> None:
        """Drops what follows the last whole line: one that was cut off, or blank ones."""
        _keep_through(self._file, last)

    def append(self, values: Mapping[str, Any]) -> None:
        self._file.write(_encode(values))
        self._file.flush()

    def replace(self, retried: Iterator[tuple[int, dict[str, Any]]], recovered: Mapping[int, Line]) -> None:
        """Puts new lines in the place of failed ones, each by its row's index. `recovered` are from the journal."""
        new_lines = {index: _encode(line.values) for index, line in recovered.items()}
        with self._journal_path.open("a+b") as journal:
            shutil.copymode(self._real_path, self._journal_path)  # it is as private as the file
            _keep_through(journal, max(recovered.values(), key=lambda line: line.number, default=None))
            for index, values in retried:
                journal.write(_encode({**values, MARK: values[MARK] | {JOURNAL_INDEX: index}}))
                journal.flush()
                new_lines[index] = _encode(values)
        self._rewrite(new_lines)

    def discard_journal(self) -> None:
        self._journal_path.unlink(missing_ok=True)

    def _rewrite(self, new_lines: Mapping[int, bytes]) -> None:
        copy_path = self._real_path.with_name(f".{self._real_path.name}.rewritten")
        copy_path.unlink(missing_ok=True)  # a killed run may have left one
        copy = self._open_locked(copy_path)  # so that the file is never without its lock
        shutil.copymode(self._real_path, copy_path)
        for index, line in enumerate(self.lines()):
            copy.write(new_lines.get(index, line.data))
        copy.flush()
        os.fsync(copy.fileno())
        copy_path.replace(self._real_path)
        self._file = copy

    def _open_locked(self, path: Path) -> BinaryIO:
        file = self._closing.enter_context(path.open("a+b"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # another batch has just replaced it
            raise BlockingIOError
        return file


@contextmanager
def open_output(target: Path, source: Path) -> Iterator[Output]:
    try:
        if target.exists() and (not target.is_file() or target.samefile(source)):
            raise BudwoodError(f"{target} is the input, or no regular file. Name another file for the output.")
        with ExitStack() as closing:
            yield Output(target, closing)
    except BlockingIOError as error:
        raise BudwoodError(f"Another batch is writing {target}.") from error
    except OSError as error:
        name = error.filename or target
        raise BudwoodError(f"Cannot write {name}: {error.strerror}. The same command resumes.") from error


def _encode(values: Mapping[str, Any]) -> bytes:
    return json.dumps(values, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _keep_through(file: BinaryIO, last: Line | None) -> None:
    length = last.end_offset if last else 0
    if file.seek(0, os.SEEK_END) != length:
        file.truncate(length)
    if last and not last.data.endswith(b"\n"):
        file.write(b"\n")
        file.flush()


def _read_lines(file: BinaryIO, path: Path) -> Iterator[Line]:
    """Skips blank lines, and a last one that was cut off. Refuses any other that a batch did not write."""
    file.seek(0)
    end_offset = 0
    for number, data in enumerate(file, 1):
        end_offset += len(data)
        content = data.removeprefix(codecs.BOM_UTF8).strip()
        if not content:
            continue
        if _is_cut_off(content):
            if any(later.strip() for later in file):
                raise _refusal(path, number, "is damaged")
            return
        yield Line(path, number, end_offset, data, _parse(content, path, number))


def _is_cut_off(content: bytes) -> bool:
    """Whether it is the start of one of our lines. An editor may have added a newline since."""
    if not (content.startswith(OPENING) or OPENING.startswith(content)):
        return False
    try:
        json.JSONDecoder().raw_decode(content.decode(errors="replace"))
    except (ValueError, RecursionError):
        return b"\r" not in content  # with that line ending, it is many lines
    return False


def _parse(content: bytes, path: Path, number: int) -> dict[str, Any]:
    try:
        values = json.loads(content.decode())
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    except (ValueError, RecursionError) as error:
        raise _refusal(path, number, "is not one JSON object") from error
    mark = values.get(MARK) if isinstance(values, dict) else None
    if not isinstance(mark, dict) or not isinstance(mark.get("version"), int):
        raise _refusal(path, number, "lacks the format version that a batch writes")
    if mark["version"] > FORMAT_VERSION:
        raise _refusal(path, number, f"has format version {mark['version']}, which needs a newer budwood")
    return values


def _refusal(path: Path, number: int, reason: str) -> BudwoodError:
    return BudwoodError(f"{path} exists, and its line {number} {reason}. Name another file, or remove it.")
