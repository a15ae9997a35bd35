"""The name of a blend: adapters joined by `+`, each perhaps with `*` and a strength, as in `legal+tone*0.3`."""

import re
from collections.abc import Callable

from budwood.errors import RequestError

MAX_PARTS = 8
MAX_STRENGTH = 10  # either way
LONGEST_BLEND_NAME = 1024
_NUMBER = re.compile(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE]-?[0-9]+)?")


def read_blend(name: str, is_known: Callable[[str], bool]) -> list[tuple[str, float]] | None:
    """Each part's name and strength. None if it does not look like a blend."""
    if not {"+", "*"} & set(name) or len(name) > LONGEST_BLEND_NAME or not name.isprintable():
        return None
    scaled, _, strength = name.rpartition("*")
    is_one_part = "+" not in strength and is_known(scaled)  # whose own name may have a plus
    terms = [name] if is_one_part else name.split("+")
    if len(terms) > MAX_PARTS:
        raise RequestError(f"A blend may have at most {MAX_PARTS} parts.", "adapter")
    return [_read_term(term.strip(), is_known) for term in terms]


def _read_term(term: str, is_known: Callable[[str], bool]) -> tuple[str, float]:
    if "*" not in term or is_known(term):
        return term, 1.0
    name, _, strength = (text.strip() for text in term.rpartition("*"))
    if not _NUMBER.fullmatch(strength) or abs(float(strength)) > MAX_STRENGTH:
        needed = f"a number from {-MAX_STRENGTH} to {MAX_STRENGTH}"
        raise RequestError(f"In a blend, * is followed by {needed}, not by {strength!a:.40}.", "adapter")
    return name, float(strength) + 0.0  # which makes -0 plain 0
