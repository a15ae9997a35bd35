"""What a recipe takes from the generated text."""

import re

from budwood.recipes.recipe import OutputRules

BRACKETS = {"list": "[]", "object": "{}"}
# A quote opens a string only where a value can begin, so that an apostrophe in bare text is no quote.
_STRING_OR_BRACKET = re.compile(
    r"""(?<=[\[{,:])\s*(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\\n]|\\.|'(?!\s*[,:\]}]))*+')|[][{}]"""
)


def extract(rules: OutputRules, prompt: str, completion: str) -> str | None:
    """The part that the rules ask for, or None if there is none."""
    text = completion
    if rules.after:  # the prompt's last marker, else the completion's first
        marker, whole = re.compile("\r?\n".join(map(re.escape, rules.after.split("\n")))), prompt + completion
        in_prompt = list(marker.finditer(prompt))
        if not (found := in_prompt[-1] if in_prompt else marker.search(whole)):
            return None
        text = whole[found.end() :]
    if rules.extract in BRACKETS:
        return _bracketed(text, *BRACKETS[rules.extract])
    return text.lstrip().partition("\n")[0].rstrip() if rules.extract == "line" else text


def _bracketed(text: str, opening: str, closing: str) -> str | None:
    start, depth = text.find(opening), 0
    for piece in _STRING_OR_BRACKET.finditer(text, start) if start >= 0 else ():
        depth += (piece[0] == opening) - (piece[0] == closing)
        if not depth:
            return text[start : piece.end()]
    return None


class Stripper:
    """Strips text that comes in pieces."""

    def __init__(self) -> None:
        self._started, self._space = False, ""

    def add(self, piece: str) -> str:
        text = self._space + piece if self._started else piece.lstrip()
        ready = text.rstrip()
        self._started, self._space = self._started or bool(ready), text[len(ready) :]
        return ready
