"""Text files that people save."""

import io
from pathlib import Path
from typing import BinaryIO

from budwood.errors import BudwoodError

ENCODING = "utf-8-sig"


def not_utf8(name: object) -> BudwoodError:
    return BudwoodError(f"{name} is not UTF-8 text. Save it again as UTF-8.")


def read_stream(stream: BinaryIO, name: object) -> str:
    """Without a byte order mark, and with every line ending as a newline."""
    try:
        text = io.TextIOWrapper(io.BytesIO(stream.read()), ENCODING).read()
    except UnicodeDecodeError as error:
        raise not_utf8(name) from error
    if "\0" in text:  # UTF-16 with no byte order mark
        raise not_utf8(name)
    return text


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, path)
    except OSError as error:
        raise BudwoodError(f"Cannot read {path}: {error.strerror}.") from error
