"""The text within JSON values."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def texts_in(value: Any) -> Iterator[str]:
    """Every key, string and number."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield str(key)
            yield from texts_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)
    elif value is not None:
        yield as_text(value)


def json_spellings(text: str) -> set[str]:
    """The usual ways to write it within a JSON string."""
    quoted = (json.dumps(text), json.dumps(text, ensure_ascii=False))
    spellings = {spelling[1:-1] for spelling in quoted}
    for form in ("\\u{:04x}", "\\u{:04X}"):  # a grammar allows these for control characters
        spellings.add("".join(form.format(ord(one)) if one < " " else one for one in text))
    return spellings


def unescaped(text: str) -> str:
    """With every JSON escape decoded, wherever it stands."""
    return _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"').encode(errors="replace").decode(), text)
