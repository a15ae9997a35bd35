"""Each request's id, and its line in the log. Of what a client wrote, the line holds only an unknown route's path."""

import logging
import re
import time
from http import HTTPMethod
from urllib.parse import quote

from prometheus_client import Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from budwood.logs import FIELDS, REQUEST_ID, SUMMARY
from budwood.server.access import PLAYGROUND
from budwood.server.call import new_id
from budwood.server.errors import CLIENT_HUNG_UP, LOG_FIELDS

log = logging.getLogger("budwood")

ID_IN_SCOPE = "budwood.request_id"
ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's clients read the first, and Anthropic's the second
LONGEST_LOGGED_PATH = 80
_PROXYS_ID = re.compile(r"[0-9a-fA-F-]{16,64}")  # one of this form is kept, since it cannot hold text


class RequestLog:
    """The middleware. On a cluster's front, it leaves out the requests that a replica has logged."""

    def __init__(self, app: ASGIApp, requests: Counter | None = None) -> None:
        self._app = app
        self._requests = requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        given_id = Headers(scope=scope).get(ID_HEADERS[0], "")
        request_id: str = scope.setdefault(ID_IN_SCOPE, given_id if _PROXYS_ID.fullmatch(given_id) else new_id())
        scope[LOG_FIELDS] = {}
        status = CLIENT_HUNG_UP  # until a reply begins
        is_logged = False

        async def send_with_id(message: Message) -> None:
            nonlocal status, is_logged
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                is_logged = ID_HEADERS[0] in headers
                headers.update(dict.fromkeys(ID_HEADERS, request_id))
            await send(message)

        earlier_id = REQUEST_ID.set(request_id)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if not is_logged:
                self._record(scope, status, milliseconds=round((time.perf_counter() - started) * 1000))
            REQUEST_ID.reset(earlier_id)

    def _record(self, scope: Scope, status: int, milliseconds: int) -> None:
        route = getattr(scope.get("route"), "path", None)
        if self._requests:
            self._requests.labels(route or "-", status).inc()
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
        path = route or quote(scope["path"], errors="replace")[:LONGEST_LOGGED_PATH]
        level = logging.DEBUG if scope["path"].startswith(PLAYGROUND) else logging.INFO
        summary = {"method": method, "path": path, "status": status, "milliseconds": milliseconds}
        extra = {SUMMARY: summary, FIELDS: scope[LOG_FIELDS]}
        log.log(level, "%s %s %d %d ms", method, path, status, milliseconds, extra=extra)
