"""The lines of a batch's output, and how JSON Lines stores them."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from budwood.errors import BudwoodError
from budwood.text.files import not_utf8

FORMAT_VERSION = 3
MARK = "budwood"  # the first key of each line, with the format's version and the row's id
OPENING = b'{"budwood": {'
NO_VERSION = "lacks the format version that a batch writes"
TOO_LARGE = "1e999"  # JSON has no Infinity, but this reads as it
_STRING_OR_INFINITY = re.compile(r'("(?:[^"\\]|\\.)*+")|Infinity')


class Line(NamedTuple):
    path: Path
    number: int  # in its file, counted from 1
    end_offset: int  # in bytes
    data: bytes  # as stored
    values: dict[str, Any]

    @property
    def failed(self) -> bool:
        return failure_of(self.values) is not None

    def refusal(self, reason: str) -> BudwoodError:
        return refusal(self.path, self.number, reason)


class Storage(Protocol):
    """A format for lines."""

    head: bytes  # what a file begins with

    def encode(self, values: Mapping[str, Any]) -> bytes: ...

    def read(self, file: BinaryIO, path: Path) -> Iterator[Line]:
        """Skips blank lines, and a last one that was cut off. Refuses any other that a batch did not write."""


class JsonLines:
    head = b""

    def encode(self, values: Mapping[str, Any]) -> bytes:
        return as_json(values).encode(errors="backslashreplace") + b"\n"

    def read(self, file: BinaryIO, path: Path) -> Iterator[Line]:
        file.seek(0)
        end_offset = 0
        for number, data in enumerate(file, 1):
            end_offset += len(data)
            content = data.removeprefix(codecs.BOM_UTF8).strip()
            if not content:
                continue
            if _is_cut_off(content):
                if any(later.strip() for later in file):
                    raise refusal(path, number, "is damaged")
                return
            yield Line(path, number, end_offset, data, _parse(content, path, number))


def as_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _STRING_OR_INFINITY.sub(lambda found: found[1] or TOO_LARGE, text) if "Infinity" in text else text


def failure_of(values: Mapping[str, Any]) -> str | None:
    """Why a line has no text. In OpenAI's format, the error is an object."""
    error = values.get("error")
    if error is None or "generated_text" in values:
        return None
    return str(error.get("message") if isinstance(error, dict) else error)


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
        raise refusal(path, number, "is not one JSON object") from error
    mark = values.get(MARK) if isinstance(values, dict) else None
    if not isinstance(mark, dict) or not isinstance(mark.get("version"), int):
        raise refusal(path, number, NO_VERSION)
    check_version(mark["version"], path, number)
    return values


def check_version(version: int, path: Path, number: int) -> None:
    if version > FORMAT_VERSION:
        raise refusal(path, number, f"has format version {version}, which needs a newer budwood")


def refusal(path: Path, number: int, reason: str) -> BudwoodError:
    return BudwoodError(f"{path} exists, and its line {number} {reason}. Name another file, or remove it.")
