"""A request in flight, read as pieces or awaited as a result, from a thread or from an event loop."""

import time
import weakref
from collections import deque
from functools import partial
from typing import Self

from budwood.api.mailbox import Mailbox
from budwood.api.request import Request
from budwood.api.results import Completion, Piece, Progress, Result
from budwood.api.screening import Screening
from budwood.engine.loop import Engine, make_job
from budwood.engine.sampling import Score
from budwood.errors import RequestError
from budwood.recipes.output import Stripper, extract
from budwood.text.reply import ReplyParser
from budwood.text.transcript import Transcript


class Stream:
    """Iterate over it with `for` or `async for`. Closing or dropping it cancels the request."""

    def __init__(self, engine: Engine, request: Request, owner: object) -> None:
        """`owner` is kept alive, since the engine stops without it."""
        self.request, self._owner, self._started_at = request, owner, time.perf_counter()
        settings, codec = request.task.settings, request.finetune.language.codec
        count, strips = settings.num_return_sequences, request.finetune.recipe.output.strip
        self._transcripts = [Transcript(codec, settings.stop, settings.stop_after) for _ in range(count)]
        self._strippers = [Stripper() for _ in range(count)] if strips else None
        self._pieces: list[list[Piece]] = [[] for _ in range(count)]
        self._extracted: set[int] = set()
        self._ready: deque[Piece] = deque()
        self._read_all = False
        self._mailbox = Mailbox(count)
        self._screening = Screening(engine, request, self._mailbox) if request.finetune.guards else None
        self._job = self._screening.job if self._screening else engine.submit(make_job(request.task, self._mailbox.put))
        self._cancel = weakref.finalize(
            self, self._screening.cancel if self._screening else partial(engine.cancel, self._job)
        )

    @property
    def running(self) -> bool:
        return not self._mailbox.closed

    @property
    def progress(self) -> Progress:
        mailbox = self._mailbox
        first, last = (max(0, at - self._started_at) for at in (mailbox.first_at, mailbox.last_at))
        return Progress(mailbox.tokens, self._job.reused, first, last)

    @property
    def prompt_scores(self) -> list[Score] | None:
        """Complete once there is a piece."""
        return self._job.prompt_scores if self.request.task.settings.prompt_logprobs else None

    def close(self) -> None:
        if not self._mailbox.closed:
            self._mailbox.put(RequestError("The request was cancelled."))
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
        while not self._ready and not self._read_all:
            self._mailbox.wait(for_each=True)
            self._read()
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    async def __anext__(self) -> Piece:
        if not await self._await_pieces():
            raise StopAsyncIteration
        return self._ready.popleft()

    async def next_pieces(self) -> list[Piece]:
        """All that are ready, after waiting for one. Empty at the end."""
        await self._await_pieces()
        pieces, self._ready = list(self._ready), deque()
        return pieces

    async def _await_pieces(self) -> bool:
        while not self._ready and not self._read_all:
            await self._mailbox.await_news(for_each=True)
            self._read()
        return bool(self._ready)

    def result(self) -> Result:
        """Waits for the end. It holds all the text, whatever was already read as pieces."""
        with self:
            while not self._read_all:
                self._mailbox.wait(for_each=False)
                self._read()
        return self._summarise()

    async def aresult(self) -> Result:
        with self:
            while not self._read_all:
                await self._mailbox.await_news(for_each=False)
                self._read()
        return self._summarise()

    def _read(self) -> None:
        mailbox, closed = self._mailbox, self._mailbox.closed
        if mailbox.error and not mailbox.events:
            raise mailbox.error
        while mailbox.events:
            sequence, token, score, ended_by = mailbox.events.popleft()
            transcript = self._transcripts[sequence]
            text = ("" if token is None else transcript.add(token)) + (transcript.finish() if ended_by else "")
            piece = Piece(
                self._strippers[sequence].add(text) if self._strippers else text, token, sequence, score, ended_by
            )
            self._pieces[sequence].append(piece)
            if not self.request.extracts:
                self._ready.append(piece)
            elif ended_by:
                self._release_extracted(sequence)
        self._read_all = closed and not mailbox.error

    def _release_extracted(self, sequence: int) -> None:
        """What to extract is known only at the end, so the last piece carries it all."""
        pieces, request = self._pieces[sequence], self.request
        found = extract(request.finetune.recipe.output, request.prompt.text, "".join(piece.text for piece in pieces))
        if found is not None:
            self._extracted.add(sequence)
            pieces[:] = [piece._replace(text=found if piece.ended_by else "") for piece in pieces]
        self._ready += pieces

    def _complete(self, sequence: int) -> Completion:
        request, pieces = self.request, self._pieces[sequence]
        text, scored = "".join(piece.text for piece in pieces), request.task.settings.logprobs is not None
        parts = ReplyParser(request.prompt.text, request.tools).add(text, last=True) if request.tools else []
        return Completion(
            text=text,
            token_ids=[piece.token_id for piece in pieces if piece.token_id is not None],
            finish_reason=str(pieces[-1].finish_reason),
            ended_by=str(pieces[-1].ended_by),
            scores=[piece.score for piece in pieces if piece.score] if scored else None,
            extracted=sequence in self._extracted,
            tool_calls=[value for kind, value in parts if kind == "call"],
        )

    def _summarise(self) -> Result:
        request, settings, progress = self.request, self.request.task.settings, self.progress
        completions = [self._complete(sequence) for sequence in range(len(self._pieces))]
        return Result(
            **vars(completions[0]),
            sequences=completions,
            prompt=request.prompt.text,
            prompt_token_ids=request.prompt.token_ids,
            prompt_scores=self.prompt_scores,
            messages=request.prompt.messages,
            trimmed_tokens=request.prompt.trimmed,
            cached_tokens=progress.cached_tokens,
            verdicts=self._screening.verdicts if self._screening else [],
            adapter=request.finetune.name,
            seed=settings.seed,
            seconds=progress.seconds,
            first_token_seconds=progress.first_token_seconds,
        )
