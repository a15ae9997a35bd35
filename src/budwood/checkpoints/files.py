"""Files that others may rewrite at any time.

They are never mapped, since touching a mapped file that has shrunk kills the process. They are read into memory of our
own, and a read counts only if the file is still as it was.
"""

import fnmatch
import hashlib
import os
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from budwood import cache
from budwood.checkpoints.locate import Source
from budwood.errors import LoadError

READ_AT_ONCE = 2**30  # bytes; macOS refuses a read of 2 GiB
HASHED_AT_ONCE = 2**20  # bytes
REMEMBERED_FROM = 2**26  # bytes; a smaller file is quick to hash again
# A file's times move in ticks, so a second change within the tick of the first leaves no trace.
TICK_SECONDS = 0.02
COARSE_TICK_SECONDS = 2  # where times are whole seconds


class ChangedError(LoadError):
    def __init__(self, name: object) -> None:
        super().__init__(f"{name} changed while it was read. Try again once it is written.")


class State(NamedTuple):
    """What changes with any write."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: str | int) -> "State":
        status = os.stat(file)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def age_seconds(self) -> float:
        return time.time() - self.changed_ns / 1e9


def find_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def states(folder: Path) -> dict[str, State]:
    """Of its files, by name. Empty while the folder is being replaced."""
    try:
        with os.scandir(folder) as entries:
            return {entry.name: State.of(entry.path) for entry in entries if entry.is_file()}
    except OSError:
        return {}


@contextmanager
def unchanged(source: Source, patterns: Iterable[str]) -> Iterator[None]:
    """Fails if one of these files changes, comes or goes meanwhile, so that all that is read belongs together."""

    def look() -> dict[str, State]:
        found = states(source.folder)
        names = [name for pattern in patterns for name in fnmatch.filter(found, pattern)]
        return {name: found[name]._replace(inode=0) for name in names}  # a mounted bucket may number its files anew

    before = look()
    try:
        yield
    finally:  # a change is also the cause of whatever else went wrong
        if look() != before:
            raise ChangedError(source.name)


class OpenFile:
    """One version of a file. It stays readable when the file is deleted, or another is moved over it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reporting():
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._state = self._settled_state()
        self.size = self._state.size
        self._rewritten: State | None = None  # a state known to have other content

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LoadError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _current_state(self) -> State:
        with self._reporting():
            return State.of(self._descriptor)

    def _settled_state(self) -> State:
        """Waits out the tick of the last change, so that any later one shows."""
        state = self._current_state()
        tick = TICK_SECONDS if state.changed_ns % 10**9 else COARSE_TICK_SECONDS
        if 0 <= state.age_seconds < tick:
            time.sleep(tick)
        return state

    def check(self) -> None:
        if self._current_state() != self._state:
            raise ChangedError(self.path)

    def read(self, starts: Iterable[int], length: int) -> np.ndarray:
        """uint8 [starts, length]: as many bytes from each place."""
        return self._read(list(starts), length, self._state)

    def _read(self, starts: list[int], length: int, state: State) -> np.ndarray:
        pieces = np.empty((len(starts), length), np.uint8)
        with self._reporting():
            for piece, start in zip(pieces, starts, strict=True):
                done = 0
                while done < length:
                    count = os.preadv(self._descriptor, [piece[done : done + READ_AT_ONCE].data], start + done)
                    if not count:
                        raise ChangedError(self.path)
                    done += count
        if self._current_state() != state:
            raise ChangedError(self.path)
        return pieces

    def content(self) -> bytes:
        return self.read([0], self.size).tobytes()

    def blocks(self) -> Iterator[memoryview]:
        return self._blocks(self._state)

    def _blocks(self, state: State) -> Iterator[memoryview]:
        for start in range(0, state.size, HASHED_AT_ONCE):
            yield self._read([start], min(HASHED_AT_ONCE, state.size - start), state)[0].data

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        """For a library to read from. A change meanwhile is the error, whatever the library made of it."""
        try:
            with open(self._descriptor, "rb", closefd=False) as stream:
                stream.seek(0)
                yield stream
        finally:
            self.check()

    def _hash(self, state: State) -> bytes:
        hashed = hashlib.sha256()
        for block in self._blocks(state):
            hashed.update(block)
        return hashed.digest()

    @cached_property
    def digest(self) -> bytes:
        """A hash of the content. For a large file it is remembered until the file changes."""
        state = self._state
        if state.size > REMEMBERED_FROM and state.age_seconds > COARSE_TICK_SECONDS:
            key = cache.digest(self.path.resolve(), *state)
            with suppress(LoadError):  # a read-only cache may still hold all else
                return cache.blob("digests", key, lambda: self._hash(state))
        return self._hash(state)

    def still_has_its_content(self) -> bool:
        """If so it can be read again, although `touch`, `chmod`, `mv` or `rm` has changed its times."""
        try:
            state = self._settled_state()
            if state == self._rewritten or state.size != self.size:
                return False
            if state != self._state and self.digest != self._hash(state):
                self._rewritten = state
                return False
        except ChangedError:
            return False
        self._state = state
        return True
