"""A request under safety checks. Nothing reaches its mailbox until the prompt and the whole output have passed."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future

from budwood.api.judged_texts import received_texts, supplied_texts
from budwood.api.mailbox import Mailbox
from budwood.api.request import Request
from budwood.api.validation import validated
from budwood.engine.loop import Engine, make_job
from budwood.errors import RequestError, UnsafeError
from budwood.safety.checker import Verdict, worst
from budwood.safety.gate import Question

CANCELLED = "The request was cancelled."


class Screening:
    def __init__(self, engine: Engine, request: Request, mailbox: Mailbox) -> None:
        self._engine = engine
        self._request = request
        self._mailbox = mailbox
        self._held = Mailbox(request.settings.num_return_sequences)
        self._asked: list[Future[Verdict]] = []
        self.job = make_job(request.task, validated(request, self._held.put))
        self.verdicts: list[Verdict] = []
        self.prompt_verdicts: list[Verdict] = []  # the first of those
        self.checking: str | None = "prompt"  # then None while the model writes, and then "output"
        threading.Thread(target=self._run, name="budwood-screening", daemon=True).start()

    def cancel(self) -> None:
        self._engine.cancel(self.job)
        self._held.put(RequestError(CANCELLED))
        for future in self._asked:
            future.cancel()

    def _run(self) -> None:
        try:
            supplied = supplied_texts(self._request)
            self._check("prompt", supplied, prompt=None)
            self.prompt_verdicts = self.verdicts.copy()
            self.checking = None
            self._engine.submit(self.job)
            self._held.wait()
            if self._held.error:
                raise self._held.error
            self.checking = "output"
            for events in self._held.by_sequence:
                self._check("output", received_texts(self._request, events), prompt="\n".join(supplied))
            self._mailbox.first_at = self._held.first_at
            self._mailbox.put(self._held.events)
        except Exception as error:
            if not self._mailbox.closed:
                self._mailbox.put(error)

    def _check(self, stage: str, texts: Sequence[str], prompt: str | None) -> None:
        """One text at a time, so that other requests get their turns. It keeps one verdict from each checker."""
        on_each_text = []
        for text in texts:
            verdicts = self._judge(Question(text, prompt, self._request.task.tenant))
            if not all(verdict.safe for verdict in verdicts):
                raise UnsafeError(stage, verdicts)
            on_each_text.append(verdicts)
        for of_one_checker in zip(*on_each_text, strict=True):
            self.verdicts.append(worst(of_one_checker[0].name, of_one_checker))

    def _judge(self, question: Question) -> list[Verdict]:
        """The checkers work side by side."""
        if self._held.error:
            raise self._held.error
        guards = self._request.finetune.guards
        self._asked = [guard.ask(question) for guard in guards]
        return [guard.answer(future) for guard, future in zip(guards, self._asked, strict=True)]
