"""OpenAI's completions and chat completions."""

import time
from collections.abc import Iterator, Mapping, Sequence

from budwood.api import Finetune, Model, PartMaker, Piece, Request, Stream
from budwood.errors import UnsafeError
from budwood.server.bodies import naming_fields, validate
from budwood.server.call import Call, Json, array, encode, event, new_id
from budwood.server.dialects import Dialect
from budwood.server.information import system_fingerprint
from budwood.server.openai_choices import ChatChoice, Choice, TextChoice
from budwood.server.openai_requests import Body, ChatBody, CompletionBody
from budwood.settings import GRAMMARS

DONE = "data: [DONE]\n\n"


class _OpenAiCall(Call):
    dialect = Dialect.OPENAI

    def _read(self, body: Body, given: Json, choice_type: type[Choice]) -> None:
        self._body = body
        self._options = body.options()
        self.adapter = body.model
        self.is_streamed = bool(body.stream)
        self.has_grammar = any(self._options.get(name) for name in (*GRAMMARS, "tools"))
        self.fields = given
        self._streams_usage = bool((body.stream_options or {}).get("include_usage"))
        self._choices: dict[int, Choice] = {}  # those being streamed, by index
        self._head: Json = {
            "id": f"{choice_type.id_prefix}-{new_id()}",
            "object": choice_type.streamed_kind if self.is_streamed else choice_type.kind,
            "created": int(time.time()),
        }

    def _new_choice(self, stream: Stream) -> Choice:
        raise NotImplementedError

    def prepare(self, model: Model, finetune: Finetune, tenant: str) -> list[Request]:
        self._head |= {"model": finetune.name, "system_fingerprint": system_fingerprint(model, finetune)}
        with naming_fields(self._body.field_names()):
            prompts = self._body.prompts()
            maker = model.request_maker(finetune, self._options, tenant)
            return [maker.make(prompt) for prompt in prompts]

    def reply(self, streams: Sequence[Stream], refusals: Mapping[Stream, UnsafeError]) -> Iterator[str]:
        yield encode(self._head).removesuffix("}") + ',"choices":'
        yield from array(self._whole_choices(streams, refusals))
        yield f',"usage":{encode(_usage(streams))}}}'

    def _whole_choices(self, streams: Sequence[Stream], refusals: Mapping[Stream, UnsafeError]) -> Iterator[Json]:
        for place, stream in enumerate(streams):
            for sequence, index in enumerate(_indexes(stream, place)):
                choice = self._new_choice(stream)
                refusal = refusals.get(stream)
                yield {"index": index} | (choice.refuse(refusal) if refusal else choice.take(stream.pieces(sequence)))

    def events(self, stream: Stream, place: int, pieces: list[Piece]) -> Iterator[str]:
        indexes = _indexes(stream, place)
        for piece in pieces:
            index = indexes[piece.sequence]
            if index not in self._choices:
                self._choices[index] = self._new_choice(stream)
            yield self._chunk(index, self._choices[index].take([piece]))

    def refusal_events(self, stream: Stream, place: int, refusal: UnsafeError) -> Iterator[str]:
        for index in _indexes(stream, place):
            yield self._chunk(index, self._new_choice(stream).refuse(refusal))

    def _chunk(self, index: int, choice: Json) -> str:
        chunk = self._head | {"choices": [{"index": index} | choice]}
        return event(chunk | {"usage": None} if self._streams_usage else chunk)

    def last_events(self, streams: Sequence[Stream]) -> Iterator[str]:
        if self._streams_usage:
            yield event(self._head | {"choices": [], "usage": _usage(streams)})
        yield DONE


class CompletionCall(_OpenAiCall):
    def __init__(self, body: Json) -> None:
        checked = validate(CompletionBody, body)
        self._read(checked, body, TextChoice)
        self._echo = bool(checked.echo)

    def _new_choice(self, stream: Stream) -> Choice:
        return TextChoice(stream, self._echo)


class ChatCall(_OpenAiCall):
    def __init__(self, body: Json) -> None:
        checked = validate(ChatBody, body)
        self._read(checked, body, ChatChoice)
        self._shows_reasoning = checked.include_reasoning is not False

    def prepare(self, model: Model, finetune: Finetune, tenant: str) -> list[Request]:
        requests = super().prepare(model, finetune, tenant)
        PartMaker(requests[0])  # the first imports the parser, which must not hold up the event loop
        return requests

    def _new_choice(self, stream: Stream) -> Choice:
        return ChatChoice(stream, self.is_streamed, self._shows_reasoning)


def _indexes(stream: Stream, place: int) -> range:
    """Of a stream's choices, among those of all prompts."""
    count = stream.request.settings.num_return_sequences
    return range(place * count, (place + 1) * count)


def _usage(streams: Sequence[Stream]) -> Json:
    prompt_tokens = sum(len(stream.request.prompt.token_ids) for stream in streams)
    new_tokens = sum(stream.progress.tokens for stream in streams)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": new_tokens,
        "total_tokens": prompt_tokens + new_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(stream.progress.cached_tokens for stream in streams)},
    }
