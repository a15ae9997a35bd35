"""Stop strings. The engine follows them, and tells the reader how much of the text's end to keep back."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from budwood.settings import Settings
from budwood.text.codec import Codec
from budwood.text.replies.thought import Phase, Thought, is_answer
from budwood.text.words import State, Words


class _Stops(NamedTuple):
    spell: Callable[[int], bytes]
    before: Words  # the text ends before one of these
    after: Words  # or after the token that completes one of these
    control_ids: frozenset[int]  # control tokens whose text is a stop
    markers: Mapping[int, str]  # control tokens that the text shows. No stop reaches across one.
    before_texts: tuple[str, ...]
    texts: frozenset[str]  # of both kinds


class StopState(NamedTuple):
    stops: _Stops
    in_before: State
    in_after: State
    thought: Thought | None = None  # until the answer begins
    has_stopped: bool = False
    withheld_bytes: int = 0

    def after(self, token: int) -> "StopState":
        stops, in_before, in_after = self.stops, self.in_before, self.in_after
        has_stopped = token in stops.control_ids
        thought = self.thought and self.thought.after(token)
        is_exempt = self.thought and thought and not is_answer(self.thought, thought)
        if thought and thought.phase is Phase.ANSWER:
            thought = None
        if marker := stops.markers.get(token):
            withheld_bytes = len(marker.encode()) if marker in stops.before_texts else 0
            return StopState(stops, stops.before.start, stops.after.start, thought, has_stopped, withheld_bytes)
        if is_exempt and not has_stopped:
            return StopState(stops, stops.before.start, stops.after.start, thought)

        data = stops.spell(token)
        cut_bytes = 0  # from the start of the earliest stop string
        for place, byte in enumerate(data, 1):
            in_before = stops.before.after(in_before, byte)
            in_after = stops.after.after(in_after, byte)
            if in_before.matched_bytes:
                cut_bytes = max(cut_bytes, in_before.matched_bytes + len(data) - place)
            if in_before.matched_bytes or in_after.matched_bytes:
                has_stopped = True
        withheld_bytes = cut_bytes if has_stopped else in_before.length
        return StopState(stops, in_before, in_after, thought, has_stopped, withheld_bytes)

    def for_reply(self, thought: Thought) -> "StopState":
        """Stops are for the answer, unless one names the end of the thinking."""
        markers = thought.rules.markers
        closing = markers.format.thinking.closing
        names_closing = any(closing in text for text in self.stops.texts)
        return self._replace(
            stops=self.stops._replace(markers=markers.texts), thought=None if names_closing else thought
        )


def start_stops(codec: Codec, settings: Settings) -> StopState | None:
    if not settings.stop and not settings.stop_after:
        return None
    every_stop = frozenset((*settings.stop, *settings.stop_after))
    stops = _Stops(
        spell=codec.token_bytes if settings.skip_special_tokens else codec.shown_bytes,
        before=Words(settings.stop, "stop"),
        after=Words(settings.stop_after, "stop_after"),
        control_ids=frozenset(token for token, text in codec.controls.items() if text in every_stop),
        markers={},
        before_texts=settings.stop,
        texts=every_stop,
    )
    return StopState(stops, stops.before.start, stops.after.start)
