"""A request under safety checks. Nothing reaches its mailbox until the prompt and the whole output have passed."""

import threading
from concurrent.futures import Future

from budwood.api.mailbox import Mailbox
from budwood.api.request import Request
from budwood.engine.loop import Engine, make_job
from budwood.errors import RequestError, UnsafeError
from budwood.safety.checker import Verdict
from budwood.safety.gate import judge


class Screening:
    def __init__(self, engine: Engine, request: Request, mailbox: Mailbox) -> None:
        self._engine, self._request, self._mailbox = engine, request, mailbox
        self._held = Mailbox(request.task.settings.num_return_sequences)
        self.job = make_job(request.task, self._held.put)
        self._asked: list[Future[Verdict]] = []
        self.verdicts: list[Verdict] = []
        threading.Thread(target=self._run, name="budwood-screening", daemon=True).start()

    def cancel(self) -> None:
        self._engine.cancel(self.job)
        self._held.put(RequestError("The request was cancelled."))
        for future in self._asked:
            future.cancel()

    def _run(self) -> None:
        try:
            self._check("prompt", prompt := self._prompt_text(), None)
            self._engine.submit(self.job)
            self._held.wait(for_each=False)
            if self._held.error:
                raise self._held.error
            for output in self._outputs():
                self._check("output", output, prompt)
            self._mailbox.first_at = self._held.first_at
            self._mailbox.put(list(self._held.events))
        except Exception as error:
            if not self._mailbox.closed:
                self._mailbox.put(error)

    def _check(self, stage: str, text: str, prompt: str | None) -> None:
        verdicts = judge(self._request.finetune.guards, text, prompt, self._asked) if text.strip() else []
        self.verdicts += verdicts
        if not all(verdict.safe for verdict in verdicts):
            raise UnsafeError(stage, verdicts)

    def _prompt_text(self) -> str:
        """All that the model reads, and any message that trimming took but that a reply could still show."""
        prompt, codec = self._request.prompt, self._request.finetune.language.codec
        text = b"".join(map(codec.token_bytes, prompt.token_ids)).decode(errors="replace")
        contents = [message["content"] for message in prompt.messages or ()] if prompt.trimmed else []
        return "\n".join([*(content for content in contents if content not in text), text])

    def _outputs(self) -> list[str]:
        """Every token counts, since ids show what a stop or an extraction leaves out of the text."""
        codec = self._request.finetune.language.codec
        outputs: dict[int, bytearray] = {}
        for event in self._held.events:
            outputs.setdefault(event.sequence, bytearray()).extend(
                b"" if event.token is None else codec.token_bytes(event.token)
            )
        return [data.decode(errors="replace") for data in outputs.values()]
