"""Text files that people save."""

from pathlib import Path

from budwood.errors import BudwoodError

ENCODING = "utf-8-sig"


def not_utf8(name: object) -> BudwoodError:
    return BudwoodError(f"{name} is not UTF-8 text. Save it again as UTF-8.")


def read_text(path: Path) -> str:
    """Without a byte order mark, and with every line ending as a newline."""
    try:
        text = path.read_text(ENCODING)
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    except OSError as error:
        raise BudwoodError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:  # UTF-16 with no byte order mark
        raise not_utf8(path)
    return text
