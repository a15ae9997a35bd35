"""A chat reply as a list of blocks, which is how OpenAI's Responses and Anthropic's Messages both give it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from budwood.api import CallStart, Finetune, Model, PartMaker, Piece, Request, Stream, TextPart, ToolCall
from budwood.errors import RequestError, UnsafeError
from budwood.server.bodies import naming_fields
from budwood.server.call import Call, Json, encode, new_id
from budwood.settings import GRAMMARS


@dataclass
class Block:
    kind: Literal["reasoning", "content", "call"]
    index: int
    id: str
    text: str = ""  # a call's arguments, as JSON
    name: str = ""  # of a call's function
    is_whole: bool = False  # for a call


class BlockCall(Call):
    """One chat and one reply. A subclass reads its body into `messages` and `options`, and writes the events."""

    field_names: ClassVar[Mapping[str, str]]  # the protocol's for ours

    def __init__(self, messages: list[Json], options: Json, shows_reasoning: bool = True) -> None:
        self.messages = messages
        self.options = {name: value for name, value in options.items() if value is not None}
        self.has_grammar = any(self.options.get(name) for name in (*GRAMMARS, "tools"))
        self.blocks: list[Block] = []
        self._shows_reasoning = shows_reasoning
        self._has_begun = False

    def prepare(self, model: Model, finetune: Finetune, tenant: str) -> list[Request]:
        self.model_name = finetune.name
        with naming_fields(self.field_names):
            request = model.request_maker(finetune, self.options, tenant).make(self.messages)
        if request.settings.num_return_sequences > 1:
            raise RequestError("This route gives one reply, but num_return_sequences is above 1.")
        self._part_maker = PartMaker(request)
        return [request]

    def reply(self, streams: Sequence[Stream], refusals: Mapping[Stream, UnsafeError]) -> Iterator[str]:
        [stream] = streams
        if stream not in refusals:
            for _ in self.events(stream, 0, stream.pieces(0)):  # so whole and streamed replies agree
                pass
        yield encode(self.whole(stream, refusals.get(stream)))

    def events(self, stream: Stream, place: int, pieces: list[Piece]) -> Iterator[str]:
        yield from self._begin(stream)
        for part in self._part_maker.parts(pieces):
            if isinstance(part, ToolCall):
                self.blocks[-1].is_whole = True
            elif isinstance(part, CallStart):
                yield from self._next_block(Block("call", len(self.blocks), new_id(), name=part.name))
            elif not isinstance(part, TextPart) or part.kind == "content" or self._shows_reasoning:
                if isinstance(part, TextPart) and (not self.blocks or self.blocks[-1].kind != part.kind):
                    yield from self._next_block(Block(part.kind, len(self.blocks), new_id()))
                self.blocks[-1].text += part.text
                yield from self.block_grown(self.blocks[-1], part.text)
        if pieces[-1].ended_by:
            if not self.blocks:  # clients expect one
                yield from self._next_block(Block("content", 0, new_id()))
            yield from self.block_closed(self.blocks[-1])
            yield from self.ended(stream, None)

    def refusal_events(self, stream: Stream, place: int, refusal: UnsafeError) -> Iterator[str]:
        yield from self._begin(stream)
        yield from self.ended(stream, refusal)

    def _begin(self, stream: Stream) -> Iterator[str]:
        if not self._has_begun:
            self._has_begun = True
            yield from self.begun(stream)

    def _next_block(self, block: Block) -> Iterator[str]:
        if self.blocks:
            yield from self.block_closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.block_opened(block)

    def whole(self, stream: Stream, refusal: UnsafeError | None) -> Json:
        raise NotImplementedError

    def begun(self, stream: Stream) -> Iterator[str]:
        raise NotImplementedError

    def block_opened(self, block: Block) -> Iterator[str]:
        raise NotImplementedError

    def block_grown(self, block: Block, text: str) -> Iterator[str]:
        raise NotImplementedError

    def block_closed(self, block: Block) -> Iterator[str]:
        raise NotImplementedError

    def ended(self, stream: Stream, refusal: UnsafeError | None) -> Iterator[str]:
        raise NotImplementedError
