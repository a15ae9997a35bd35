"""Very long text, a slice at a time. A tokenizer takes 400 bytes for each token of what it is given at once."""

from collections.abc import Callable, Iterable

LONG_TEXT = 2**18  # characters
SLICE_CHARACTERS = 2**15
SPACE_WITHIN = 256  # a slice ends before a space, where tokens end too, if one is this near

Encode = Callable[[str], list[int]]


def cut(text: str) -> list[str]:
    slices = []
    start = 0
    while len(text) - start > SLICE_CHARACTERS:
        end = start + SLICE_CHARACTERS
        space = text.rfind(" ", end - SPACE_WITHIN, end)
        end = space if space >= 0 else end
        slices.append(text[start:end])
        start = end
    return [*slices, text[start:]]


def count_tokens(slices: Iterable[str], encode: Encode) -> int:
    """It can be off by a token or two at each cut."""
    return sum(len(encode(one)) for one in slices)


def split_off_end(text: str, limit: int, encode: Encode) -> tuple[list[str], str]:
    """The slices that lie well before the last `limit` tokens, and the rest. A text that may fit stays whole."""
    if len(text) <= LONG_TEXT:
        return [], text
    before = cut(text)
    end: list[str] = []
    tokens = 0
    while before and tokens <= limit + 2 * len(end):
        end.append(before.pop())
        tokens += len(encode(end[-1]))
    end += before[-1:]  # so that the cut is far from any token that counts
    return before[:-1], "".join(reversed(end))
