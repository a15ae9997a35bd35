"""One request for each side, run in the same batch and written into the answers as they grow."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from budwood.api import Input, Model, Request, Result, Stream, Verdict
from budwood.errors import BudwoodError, RequestError
from budwood.playground.sides import Side
from budwood.playground.transcript import Answer, State

REFRESH_SECONDS = 0.08
CHECKING = {
    "prompt": "Checking the prompt…",
    None: "Writing. It is shown once it has been checked…",
    "output": "Checking the answer…",
}
LABELS = {"max_new_tokens": "Length", "seed": "Seed"}  # of the settings that a page's values can get wrong


class Question(NamedTuple):
    """What one side is asked."""

    side: Side
    given: Input
    options: dict[str, Any]
    request: Request
    answer: Answer


def fail(answer: Answer, error: BudwoodError) -> None:
    """The message names a setting as the page does."""
    message = str(error)
    if isinstance(error, RequestError) and error.field in LABELS:
        message = message.replace(error.field, LABELS[error.field], 1)
    answer.end(State.FAILED, message)


async def compare(model: Model, questions: Sequence[Question]) -> AsyncGenerator[None, None]:
    """Yields whenever the answers are worth showing again. Closing it cancels the requests."""
    with ExitStack() as stack:
        streams = [(stack.enter_context(model.submit(one.request)), one.answer) for one in questions]
        readers = {asyncio.ensure_future(_read(stream, answer)) for stream, answer in streams}
        for reader in readers:
            stack.callback(reader.cancel)
        while readers:
            ended, readers = await asyncio.wait(readers, timeout=REFRESH_SECONDS)
            for reader in ended:
                reader.result()  # raises what no request can cause
            for stream, answer in streams:
                if answer.state is State.RUNNING and stream.request.finetune.guards:
                    answer.notes = [CHECKING[stream.checking]]
            yield


async def _read(stream: Stream, answer: Answer) -> None:
    try:
        async for piece in stream:
            if piece.sequence == 0:
                answer.text += piece.text
        result = await stream.aresult()
    except BudwoodError as error:
        fail(answer, error)
        return
    if not stream.request.plan.markers.texts.keys().isdisjoint(result.token_ids[:-1]):
        answer.text = result.content  # the text goes back to the model, where its markers would be plain text
    of_prompt = stream.prompt_verdicts
    of_answer = result.verdicts[len(of_prompt) :]
    answer.end(State.DONE, _facts(result), *_reports("Prompt", of_prompt), *_reports("Answer", of_answer))


def _facts(result: Result) -> str:
    count = len(result.token_ids)
    facts = [
        f"{count} tokens",
        f"{count / result.seconds:.0f} tokens/s",
        f"first after {result.first_token_seconds * 1000:.0f} ms",
    ]
    if result.finish_reason == "length":
        facts.append("cut at the length limit")
    if result.trimmed_tokens:
        facts.append(f"{result.trimmed_tokens} prompt tokens trimmed")
    return " · ".join(facts)


def _reports(subject: str, verdicts: Sequence[Verdict]) -> list[str]:
    return [f"{subject} · {verdict.name}: {verdict.report}" for verdict in verdicts]
