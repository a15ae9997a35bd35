"""OpenAI's replies. A choice takes pieces, all at once or as they come, so streamed and whole replies agree."""

import asyncio
import json
import secrets
import time
from dataclasses import asdict
from typing import Any

from budwood.api import Piece, Stream
from budwood.api.request import make_request
from budwood.engine.sampling import Score
from budwood.errors import UnsafeError
from budwood.server.bodies import validate
from budwood.server.openai_requests import ChatBody, CompletionBody
from budwood.server.service import Events, Exchange
from budwood.text.reply import ReplyParser
from budwood.text.transcript import Transcript

NEGLIGIBLE = -9999.0


class TextChoice:
    kind, streamed_kind, prefix = "text_completion", "text_completion", "cmpl"

    def __init__(self, stream: Stream, body: CompletionBody) -> None:
        self._stream, self._codec = stream, stream.request.finetune.language.codec
        self._echo, self._scored, self._offset = bool(body.echo), body.logprobs is not None, 0
        self._counter, self._echoed = Transcript(self._codec), stream.request.prompt.text * self._echo

    def take(self, pieces: list[Piece], streamed: bool) -> dict[str, Any]:
        text = "".join(piece.text for piece in pieces)
        tokens = [(piece.token_id, piece.score) for piece in pieces if piece.token_id is not None]
        if self._echo:
            prompt, self._echo = self._stream.request.prompt, False
            scores = [None, *(self._stream.prompt_scores or ())]
            text, tokens = prompt.text + text, [*zip(prompt.token_ids, scores, strict=False), *tokens]
        logprobs = self._logprobs(tokens) if self._scored else None
        return {"text": text, "logprobs": logprobs, "finish_reason": pieces[-1].finish_reason}

    def _logprobs(self, tokens: list[tuple[int, Score | None]]) -> dict[str, Any]:
        spell, offsets = self._codec.token_text, []
        for token, _ in tokens:
            offsets.append(self._offset)
            control = self._codec.controls.get(token, "")  # the text has those of the prompt, but not an added BOS
            self._offset += len(self._counter.add(token)) + len(control) * self._echoed.startswith(
                control, self._offset
            )

        def top(token: int, score: Score) -> dict[str, float]:
            ascending = sorted([*score.top, (token, score.logprob)], key=lambda pair: pair[1])  # spellings can repeat
            return dict(reversed({spell(other): max(logprob, NEGLIGIBLE) for other, logprob in ascending}.items()))

        return {
            "tokens": [spell(token) for token, _ in tokens],
            "token_logprobs": [score and max(score.logprob, NEGLIGIBLE) for _, score in tokens],
            "top_logprobs": [score and top(token, score) for token, score in tokens],
            "text_offset": offsets,
        }


class ChatChoice:
    kind, streamed_kind, prefix = "chat.completion", "chat.completion.chunk", "chatcmpl"

    def __init__(self, stream: Stream, body: ChatBody) -> None:
        request = stream.request
        self._codec, self._parser = request.finetune.language.codec, ReplyParser(request.prompt.text, request.tools)
        self._scored, self._one_call = bool(body.logprobs), body.parallel_tool_calls is False
        self._started, self._calls = False, 0

    def take(self, pieces: list[Piece], streamed: bool) -> dict[str, Any]:
        reason = pieces[-1].finish_reason
        message: dict[str, Any] = {} if self._started else {"role": "assistant", "content": ""}
        self._started = True
        for kind, value in self._parser.add("".join(piece.text for piece in pieces), last=reason is not None):
            if kind != "call":
                key = "reasoning_content" if kind == "reasoning" else "content"
                message[key] = message.get(key, "") + value
            elif not (self._calls and self._one_call):
                function = {"name": value.name, "arguments": json.dumps(value.arguments, ensure_ascii=False)}
                call = {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}  # Mistral's length
                message.setdefault("tool_calls", []).append(call | {"index": self._calls} if streamed else call)
                self._calls += 1
        if self._calls and not streamed:
            message["content"] = message["content"].strip() or None
        scores = [
            self._entry(piece.token_id, piece.score) for piece in pieces if piece.token_id is not None and piece.score
        ]
        return {
            "delta" if streamed else "message": message,
            "logprobs": {"content": scores} if self._scored else None,
            "finish_reason": "tool_calls" if self._calls and reason == "stop" else reason,
        }

    def _entry(self, token: int, score: Score) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelt = {"token": self._codec.token_text(token), "bytes": list(self._codec.token_bytes(token))}
            return spelt | {"logprob": max(logprob, NEGLIGIBLE)}

        return entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}


async def complete(exchange: Exchange, given: dict[str, Any], *, is_chat: bool) -> Any:
    exchange.is_openai, context = True, exchange.service.model.context
    body: Any = validate(ChatBody, given) if is_chat else validate(CompletionBody, given)
    finetune, choice_type = await exchange.service.finetune(body.model), ChatChoice if is_chat else TextChoice
    with body.naming_own_fields():
        prompts, options = body.prompts(), body.options()
        requests = await asyncio.to_thread(lambda: [make_request(finetune, context, p, options) for p in prompts])
    streams, count = exchange.start(requests), requests[0].task.settings.num_return_sequences
    choices = [choice_type(stream, body) for stream in streams for _ in range(count)]
    head = {
        "id": f"{choice_type.prefix}-{secrets.token_hex(12)}",
        "object": choice_type.streamed_kind if body.stream else choice_type.kind,
        "created": int(time.time()),
        "model": finetune.name,
    }
    if body.stream:
        return _events(head, streams, choices, bool((body.stream_options or {}).get("include_usage")))
    taken: list[dict[str, Any]] = []
    for place, stream in enumerate(streams):
        own = range(place * count, (place + 1) * count)
        try:
            await stream.aresult()
            pieces = await stream.next_pieces()
            taken += [
                {"index": i} | choices[i].take([p for p in pieces if p.sequence == i % count], False) for i in own
            ]
        except UnsafeError as error:
            taken += [_filtered(index, choices[index], error, False) for index in own]
    return head | {"choices": taken, "usage": _usage(streams)}


def _filtered(index: int, choice: Any, error: UnsafeError, streamed: bool) -> dict[str, Any]:
    message = {"delta" if streamed else "message": {"role": "assistant", "content": None, "refusal": str(error)}}
    ending = {"logprobs": None, "finish_reason": "content_filter", "verdicts": [asdict(one) for one in error.verdicts]}
    return {"index": index} | (message if isinstance(choice, ChatChoice) else {"text": ""}) | ending


async def _events(head: dict[str, Any], streams: list[Stream], choices: list[Any], with_usage: bool) -> Events:
    head, count = head | ({"usage": None} if with_usage else {}), len(choices) // len(streams)
    for place, stream in enumerate(streams):
        own = range(place * count, (place + 1) * count)
        try:
            while pieces := await stream.next_pieces():
                indexed = [(own[piece.sequence], piece) for piece in pieces]
                yield [head | {"choices": [{"index": i} | choices[i].take([piece], True)]} for i, piece in indexed]
        except UnsafeError as error:
            yield [head | {"choices": [_filtered(index, choices[index], error, True)]} for index in own]
    yield [head | {"choices": [], "usage": _usage(streams)}] * with_usage + ["[DONE]"]


def _usage(streams: list[Stream]) -> dict[str, Any]:
    prompt = sum(len(stream.request.prompt.token_ids) for stream in streams)
    new = sum(stream.progress.tokens for stream in streams)
    cached = {"cached_tokens": sum(stream.progress.cached_tokens for stream in streams)}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": cached,
    }
