"""What a recipe takes from the generated text."""

import re

from budwood.recipes.tables import OutputRules

# A quote opens a string only where a value can begin, so that an apostrophe in bare text is no quote.
_STRING_OR_BRACKET = re.compile(
    r"""(?<=[\[{,:])\s*(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\\n]|\\.|'(?!\s*[,:\]}]))*+')|[][{}]"""
)


def extract(rules: OutputRules, prompt: str, completion: str) -> str | None:
    """The part that the rules ask for, or None if there is none."""
    text = _after_marker(rules.after, prompt, completion) if rules.after else completion
    if text is None:
        return None
    if rules.extract == "list":
        return _bracketed(text, "[", "]")
    if rules.extract == "object":
        return _bracketed(text, "{", "}")
    if rules.extract == "line":
        line, _, _ = text.lstrip().partition("\n")
        return line.rstrip()
    return text


def _after_marker(marker: str, prompt: str, completion: str) -> str | None:
    """What follows the prompt's last marker, or else the completion's first."""
    pattern = re.compile("\r?\n".join(map(re.escape, marker.split("\n"))))
    whole = prompt + completion
    in_prompt = list(pattern.finditer(prompt))
    found = in_prompt[-1] if in_prompt else pattern.search(whole)
    return whole[found.end() :] if found else None


def _bracketed(text: str, opening: str, closing: str) -> str | None:
    start = text.find(opening)
    if start < 0:
        return None
    depth = 0
    for piece in _STRING_OR_BRACKET.finditer(text, start):
        if piece.group() == opening:
            depth += 1
        elif piece.group() == closing:
            depth -= 1
        if depth == 0:
            return text[start : piece.end()]
    return None


class Stripper:
    """Strips text that comes in pieces."""

    def __init__(self) -> None:
        self._has_started = False
        self._held_space = ""  # it is given only if more text follows

    def add(self, piece: str) -> str:
        text = self._held_space + piece if self._has_started else piece.lstrip()
        ready = text.rstrip()
        self._held_space = text[len(ready) :]
        if ready:
            self._has_started = True
        return ready
