"""The cache folder. Each entry is a file of named arrays: written atomically, checked on opening, mapped.

A file holds the arrays, a JSON index of their places, the index's length, and a checksum of all that.
"""

import hashlib
import json
import mmap
import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np

from budwood.errors import LoadError

KINDS = ("weights", "dora", "kernels", "descriptions", "digests")
ALIGNMENT = 64  # bytes: each array starts on a cache line
CHECKED_BLOCK = 4096  # bytes summed into one word; the words are then hashed, so order counts
CHECKED_SLICE = 2**25  # bytes that are in memory at once: whole pages of any size
WORD_BYTES = 8
LENGTH_BYTES = 8
CHECKSUM_BYTES = 32

Pieces = Iterable[tuple[str, np.ndarray | bytes]]  # consecutive pieces of one name are joined


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "budwood"
    return Path(os.environ.get("BUDWOOD_CACHE") or default)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class _Entry:
    """A file that has been checked. It stays open as long as this lives."""

    def __init__(self, file: BinaryIO, memory: mmap.mmap, places: dict[str, tuple[int, int]]) -> None:
        self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self.memory = memory
        self.places = places  # each array's start and end


class Table:
    """An array of an entry, whose rows are read only when they are asked for. So it takes none of our memory."""

    def __init__(self, source: _Entry, name: str, width: int, dtype: str) -> None:
        self._source = source
        self._dtype = np.dtype(dtype)
        self._row_bytes = width * self._dtype.itemsize
        self._start, end = source.places[name]
        self.nbytes = end - self._start
        self.shape = (self.nbytes // self._row_bytes, width)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """A row past the end gives the last."""
        starts = self._start + np.minimum(rows, self.shape[0] - 1).astype(np.int64) * self._row_bytes
        data = b"".join(os.pread(self._source.descriptor, self._row_bytes, start) for start in starts.tolist())
        return np.frombuffer(data, self._dtype).reshape(len(rows), self.shape[1])


def entry(kind: str, key: str, build: Callable[[], Pieces]) -> dict[str, np.ndarray]:
    """The entry's contents as read-only bytes."""
    found = _open_or_build(kind, key, build, resident=True)
    data = np.frombuffer(found.memory, np.uint8)
    return {name: data[start:end] for name, (start, end) in found.places.items()}


def tables(kind: str, key: str, build: Callable[[], Pieces], rows: Mapping[str, tuple[int, str]]) -> dict[str, Table]:
    """`rows` has the width and the type of each."""
    found = _open_or_build(kind, key, build, resident=False)
    return {name: Table(found, name, width, dtype) for name, (width, dtype) in rows.items()}


def _open_or_build(kind: str, key: str, build: Callable[[], Pieces], resident: bool) -> _Entry:
    """A missing or damaged entry is built. Checking reads all of it, which stays in our memory if it is `resident`."""
    assert kind in KINDS
    path = folder() / kind / key
    found = _open(path, resident)
    if found is not None:
        return found
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            found = _open(path, resident)  # another process may have built it meanwhile
            if found is None:
                _write(path, build())
                found = _open(path, resident)
    except OSError as error:
        raise LoadError(
            f"Cannot write to the cache folder {folder()}: {error.strerror}. Set BUDWOOD_CACHE to another folder."
        ) from error
    if found is None:
        raise LoadError(f"The cache folder {folder()} does not keep what is written to it.")
    return found


def blob(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    return entry(kind, key, lambda: [("blob", build())])["blob"].tobytes()


def _files(kind: str) -> list[Path]:
    """Only what we wrote, since BUDWOOD_CACHE may name a folder that holds other things."""
    return [path for path in (folder() / kind).glob("*") if re.fullmatch(r"[0-9a-f]{32}(\.partial)?", path.name)]


def sizes(kind: str) -> list[int]:
    return [path.stat().st_size for path in _files(kind)]


def clear(kind: str) -> list[int]:
    """Gives the sizes freed. Running models keep what they have mapped, and an entry being built is left."""
    freed = []
    for path in _files(kind):
        try:
            with suppress(filelock.Timeout, FileNotFoundError), filelock.FileLock(path.with_suffix(".lock"), timeout=0):
                size = path.stat().st_size
                path.unlink()
                freed.append(size)
        except OSError as error:
            raise LoadError(f"Cannot delete {path}: {error.strerror}.") from error
    return freed


def _checksum(memory: mmap.mmap, length: int, resident: bool) -> bytes:
    """Of the first `length` bytes."""
    data = np.frombuffer(memory, np.uint8, count=length)
    blocks_end = length - length % CHECKED_BLOCK
    checksum = hashlib.sha256()
    for start in range(0, blocks_end, CHECKED_SLICE):
        end = min(start + CHECKED_SLICE, blocks_end)
        checksum.update(data[start:end].view(np.uint64).reshape(-1, CHECKED_BLOCK // WORD_BYTES).sum(axis=1).tobytes())
        if not resident:
            memory.madvise(mmap.MADV_DONTNEED, start, end - start)
    checksum.update(data[blocks_end:].tobytes())
    return checksum.digest()


def _map(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _open(path: Path, resident: bool) -> _Entry | None:
    with suppress(OSError, ValueError), path.open("rb") as file:
        memory = _map(file)
        checksum_start = len(memory) - CHECKSUM_BYTES
        length_start = checksum_start - LENGTH_BYTES
        if length_start >= 0 and _checksum(memory, checksum_start, resident) == memory[checksum_start:]:
            index_bytes = int.from_bytes(memory[length_start:checksum_start], "little")
            return _Entry(file, memory, places=json.loads(memory[length_start - index_bytes : length_start]))
    return None


def _write(path: Path, pieces: Pieces) -> None:
    partial = path.with_suffix(".partial")  # one name, so a killed writer's leftovers are overwritten
    starts: dict[str, int] = {}
    index: dict[str, tuple[int, int]] = {}  # each array's start and end
    try:
        with partial.open("w+b") as file:
            for name, piece in pieces:
                if name not in starts:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    starts[name] = file.tell()
                file.write(piece if isinstance(piece, bytes) else np.ascontiguousarray(piece).view(np.uint8).data)
                index[name] = starts[name], file.tell()
            encoded = json.dumps(index).encode()
            file.write(encoded + len(encoded).to_bytes(LENGTH_BYTES, "little"))
            file.flush()
            file.write(_checksum(_map(file), file.tell(), resident=False))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
