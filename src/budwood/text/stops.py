"""Stop strings. The engine follows them, and tells the reader how much of the text's end to keep back."""

from collections.abc import Callable
from typing import NamedTuple

from budwood.settings import Settings
from budwood.text.codec import Codec
from budwood.text.words import State, Words


class _Stops(NamedTuple):
    spell: Callable[[int], bytes]
    before: Words  # the text ends before one of these
    after: Words  # or after the token that completes one of these
    control_ids: frozenset[int]  # control tokens whose text is a stop


class StopState(NamedTuple):
    stops: _Stops
    in_before: State
    in_after: State
    has_stopped: bool = False
    withheld_bytes: int = 0

    def after(self, token: int) -> "StopState":
        stops, in_before, in_after = self.stops, self.in_before, self.in_after
        data = stops.spell(token)
        has_stopped = token in stops.control_ids
        cut_bytes = 0  # from the start of the earliest stop string
        for place, byte in enumerate(data, 1):
            in_before = stops.before.after(in_before, byte)
            in_after = stops.after.after(in_after, byte)
            if in_before.matched_bytes:
                cut_bytes = max(cut_bytes, in_before.matched_bytes + len(data) - place)
            if in_before.matched_bytes or in_after.matched_bytes:
                has_stopped = True
        return StopState(stops, in_before, in_after, has_stopped, cut_bytes if has_stopped else in_before.length)


def start_stops(codec: Codec, settings: Settings) -> StopState | None:
    if not settings.stop and not settings.stop_after:
        return None
    every_stop = {*settings.stop, *settings.stop_after}
    stops = _Stops(
        spell=codec.token_bytes if settings.skip_special_tokens else codec.shown_bytes,
        before=Words(settings.stop, "stop"),
        after=Words(settings.stop_after, "stop_after"),
        control_ids=frozenset(token for token, text in codec.controls.items() if text in every_stop),
    )
    return StopState(stops, stops.before.start, stops.after.start)
