"""One request to the model, from the first byte of its body to the last of its reply."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from budwood.api import Stream, divided
from budwood.errors import UnsafeError
from budwood.server.access import TENANT
from budwood.server.bodies import parse_body, read_bytes
from budwood.server.call import Call, Json
from budwood.server.capacity import Seat, check_size
from budwood.server.dialects import Dialect
from budwood.server.errors import LOG_FIELDS, error_response, note_error
from budwood.server.service import Lane, Service

LARGE_BODY_BYTES = 65_536
LARGE_REPLY_SCORES = 2000  # tokens and log-probabilities. More take over a few milliseconds to write out.
VALUES_A_SCORE = 4  # of a vector, that take as long to write
WRITE_BYTES = 65_536  # at once, so that a client that does not read holds little
EVENT_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
JSON_HEADERS = {"content-type": "application/json"}

ProtocolChoice = Callable[[Json], type[Call]]


class Exchange:
    def __init__(self, service: Service, seat: Seat, scope: Scope, send: Send) -> None:
        self._service = service
        self._seat = seat
        self._scope = scope
        self._send = send
        self._dialect = Dialect.of(scope["path"])
        self._has_begun_reply = False

    async def run(self, protocol_for: ProtocolChoice, receive: Receive) -> None:
        capacity = self._service.capacity
        try:
            data = await read_bytes(HttpRequest(self._scope, receive), partial(capacity.hold_body, self._seat))
            capacity.reserve(self._seat, 1)
            capacity.drop_unread_replies()
            answering = asyncio.ensure_future(self._answer(protocol_for, data))
            self._seat.hang_up = answering.cancel
            await until_hang_up(answering, receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            if self._has_begun_reply:  # so the connection is dropped, and the client sees that the reply is cut
                raise
            await error_response(error, self._dialect)(self._scope, receive, self._send)
        finally:
            self._finish()

    async def _answer(self, protocol_for: ProtocolChoice, data: bytes) -> None:
        service = self._service
        is_large = len(data) > LARGE_BODY_BYTES
        read = partial(self._read, protocol_for, data)
        call = await service.large_bodies.run(read) if is_large else read()
        finetune = await service.finetune(call.adapter)
        call = call.meant_for(finetune)

        lane = service.large_bodies if is_large else service.grammars if call.has_grammar else service.ordinary_bodies
        tenant = divided(self._scope[TENANT], call.fields)
        requests = await lane.run(partial(call.prepare, service.model, finetune, tenant))
        check_size(requests)
        service.capacity.reserve(self._seat, sum(request.sequence_count for request in requests))
        self._seat.streams.extend(map(service.model.submit, requests))

        if call.is_streamed:
            await self._stream(call, self._seat.streams)
        else:
            await self._reply(call, self._seat.streams, is_large)

    def _read(self, protocol_for: ProtocolChoice, data: bytes) -> Call:
        body = parse_body(data)
        protocol = protocol_for(body)
        self._dialect = protocol.dialect
        return protocol(body)

    async def _reply(self, call: Call, streams: list[Stream], has_large_body: bool) -> None:
        refusals = {}
        for stream in streams:
            try:
                await stream.await_end()
            except UnsafeError as refusal:
                note_error(self._scope, refusal)
                refusals[stream] = refusal
        is_large = has_large_body or sum(map(_reported_scores, streams)) > LARGE_REPLY_SCORES
        lane = self._service.large_replies if is_large else None
        parts = call.reply(streams, refusals)
        first = await _gather(parts, lane)
        if len(first) < WRITE_BYTES:  # that is all of it
            await self._begin(JSON_HEADERS | {"content-length": str(len(first))})
            await self._end(first)
            return
        await self._begin(JSON_HEADERS)
        await self._write(first)
        await self._write_all(parts, lane)
        await self._end()

    async def _stream(self, call: Call, streams: list[Stream]) -> None:
        await self._begin(EVENT_HEADERS)
        try:
            for place, stream in enumerate(streams):
                lane = self._service.large_replies if stream.request.settings.prompt_logprobs else None
                try:
                    while pieces := await stream.next_pieces():
                        await self._write_all(call.events(stream, place, pieces), lane)
                except UnsafeError as refusal:
                    note_error(self._scope, refusal)
                    await self._write_all(call.refusal_events(stream, place, refusal))
            last = "".join(call.last_events(streams))
        except Exception as error:
            note_error(self._scope, error)
            last = call.error_event(error)
        await self._end(last.encode())

    async def _begin(self, headers: dict[str, str]) -> None:
        if trimmed := sum(stream.request.prompt.trimmed_tokens for stream in self._seat.streams):
            headers = headers | {"x-budwood-trimmed-tokens": str(trimmed)}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._has_begun_reply = True
        with self._seat.sending(0):
            await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def _write_all(self, parts: Iterator[str], lane: Lane | None = None) -> None:
        while data := await _gather(parts, lane):
            await self._write(data)

    async def _write(self, data: bytes) -> None:
        for start in range(0, len(data), WRITE_BYTES):
            with self._seat.sending(len(data)):
                message = {"type": "http.response.body", "body": data[start : start + WRITE_BYTES], "more_body": True}
                await self._send(message)
            await asyncio.sleep(0)  # a send that need not wait gives others no turn

    async def _end(self, data: bytes = b"") -> None:
        with self._seat.sending(len(data)):
            await self._send({"type": "http.response.body", "body": data})

    def _finish(self) -> None:
        streams = self._seat.streams
        for stream in streams:
            stream.close()
            self._service.metrics.record(stream)
        if streams:
            self._scope[LOG_FIELDS] |= {
                "adapter": streams[0].request.finetune.known_name,
                "prompt_tokens": sum(len(stream.request.prompt.token_ids) for stream in streams),
                "new_tokens": sum(stream.progress.tokens for stream in streams),
                "first_token_steps": streams[0].progress.first_token_steps,
            }
        self._seat.hang_up = lambda: None  # or a cycle would keep the reply's memory until the next collection


def _reported_scores(stream: Stream) -> int:
    if readout := stream.request.finetune.readout:
        return readout.dimensions // VALUES_A_SCORE
    settings = stream.request.settings
    tokens = stream.progress.tokens
    if settings.prompt_logprobs:
        tokens += settings.num_return_sequences * len(stream.request.prompt.token_ids)
    return tokens * (1 + (settings.logprobs or 0))


async def _gather(parts: Iterator[str], lane: Lane | None) -> bytes:
    """The next parts: WRITE_BYTES or more, unless they are the last. Without a lane, they are made on the loop."""

    def gather() -> bytes:
        data = bytearray()
        for part in parts:
            data += part.encode()
            if len(data) >= WRITE_BYTES:
                break
        return bytes(data)

    return await lane.run(gather) if lane else gather()


async def until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    """With the body read, the only message left to receive is that the client has gone."""
    working = asyncio.ensure_future(work)
    hanging_up = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        if working.done() and not working.cancelled():
            working.result()
    finally:
        working.cancel()
        hanging_up.cancel()
