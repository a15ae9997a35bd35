"""How much the server takes on: sequences in the queue, bodies in memory, and replies that nobody reads."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from budwood.api import Request, Stream
from budwood.errors import RequestError
from budwood.server.errors import OVERLOADED, HttpError

MAX_SEQUENCES_A_REQUEST = 256
MAX_SCORED_TOKENS = 600_000  # of one request. The most sequences, at the default length, fit.
MAX_REPEATED_SCORES = 1_000_000  # a prompt's log-probabilities, repeated for each further sequence

SMALL_BODY_BYTES = 16_384  # is taken whatever others hold
MAX_BODY_BYTES = 24_000_000  # of all requests that have not finished generating
BODY_GROWTH = 16  # from JSON to Python's objects, at the worst

MAX_UNREAD_BYTES = 128_000_000
TOKEN_BYTES = 400  # kept for each token of a request, with 20 log-probabilities


def check_size(requests: Sequence[Request]) -> None:
    """Of one HTTP request, over all its prompts."""
    if sum(request.sequence_count for request in requests if not request.task.pooling) > MAX_SEQUENCES_A_REQUEST:
        raise RequestError(f"A request may have at most {MAX_SEQUENCES_A_REQUEST} sequences over all its prompts.")
    scored_tokens = repeated_scores = 0
    for request in requests:
        settings = request.settings
        if settings.logprobs is not None:
            scored_tokens += settings.num_return_sequences * settings.max_new_tokens
        if settings.prompt_logprobs:
            scored_tokens += len(request.prompt.token_ids)
            prompt_scores = len(request.prompt.token_ids) * (1 + (settings.logprobs or 0))
            repeated_scores += (settings.num_return_sequences - 1) * prompt_scores
    if scored_tokens > MAX_SCORED_TOKENS:
        message = f"A reply may report the log-probabilities of {MAX_SCORED_TOKENS} tokens, not {scored_tokens}."
        raise RequestError(message, "logprobs")
    if repeated_scores > MAX_REPEATED_SCORES:
        message = (
            f"A reply may repeat {MAX_REPEATED_SCORES} of its prompts' log-probabilities for further sequences,"
            f" not {repeated_scores}. Ask for fewer sequences, or score the prompt by itself."
        )
        raise RequestError(message, "logprobs")


class Seat:
    """What one request holds of the server."""

    def __init__(self) -> None:
        self.body_bytes = 0
        self.reserved_places = 0  # until it has streams
        self.streams: list[Stream] = []
        self.hang_up: Callable[[], object] = lambda: None
        self.waiting_since: float | None = None  # for its client to read
        self._unsent_bytes = 0

    @property
    def places(self) -> int:
        """In the queue. A finished request that is only being read slowly takes none."""
        if not self.streams:
            return self.reserved_places
        running = sum(stream.request.sequence_count for stream in self.streams if stream.running)
        return min(running, MAX_SEQUENCES_A_REQUEST)

    @property
    def has_finished(self) -> bool:
        return bool(self.streams) and not self.places

    @property
    def held_bytes(self) -> int:
        """Roughly."""
        tokens = sum(len(stream.request.prompt.token_ids) + stream.progress.tokens for stream in self.streams)
        return tokens * TOKEN_BYTES + self.body_bytes * BODY_GROWTH + self._unsent_bytes

    @contextmanager
    def sending(self, unsent_bytes: int) -> Iterator[None]:
        """Other requests see this state only if the send has to wait."""
        self._unsent_bytes = unsent_bytes
        self.waiting_since = time.monotonic()
        try:
            yield
        finally:
            self.waiting_since = None


class Capacity:
    """It is used from the event loop alone."""

    def __init__(self, max_queue: int) -> None:
        self.max_queue = max_queue
        self.seats: set[Seat] = set()

    @contextmanager
    def seat(self) -> Iterator[Seat]:
        seat = Seat()
        self.seats.add(seat)
        try:
            yield seat
        finally:
            self.seats.remove(seat)

    def hold_body(self, seat: Seat, body_bytes: int) -> None:
        seat.body_bytes = body_bytes
        if body_bytes <= SMALL_BODY_BYTES:
            return
        large = (other for other in self.seats if other.body_bytes > SMALL_BODY_BYTES)
        if (
            sum(other.body_bytes for other in large if not other.has_finished and not other.waiting_since)
            > MAX_BODY_BYTES
        ):
            raise HttpError(429, OVERLOADED)

    def reserve(self, seat: Seat, places: int) -> None:
        """A request that is larger than the whole queue is taken when it would be alone."""
        places = min(places, MAX_SEQUENCES_A_REQUEST)  # so that one long list to embed does not fill the queue
        seat.reserved_places = 0
        taken = sum(other.places for other in self.seats)
        if taken and taken + places > self.max_queue:
            raise HttpError(429, OVERLOADED)
        seat.reserved_places = places

    def drop_unread_replies(self) -> None:
        """Beyond the limit, those whose clients have not read for longest. The latest always stays."""
        waiting = [seat for seat in self.seats if seat.waiting_since]
        waiting.sort(key=lambda seat: seat.waiting_since or 0)
        held_bytes = sum(seat.held_bytes for seat in waiting)
        for seat in waiting[:-1]:
            if held_bytes <= MAX_UNREAD_BYTES:
                return
            held_bytes -= seat.held_bytes
            seat.hang_up()
