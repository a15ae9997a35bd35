"""The cache folder. Each entry is a file of named arrays: written atomically, checked on opening, mapped.

A file holds the arrays, a JSON index of their places, the index's length, and a checksum of all that.
"""

import hashlib
import json
import mmap
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np

from budwood.errors import LoadError

KINDS = ("weights", "dora", "kernels", "descriptions", "digests")
ALIGNMENT = 64  # bytes: each array starts on a cache line
CHECKED_BLOCK = 4096  # bytes summed into one word; the words are then hashed, so order counts
WORD_BYTES = 8
LENGTH_BYTES = 8
CHECKSUM_BYTES = 32

Pieces = Iterable[tuple[str, np.ndarray | bytes]]  # consecutive pieces of one name are joined


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "budwood"
    return Path(os.environ.get("BUDWOOD_CACHE") or default)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def entry(kind: str, key: str, build: Callable[[], Pieces]) -> dict[str, np.ndarray]:
    """The entry's contents as read-only bytes. A missing or damaged entry is built first."""
    assert kind in KINDS
    path = folder() / kind / key
    found = _open(path)
    if found is not None:
        return found
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            found = _open(path)  # another process may have built it meanwhile
            if found is None:
                _write(path, build())
                found = _open(path)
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


def _checksum(data: np.ndarray) -> bytes:
    blocks_end = len(data) - len(data) % CHECKED_BLOCK
    sums = data[:blocks_end].view(np.uint64).reshape(-1, CHECKED_BLOCK // WORD_BYTES).sum(axis=1)
    return hashlib.sha256(sums.tobytes() + data[blocks_end:].tobytes()).digest()


def _map(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _open(path: Path) -> dict[str, np.ndarray] | None:
    try:
        data = _map(path)
    except (OSError, ValueError):
        return None
    checksum_start = len(data) - CHECKSUM_BYTES
    length_start = checksum_start - LENGTH_BYTES
    if length_start < 0 or _checksum(data[:checksum_start]) != data[checksum_start:].tobytes():
        return None
    index_bytes = int.from_bytes(data[length_start:checksum_start].tobytes(), "little")
    index = json.loads(data[length_start - index_bytes : length_start].tobytes())
    return {name: data[start:end] for name, (start, end) in index.items()}


def _write(path: Path, pieces: Pieces) -> None:
    partial = path.with_suffix(".partial")  # one name, so a killed writer's leftovers are overwritten
    starts: dict[str, int] = {}
    index: dict[str, tuple[int, int]] = {}  # each array's start and end
    try:
        with partial.open("wb") as file:
            for name, piece in pieces:
                if name not in starts:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    starts[name] = file.tell()
                file.write(piece if isinstance(piece, bytes) else np.ascontiguousarray(piece).view(np.uint8).data)
                index[name] = starts[name], file.tell()
            encoded = json.dumps(index).encode()
            file.write(encoded + len(encoded).to_bytes(LENGTH_BYTES, "little"))
            file.flush()
            file.write(_checksum(_map(partial)))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
