"""The errors that a user can cause. Each message is one line that names the cause."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from budwood.safety.checker import Verdict


class BudwoodError(Exception):
    """The base of every error that a user can cause."""

    exit_status = 1


class LoadError(BudwoodError):
    """A model, adapter or recipe cannot be found, read or run as it was made."""


class AdapterFolderError(LoadError):
    """An adapter that the model offers cannot be read. That is no fault of the request that named it."""


class OtherBaseError(LoadError):
    """An adapter does not belong on this base."""


class UnsupportedError(LoadError):
    """Our own decoder lacks what the message names. transformers may have it."""


class RequestError(BudwoodError):
    """A request cannot be served as it is. `field` names the part at fault, where there is one."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextError(RequestError):
    """The prompt, or it and the length that was asked for, take more tokens than there is room for."""


class UnknownAdapterError(RequestError):
    """A request names an adapter that the model does not have."""


class BusyError(RequestError):
    """There is no room for the request until others have ended."""


class UnsafeError(RequestError):
    """A safety checker flagged the prompt or the output, or could not judge it. The text is withheld."""

    exit_status = 3

    def __init__(self, stage: str, verdicts: "list[Verdict]") -> None:
        reports = "; ".join(f"{verdict.name}: {verdict.report}" for verdict in verdicts if not verdict.safe)
        super().__init__(f"The {stage} did not pass the safety checks, so the text is withheld. {reports}.")
        self.stage = stage
        self.verdicts = verdicts


class EngineError(BudwoodError):
    """The engine has stopped, or could not finish a valid request."""


class StepError(EngineError):
    """The device failed in one step, as when its memory is full. Its requests fail, and the engine goes on."""


def first_line(error: BaseException) -> str:
    """What a library's error says, cut to fit in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a misspelt one, or nothing."""
    matches = difflib.get_close_matches(word[:100].lower(), list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency."""
    try:
        yield
    except ImportError as error:
        raise LoadError(
            f"{purpose} needs the {extra} extra. In budwood's source folder, run: pip install '.[{extra}]'"
        ) from error
