"""A request in flight, read as pieces or awaited as a result, from a thread or from an event loop."""

import time
import weakref
from collections import defaultdict, deque
from functools import partial
from typing import Self

import numpy as np

from budwood.api.mailbox import Mailbox
from budwood.api.pieces import PieceMaker, all_pieces, complete
from budwood.api.request import Request
from budwood.api.results import Classification, Completion, Piece, Progress, Result, Score
from budwood.api.screening import CANCELLED, Screening
from budwood.api.validation import validated
from budwood.engine.loop import Engine, make_job
from budwood.errors import RequestError
from budwood.finetunes.classifier import Classifier
from budwood.finetunes.embedder import Embedder
from budwood.safety.checker import Verdict

EVENTS_AT_ONCE = 64  # made into pieces, so that a backlog holds up no event loop


class Stream:
    """Iterate over it with `for` or `async for`. Closing or dropping it cancels the request."""

    def __init__(self, engine: Engine, request: Request, owner: object) -> None:
        """`owner` is kept alive, since the engine stops without it."""
        engine.check_process()
        self.request = request
        self._engine = engine
        self._owner = owner
        self._started_at = time.perf_counter()
        self._mailbox = Mailbox(request.settings.num_return_sequences)
        self._events_read = 0
        self._makers: dict[int, PieceMaker] = defaultdict(partial(PieceMaker, request))
        self._ready: deque[Piece] = deque()

        self._screening = Screening(engine, request, self._mailbox) if request.finetune.guards else None
        if self._screening:
            self._job = self._screening.job
            cancel = self._screening.cancel
        else:
            self._job = make_job(request.task, validated(request, self._mailbox.put))
            engine.submit(self._job)
            cancel = partial(engine.cancel, self._job)
        self._cancel = weakref.finalize(self, cancel)

    @property
    def running(self) -> bool:
        return not self._mailbox.closed

    @property
    def checking(self) -> str | None:
        """What the safety checkers are judging now: "prompt", "output" or nothing."""
        return self._screening.checking if self._screening and self.running else None

    @property
    def prompt_verdicts(self) -> list[Verdict]:
        """Once the prompt has passed. A result's `verdicts` begin with these."""
        return self._screening.prompt_verdicts if self._screening else []

    @property
    def progress(self) -> Progress:
        return Progress(
            tokens=self._mailbox.token_count,
            cached_tokens=self._job.cached_tokens,
            first_token_steps=self._job.first_token_steps,
            first_token_seconds=max(0, self._mailbox.first_at - self._started_at),
            seconds=max(0, self._mailbox.last_at - self._started_at),
        )

    @property
    def prompt_scores(self) -> list[Score] | None:
        """Complete once there is a piece."""
        return list(map(Score.of, self._job.prompt_scores)) if self.request.settings.prompt_logprobs else None

    def close(self) -> None:
        if self.running:
            self._mailbox.put(RequestError(CANCELLED))
            self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        while self._needs_events():
            self._mailbox.wait(self._events_read + 1)
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    async def __anext__(self) -> Piece:
        await self._await_pieces()
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    async def next_pieces(self) -> list[Piece]:
        """Those that are ready, after waiting for one. Empty at the end."""
        await self._await_pieces()
        return [self._ready.popleft() for _ in range(min(len(self._ready), EVENTS_AT_ONCE))]

    async def _await_pieces(self) -> None:
        while self._needs_events():
            await self._mailbox.await_events(self._events_read + 1)

    def _needs_events(self) -> bool:
        """Makes pieces ready if it can. True if there are none yet, and more will come."""
        was_running = self.running  # asked first, since the last events may come meanwhile
        while not self._ready and self._events_read < len(self._mailbox.events):
            self._read_events()
        if self._ready:
            return False
        if not was_running and self._mailbox.error:
            raise self._mailbox.error
        self._engine.check_process()
        return was_running

    def _read_events(self) -> None:
        events = self._mailbox.events[self._events_read : self._events_read + EVENTS_AT_ONCE]
        self._events_read += len(events)
        for event in events:
            if not self.request.extracts:
                self._ready.append(self._makers[event.sequence].piece(event))
            elif event.ended_by:  # what to extract is known only now
                self._ready += self.pieces(event.sequence)

    def wait(self) -> None:
        """For the end. If the wait is interrupted, the request is cancelled."""
        with self:
            self._engine.check_process()
            self._mailbox.wait()
        self._check()

    async def await_end(self) -> None:
        with self:
            self._engine.check_process()
            await self._mailbox.await_events()
        self._check()

    def _check(self) -> None:
        if self._mailbox.error:
            raise self._mailbox.error

    def pieces(self, sequence: int) -> list[Piece]:
        """All of a sequence that has ended, whatever was already read."""
        pieces, _ = all_pieces(self.request, self._mailbox.by_sequence[sequence])
        return pieces

    def completion(self, sequence: int) -> Completion:
        """Of a sequence that has ended."""
        return complete(self.request, self._mailbox.by_sequence[sequence])

    def result(self) -> Result:
        """Waits for the end. It holds all the text, whatever was already read as pieces."""
        self.wait()
        request = self.request
        progress = self.progress
        completions = [self.completion(sequence) for sequence in range(request.settings.num_return_sequences)]
        return Result(
            **vars(completions[0]),
            sequences=completions,
            prompt=request.prompt.text,
            prompt_token_ids=request.prompt.token_ids.copy(),
            prompt_scores=self.prompt_scores,
            messages=request.prompt.messages,
            trimmed_tokens=request.prompt.trimmed_tokens,
            cached_tokens=progress.cached_tokens,
            verdicts=self._verdicts(),
            adapter=request.finetune.name,
            seed=request.settings.seed,
            seconds=progress.seconds,
            first_token_seconds=progress.first_token_seconds,
        )

    async def aresult(self) -> Result:
        await self.await_end()
        return self.result()

    def _verdicts(self) -> list[Verdict]:
        return self._screening.verdicts if self._screening else []

    def pooled(self) -> np.ndarray:
        """Waits for the end of a request to classify or embed, and gives the state that its readout takes."""
        self.wait()
        assert self._job.pooled is not None
        return self._job.pooled

    def classification(self) -> Classification:
        request = self.request
        classifier = request.finetune.readout
        assert isinstance(classifier, Classifier)
        logits = classifier.logits(self.pooled())
        label = classifier.labels[logits.argmax()]
        applying = [one for one, logit in zip(classifier.labels, logits, strict=True) if logit >= 0]
        return Classification(
            label=label,
            labels=applying if classifier.problem_type == "multi_label_classification" else [label],
            scores=dict(zip(classifier.labels, classifier.scores(logits).tolist(), strict=True)),
            logits=logits.tolist(),
            prompt=request.prompt.text,
            prompt_token_ids=request.prompt.token_ids.copy(),
            trimmed_tokens=request.prompt.trimmed_tokens,
            verdicts=self._verdicts(),
            adapter=request.finetune.name,
            seconds=self.progress.seconds,
        )

    def embedding(self) -> np.ndarray:
        """float32 [dimensions]"""
        embedder = self.request.finetune.readout
        assert isinstance(embedder, Embedder)
        return embedder.embedding(self.pooled(), self.request.shape.dimensions, self.request.shape.normalizes)
