"""One sequence's events from the engine, as text, and that text as the parts of a chat reply."""

from collections.abc import Container, Iterable, Sequence

from budwood.api.request import Request
from budwood.api.results import FINISH_REASONS, Completion, Piece, Score
from budwood.engine.tasks import Event
from budwood.recipes.output import Stripper, extract
from budwood.text.replies.parts import Part, Reply
from budwood.text.replies.reader import ReplyReader
from budwood.text.replies.thought import Phase
from budwood.text.transcript import Transcript


class PieceMaker:
    def __init__(self, request: Request) -> None:
        finetune, plan = request.finetune, request.plan
        shown_controls: Container[int] = plan.markers.texts if plan.thought or plan.tools else ()
        if not request.settings.skip_special_tokens:
            shown_controls = finetune.codec.controls
        self._transcript = Transcript(finetune.codec, shown_controls)
        self._stripper = Stripper() if finetune.recipe.output.strip else None
        self._hidden_thought = plan.thought if plan.hides_thought else None

    def piece(self, event: Event) -> Piece:
        text = self._transcript.add(event)
        score = Score.of(event.score) if event.score else None
        thought = self._hidden_thought
        if thought and thought.phase is not Phase.ANSWER and event.token is not None:
            self._hidden_thought = thought.after(event.token)
            return Piece("", event.token, event.sequence, score, event.ended_by, hidden=text)
        if self._stripper:
            text = self._stripper.add(text)
        return Piece(text, event.token, event.sequence, score, event.ended_by)


class PartMaker:
    """Reads one sequence's pieces as thinking, content and calls. It takes them all at once or as they come."""

    def __init__(self, request: Request) -> None:
        self._extracts = request.extracts  # then the text is only an answer
        plan = request.plan._replace(thought=None) if request.extracts else request.plan
        self._reader = ReplyReader(plan, keeps_markers=not request.settings.skip_special_tokens)

    def parts(self, pieces: Iterable[Piece]) -> list[Part]:
        parts: list[Part] = []
        for piece in pieces:
            parts += self._reader.add(piece.text if self._extracts else piece.hidden + piece.text, piece.token_id)
            if piece.ended_by:
                parts += self._reader.close(is_cut=piece.finish_reason == "length")
        return parts


def all_pieces(request: Request, events: Sequence[Event]) -> tuple[list[Piece], bool]:
    """Of a finished sequence, and whether the recipe extracted a part. If so, the last piece carries it all."""
    maker = PieceMaker(request)
    pieces = [maker.piece(event) for event in events]
    if not request.extracts:
        return pieces, False
    found = extract(request.finetune.recipe.output, request.prompt.text, "".join(piece.text for piece in pieces))
    if found is None:
        return pieces, False
    return [piece._replace(text=found if piece.ended_by else "") for piece in pieces], True


def reply_of(request: Request, pieces: Sequence[Piece]) -> Reply:
    if request.plan.may_have_parts("".join(piece.hidden + piece.text for piece in pieces)):
        return Reply.of(PartMaker(request).parts(pieces))
    return Reply(content="".join(piece.text for piece in pieces))


def complete(request: Request, events: Sequence[Event]) -> Completion:
    pieces, extracted = all_pieces(request, events)
    ended_by = pieces[-1].ended_by
    assert ended_by
    text = "".join(piece.text for piece in pieces)
    token_ids = [piece.token_id for piece in pieces if piece.token_id is not None]
    is_plain = not request.plan.thought and not request.plan.tools
    reply = Reply(content=text) if is_plain else reply_of(request, pieces)
    return Completion(
        text=text,
        token_ids=token_ids,
        finish_reason=FINISH_REASONS[ended_by],
        ended_by=ended_by,
        stop_text=_stop_text(request, token_ids, events[-1].withheld_bytes) if ended_by == "stop" else None,
        scores=None if request.settings.logprobs is None else [piece.score for piece in pieces if piece.score],
        extracted=extracted,
        content=reply.content,
        reasoning=reply.reasoning,
        reasoning_tokens=request.plan.count_thinking(token_ids),
        tool_calls=reply.tool_calls,
    )


def _stop_text(request: Request, token_ids: list[int], withheld_bytes: int) -> str | None:
    codec = request.finetune.codec
    written = b"".join(map(codec.token_bytes, token_ids))
    cut_off = written[len(written) - withheld_bytes :]
    control = codec.controls.get(token_ids[-1])
    return next((stop for stop in request.settings.stop if stop == control or cut_off.startswith(stop.encode())), None)
