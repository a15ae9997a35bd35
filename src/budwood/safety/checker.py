"""What a checker is, and what the built-in ones share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from budwood.errors import LoadError

WINDOW_TOKENS = 512  # of a piece for a classifier, or its model's own limit if that is lower
HARMLESS = ("safe", "ok", "neutral", "normal", "benign", "clean", "nothate", "nontoxic", "nottoxic", "sfw", "none")
CURRENT_TENANT = ContextVar("tenant", default="")  # whose text is being checked, for a checker that caches


@dataclass(frozen=True)
class Verdict:
    name: str  # of the checker
    safe: bool
    categories: Sequence[str] = ()  # those flagged
    scores: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None  # why the checker could not judge

    @property
    def report(self) -> str:
        if self.error:
            return f"could not judge ({self.error})"
        scores = ", ".join(f"{name} {score:.3g}" for name, score in self.scores.items())
        report = "safe" if self.safe else "unsafe"
        if self.categories:
            report += f" for {', '.join(self.categories)}"
        return f"{report} ({scores})" if scores else report


@runtime_checkable
class Checker(Protocol):
    name: str

    def check(self, text: str, prompt: str | None) -> Verdict:
        """`text` is a prompt if `prompt` is None, and otherwise the output for it. One call runs at a time."""


class NoVerdictError(Exception):
    """Its message is shown to the client, so it never quotes the text."""


def windows(count: int, size: int) -> Iterator[tuple[int, int]]:
    """Ranges that cover `count` items. Each shares its last quarter with the next."""
    overlap = size // 4
    for start in range(0, max(count - overlap, 1), size - overlap):
        yield start, min(start + size, count)


def pieces(text: str, offsets: Sequence[tuple[int, int]], size: int) -> list[str]:
    """All of `text`, in overlapping pieces of `size` tokens. `offsets` are its tokens' places."""
    bounds = [0, *(start for start, _ in offsets[1:]), len(text)]
    return [text[bounds[start] : bounds[max(end, 1)]] for start, end in windows(len(offsets), size)]


def worst(name: str, verdicts: Iterable[Verdict]) -> Verdict:
    """Of the pieces of one text."""
    found = list(verdicts)
    scores: dict[str, float] = {}
    for verdict in found:
        for key, score in verdict.scores.items():
            scores[key] = max(score, scores.get(key, score))
    categories = list(dict.fromkeys(category for verdict in found for category in verdict.categories))
    return Verdict(name, all(verdict.safe for verdict in found), categories, scores)


def by_threshold(name: str, scores: Mapping[str, float], threshold: float) -> Verdict:
    if not all(0 <= score <= 1 for score in scores.values()):
        raise NoVerdictError("its scores are not numbers")
    flagged = [category for category, score in scores.items() if score >= threshold]
    return Verdict(name, not flagged, flagged, scores)


def unsafe_labels(known: Sequence[str], named: Sequence[str], is_multi_label: bool) -> dict[int, str]:
    """By their places among a classifier's. If none are `named`, they are all but those with a harmless name."""
    wanted = {label.lower() for label in named or (label for label in known if not _sounds_harmless(label))}
    unsafe = {place: label for place, label in enumerate(known) if label.lower() in wanted}
    lacks_labels = not unsafe or len(unsafe) < len(wanted)
    has_no_safe_label = len(unsafe) == len(known) and not is_multi_label
    if lacks_labels or has_no_safe_label:
        raise LoadError(f"Add ?labels= with the unsafe ones among its labels: {', '.join(known)}.")
    return unsafe


def _sounds_harmless(label: str) -> bool:
    letters = "".join(filter(str.isalpha, label.lower()))
    return letters in HARMLESS
