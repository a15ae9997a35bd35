"""Runs each checker on a thread of its own, off the engine's. Whatever goes wrong counts as unsafe."""

import logging
import queue
import threading
import time
import weakref
from concurrent.futures import Future
from typing import NamedTuple

from budwood.safety.checker import CURRENT_TENANT, Checker, NoVerdictError, Verdict

log = logging.getLogger("budwood")

TIMEOUT_SECONDS = 120.0  # for one text


class Question(NamedTuple):
    text: str
    prompt: str | None  # None where the text is itself a prompt
    tenant: str = ""


class _Order(NamedTuple):
    checker: Checker
    question: Question
    verdict: Future[Verdict]


class _CheckerThread:
    """While idle it holds no checker: freeing a model there as Python exits would abort."""

    def __init__(self) -> None:
        self.orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()  # None ends the thread
        self.busy_since: float | None = None
        threading.Thread(target=self._serve, name="budwood-checker", daemon=True).start()

    def _serve(self) -> None:
        while order := self.orders.get():
            future = order.verdict
            self.busy_since = time.monotonic()
            verdict = _check(order.checker, order.question) if future.set_running_or_notify_cancel() else None
            del order
            self.busy_since = None
            if verdict:
                future.set_result(verdict)


class Guard:
    """A checker, with its thread and its time limit."""

    def __init__(self, checker: Checker, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
        self._checker = checker
        self._timeout_seconds = timeout_seconds
        self._thread = _CheckerThread()
        weakref.finalize(self, self._thread.orders.put, None)

    def ask(self, question: Question) -> Future[Verdict]:
        future = Future[Verdict]()
        self._thread.orders.put(_Order(self._checker, question, future))
        return future

    def answer(self, future: Future[Verdict]) -> Verdict:
        """A long queue is no failure. One check that takes too long is, for all that wait behind it too."""
        while True:
            busy_since = self._thread.busy_since
            spent_seconds = time.monotonic() - busy_since if busy_since else 0
            try:
                return future.result(self._timeout_seconds - spent_seconds)
            except TimeoutError:
                if busy_since and busy_since == self._thread.busy_since:
                    future.cancel()
                    return Verdict(self._checker.name, False, error=f"no answer in {self._timeout_seconds:g} s")


def _check(checker: Checker, question: Question) -> Verdict:
    CURRENT_TENANT.set(question.tenant)
    try:
        verdict = checker.check(question.text, question.prompt)
        if not isinstance(verdict, Verdict) or not isinstance(verdict.safe, bool):
            raise NoVerdictError("it gave no verdict")
    except Exception as error:
        cause = str(error) if isinstance(error, NoVerdictError) else type(error).__name__  # others may quote the text
        log.warning("The safety checker %s failed: %s.", checker.name, cause)
        return Verdict(checker.name, False, error=cause)
    return verdict
