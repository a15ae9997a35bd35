"""A grammar holds a value to most of its schema. Here the finished value is held to all of it."""

import json
import threading
from collections import defaultdict

from budwood.api.pieces import PartMaker, PieceMaker
from budwood.api.request import Request
from budwood.api.results import FINISH_REASONS
from budwood.engine.tasks import Deliver, Event
from budwood.errors import RequestError
from budwood.text.replies.parts import Reply


def validated(request: Request, deliver: Deliver) -> Deliver:
    tools = request.plan.tools
    has_schema = request.settings.json_schema is not None or (tools and tools.strict_names)
    return _Validation(request, deliver).put if has_schema else deliver


class _Validation:
    """Passes events on, but each sequence's last only once all have ended and are valid."""

    def __init__(self, request: Request, deliver: Deliver) -> None:
        self._request = request
        self._deliver = deliver
        self._by_sequence: dict[int, list[Event]] = defaultdict(list)
        self._last_events: list[Event] = []

    def put(self, events: list[Event] | Exception) -> None:
        if isinstance(events, Exception):
            self._deliver(events)
            return
        for event in events:
            self._by_sequence[event.sequence].append(event)
        if going_on := [event for event in events if not event.ended_by]:
            self._deliver(going_on)
        ending = [event for event in events if event.ended_by]
        self._last_events += ending
        if ending and len(self._last_events) == self._request.settings.num_return_sequences:
            threading.Thread(target=self._finish, name="budwood-validation", daemon=True).start()

    def _finish(self) -> None:
        try:
            for last in self._last_events:
                if last.ended_by and FINISH_REASONS[last.ended_by] == "stop":
                    _validate(self._request, self._by_sequence[last.sequence])
        except Exception as error:
            self._deliver(error)
        else:
            self._deliver(self._last_events)


def _validate(request: Request, events: list[Event]) -> None:
    validate = request.finetune.language.grammars.validate
    tools = request.plan.tools
    pieces = list(map(PieceMaker(request).piece, events))
    reply = Reply.of(PartMaker(request).parts(pieces)) if tools else Reply(content="".join(one.text for one in pieces))
    if tools and tools.strict_names:
        if len(reply.tool_calls) < max(len(reply.arguments), tools.required):
            raise RequestError("The reply is withheld: it ended before its call was whole.", "tools")
        for name, arguments in reply.tool_calls:
            if name not in tools.argument_schemas:
                raise RequestError("The reply is withheld: it calls a function that it may not.", "tools")
            if name in tools.strict_names:
                validate(json.dumps(arguments), tools.argument_schemas[name], f"The call to {name} is", "tools")
    if request.settings.json_schema is not None and not reply.arguments:
        validate(reply.content, request.settings.json_schema, "The reply for the json_schema is", "json_schema")
