"""The cache folder. Each entry is a file of named arrays: written atomically, checked on opening, mapped."""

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
ALIGNMENT = 64
CHECKED_BLOCK = 4096  # bytes summed into one word; the words are then hashed, so order counts
TAIL = 8 + 32  # the index's length, then the checksum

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
    if (found := _open(path)) is not None:
        return found
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if (found := _open(path)) is None:  # another process may have built it meanwhile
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
    whole = len(data) - len(data) % CHECKED_BLOCK
    sums = data[:whole].view(np.uint64).reshape(-1, CHECKED_BLOCK // 8).sum(axis=1)
    return hashlib.sha256(sums.tobytes() + data[whole:].tobytes()).digest()


def _map(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _open(path: Path) -> dict[str, np.ndarray] | None:
    try:
        data = _map(path)
    except (OSError, ValueError):
        return None
    if len(data) < TAIL or _checksum(data[:-32]) != data[-32:].tobytes():
        return None
    length = int.from_bytes(data[-TAIL:-32].tobytes(), "little")
    index = json.loads(data[-TAIL - length : -TAIL].tobytes())
    return {name: data[start:end] for name, (start, end) in index.items()}


def _write(path: Path, pieces: Pieces) -> None:
    partial = path.with_suffix(".partial")  # one name, so a killed writer's leftovers are overwritten
    index: dict[str, list[int]] = {}
    try:
        with partial.open("wb") as file:
            for name, piece in pieces:
                if name not in index:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    index[name] = [file.tell(), 0]
                file.write(piece if isinstance(piece, bytes) else np.ascontiguousarray(piece).view(np.uint8).data)
                index[name][1] = file.tell()
            encoded = json.dumps(index).encode()
            file.write(encoded + len(encoded).to_bytes(8, "little"))
            file.flush()
            file.write(_checksum(_map(partial)))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
