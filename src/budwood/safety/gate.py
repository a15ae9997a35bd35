"""Runs checkers side by side, off the engine's thread. Whatever goes wrong counts as unsafe."""

import logging
import queue
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

from budwood.safety.checker import Checker, NoVerdictError, Verdict

log = logging.getLogger("budwood")

TIMEOUT_SECONDS = 120.0  # for one text

Order = tuple[Future[Verdict], Checker, str, str | None]


class Desk:
    """A checker's thread. While idle it holds no checker: freeing a model there as Python exits would abort."""

    def __init__(self) -> None:
        self.orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self.busy_since: float | None = None
        threading.Thread(target=self._serve, name="budwood-checker", daemon=True).start()

    def _serve(self) -> None:
        while order := self.orders.get():
            future, self.busy_since = order[0], time.monotonic()
            verdict = _check(*order[1:]) if future.set_running_or_notify_cancel() else None
            order = self.busy_since = None
            if verdict:
                future.set_result(verdict)


class Guard:
    def __init__(self, checker: Checker, timeout: float = TIMEOUT_SECONDS) -> None:
        self._checker, self._timeout, self._desk = checker, timeout, Desk()
        weakref.finalize(self, self._desk.orders.put, None)

    def ask(self, text: str, prompt: str | None) -> Future[Verdict]:
        self._desk.orders.put((future := Future[Verdict](), self._checker, text, prompt))
        return future

    def answer(self, future: Future[Verdict]) -> Verdict:
        """A long queue is no failure. One check that takes too long is, for all that wait behind it too."""
        while True:
            since = self._desk.busy_since
            try:
                return future.result(self._timeout - (time.monotonic() - since if since else 0))
            except TimeoutError:
                if since and since == self._desk.busy_since:
                    future.cancel()
                    return Verdict(self._checker.name, False, error=f"no answer in {self._timeout:g} s")


def _check(checker: Checker, text: str, prompt: str | None) -> Verdict:
    try:
        verdict = checker.check(text, prompt)
        if not isinstance(verdict, Verdict) or not isinstance(verdict.safe, bool):
            raise NoVerdictError("it gave no verdict")
    except Exception as error:
        cause = str(error) if isinstance(error, NoVerdictError) else type(error).__name__  # others may quote the text
        log.warning("The safety checker %s failed: %s.", checker.name, cause)
        return Verdict(checker.name, False, error=cause)
    return verdict


def judge(
    guards: Sequence[Guard], text: str, prompt: str | None, asked: list[Future[Verdict]] | None = None
) -> list[Verdict]:
    """The checks are added to `asked`, through which those not yet begun can be cancelled."""
    futures = [guard.ask(text, prompt) for guard in guards]
    if asked is not None:
        asked += futures
    return [guard.answer(future) for guard, future in zip(guards, futures, strict=True)]
