"""A batch's output file: one line for each row, in order. A kill at any moment loses no finished line.

New rows are appended. A retried row belongs in the middle, so its line goes to a journal beside the file first.
When the retries are done, a copy with those lines in place replaces the file in one step.
"""

import codecs
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from budwood.cli.batch.lines import MARK, JsonLines, Line, Storage
from budwood.errors import BudwoodError

log = logging.getLogger("budwood")

JOURNAL = JsonLines()  # whatever the file's own format
JOURNAL_INDEX = "index"  # in a journal, a line's mark also says which row it is for, counted from 0


class Output:
    def __init__(self, path: Path, storage: Storage, closing: ExitStack) -> None:
        self._path = path
        self._closing = closing
        self._real_path = path.resolve()  # a link stays a link
        self._journal_path = self._real_path.with_name(f".{self._real_path.name}.retried")
        self._file = self._open_locked(self._real_path)
        self._storage = storage
        self._file.seek(0)
        if storage.head and self._file.readline().removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            log.warning("%s already holds JSON Lines, so it goes on as that. For CSV, name a new file.", path)
            self._storage = JsonLines()

    def lines(self) -> Iterator[Line]:
        return self._storage.read(self._file, self._path)

    def journal(self) -> dict[int, Line]:
        """What an interrupted run had retried, by the row's index."""
        if not self._journal_path.exists():
            return {}
        with self._journal_path.open("rb") as file:
            return {line.values[MARK].pop(JOURNAL_INDEX, -1): line for line in JOURNAL.read(file, self._journal_path)}

    def keep_through(self, last: Line | None) -> None:
        """Drops what follows the last whole line: one that was cut off, or blank ones."""
        _keep_through(self._file, last)
        if not last:
            self._file.write(self._storage.head)

    def append(self, values: Mapping[str, Any]) -> None:
        self._file.write(self._storage.encode(values))
        self._file.flush()

    def replace(self, retried: Iterator[tuple[int, dict[str, Any]]], recovered: Mapping[int, Line]) -> None:
        """Puts new lines in the place of failed ones, each by its row's index. `recovered` are from the journal."""
        new_lines = {index: self._storage.encode(line.values) for index, line in recovered.items()}
        with self._journal_path.open("a+b") as journal:
            shutil.copymode(self._real_path, self._journal_path)  # it is as private as the file
            _keep_through(journal, max(recovered.values(), key=lambda line: line.number, default=None))
            for index, values in retried:
                journal.write(JOURNAL.encode({**values, MARK: values[MARK] | {JOURNAL_INDEX: index}}))
                journal.flush()
                new_lines[index] = self._storage.encode(values)
        self._rewrite(new_lines)

    def discard_journal(self) -> None:
        self._journal_path.unlink(missing_ok=True)

    def _rewrite(self, new_lines: Mapping[int, bytes]) -> None:
        copy_path = self._real_path.with_name(f".{self._real_path.name}.rewritten")
        copy_path.unlink(missing_ok=True)  # a killed run may have left one
        copy = self._open_locked(copy_path)  # so that the file is never without its lock
        shutil.copymode(self._real_path, copy_path)
        copy.write(self._storage.head)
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
def open_output(target: Path, source: Path, storage: Storage) -> Iterator[Output]:
    try:
        if target.exists() and (not target.is_file() or target.samefile(source)):
            raise BudwoodError(f"{target} is the input, or no regular file. Name another file for the output.")
        with ExitStack() as closing:
            yield Output(target, storage, closing)
    except BlockingIOError as error:
        raise BudwoodError(f"Another batch is writing {target}.") from error
    except OSError as error:
        name = error.filename or target
        raise BudwoodError(f"Cannot write {name}: {error.strerror}. The same command resumes.") from error


def _keep_through(file: BinaryIO, last: Line | None) -> None:
    length = last.end_offset if last else 0
    if file.seek(0, os.SEEK_END) != length:
        file.truncate(length)
    if last and not last.data.endswith(b"\n"):
        file.write(b"\n")
        file.flush()
