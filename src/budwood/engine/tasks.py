"""A request as the engine sees it, and the events that it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from budwood.engine.penalties import Penalties
from budwood.engine.runner import Adapter
from budwood.engine.sampling import PackedScore
from budwood.settings import Settings

Ending = Literal["eos", "stop", "length", "time"]


class Constraint(Protocol):
    """A rule on which token may come next. It follows one sequence."""

    def restrict(self, scores: np.ndarray) -> None:
        """Set the scores of the tokens that it forbids to minus infinity."""

    def advance(self, token: int) -> bool:
        """True if the sequence ends with this token."""

    def fork(self) -> "Constraint": ...


class Sieve(ABC):
    """A constraint that can say of a few tokens whether it allows them, far sooner than it can restrict all.

    Where it is a task's last, the engine asks about the best tokens, and calls `restrict` only if too few are allowed.
    """

    @abstractmethod
    def allows(self, tokens: list[int]) -> list[bool]:
        """For each, whether `restrict` would leave its score."""


class StopState(Protocol):
    """How near one sequence is to a stop. It never changes, so forks share it."""

    @property
    def has_stopped(self) -> bool: ...

    @property
    def withheld_bytes(self) -> int:
        """How much of the text's end is a stop, or could become one."""

    def after(self, token: int) -> "StopState": ...


class Pooling(NamedTuple):
    """How the last hidden states of a prompt's positions become one vector."""

    modes: tuple[str, ...]  # their results lie side by side
    first_position: int = 0  # of those that count


@dataclass(frozen=True)
class Task:
    """One prompt's work. Running it leaves it as it was, so it can run again."""

    prompt: list[int]
    adapter: Adapter
    settings: Settings  # with max_new_tokens within the context
    penalties: Penalties
    end_ids: frozenset[int] = frozenset()
    constraints: Sequence[Constraint] = ()
    stops: StopState | None = None
    tenant: str = ""  # only tasks of one tenant share cached KV and speculation's memory
    party: Hashable = field(default_factory=object)  # tasks of one party count as one when places are shared out
    prompt_logits: np.ndarray | None = None  # [prompt, vocabulary], to be filled
    pooling: Pooling | None = None  # with this, nothing is generated


class Event(NamedTuple):
    """One new token."""

    sequence: int  # which of `num_return_sequences`
    token: int | None  # None only where no token was asked for
    score: PackedScore | None = None
    ended_by: Ending | None = None
    withheld_bytes: int = 0  # of the text's end: not to be shown yet or, with `ended_by`, ever


Deliver = Callable[[list[Event] | Exception], None]  # called on the engine's thread, so it must not block
