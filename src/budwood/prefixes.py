"""What texts, or lists of tokens, begin with."""

from collections.abc import Sequence


def shared_length(*sequences: Sequence[object]) -> int:
    """Of the beginning that all have in common."""
    differing = (place for place, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(differing, min(map(len, sequences)))
