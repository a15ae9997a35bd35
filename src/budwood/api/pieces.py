"""One sequence's events from the engine, as text."""

from collections.abc import Sequence

from budwood.api.request import Request
from budwood.api.results import FINISH_REASONS, Completion, Piece, Score
from budwood.engine.tasks import Event
from budwood.recipes.output import Stripper, extract
from budwood.text.tools import ToolCall
from budwood.text.transcript import Transcript


class PieceMaker:
    def __init__(self, request: Request) -> None:
        finetune = request.finetune
        self._transcript = Transcript(finetune.codec, shows_controls=not request.settings.skip_special_tokens)
        self._stripper = Stripper() if finetune.recipe.output.strip else None

    def piece(self, event: Event) -> Piece:
        text = self._transcript.add(event)
        if self._stripper:
            text = self._stripper.add(text)
        score = Score.of(event.score) if event.score else None
        return Piece(text, event.token, event.sequence, score, event.ended_by)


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


def complete(request: Request, events: Sequence[Event]) -> Completion:
    pieces, extracted = all_pieces(request, events)
    ended_by = pieces[-1].ended_by
    assert ended_by
    text = "".join(piece.text for piece in pieces)
    parts = request.reply_parser().add(text, last=True) if request.tools else []
    return Completion(
        text=text,
        token_ids=[piece.token_id for piece in pieces if piece.token_id is not None],
        finish_reason=FINISH_REASONS[ended_by],
        ended_by=ended_by,
        scores=None if request.settings.logprobs is None else [piece.score for piece in pieces if piece.score],
        extracted=extracted,
        tool_calls=[part for part in parts if isinstance(part, ToolCall)],
    )
