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

TIMEOUT_SECONDS = 120.0  # for one text, with its wait for the checker

Order = tuple[Future[Verdict], Checker, str, str | None]


class Guard:
    """A checker with a thread of its own, which a hung check cannot keep from exiting."""

    def __init__(self, checker: Checker, timeout: float = TIMEOUT_SECONDS) -> None:
        self.name, self.timeout, self._checker = checker.name, timeout, checker
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._orders,), name="budwood-checker", daemon=True).start()
        weakref.finalize(self, self._orders.put, None)

    def ask(self, text: str, prompt: str | None) -> Future[Verdict]:
        self._orders.put((future := Future[Verdict](), self._checker, text, prompt))
        return future


def _serve(orders: queue.SimpleQueue[Order | None]) -> None:
    """An idle thread holds no checker: freeing a model here, while Python exits, would abort the process."""
    while order := orders.get():
        future = order[0]
        if future.set_running_or_notify_cancel():
            verdict, order = _check(*order[1:]), None
            future.set_result(verdict)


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


def judge(guards: Sequence[Guard], text: str, prompt: str | None) -> list[Verdict]:
    started, verdicts = time.monotonic(), []
    for guard, future in [(guard, guard.ask(text, prompt)) for guard in guards]:
        try:
            verdicts.append(future.result(max(0, started + guard.timeout - time.monotonic())))
        except TimeoutError:
            future.cancel()
            verdicts.append(Verdict(guard.name, False, error=f"no answer in {guard.timeout:g} s"))
    return verdicts
