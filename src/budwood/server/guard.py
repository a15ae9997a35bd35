"""Who may call: keys, and the checks that keep a web page in the user's browser from driving the server."""

import base64
import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from budwood.errors import BudwoodError
from budwood.server.errors import HttpError, error_response

PLAYGROUND = "/playground"
OPEN_PATHS = ("/", "/health", "/ping", "/docs", "/openapi.json")  # to GET with no key


def _address(host: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host or "")
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return (address := _address(host)) is not None and address.is_loopback


def _host_name(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def holds_key(headers: Headers, key: str | None, scheme: str = "bearer") -> bool:
    """With `basic`, the key is the password, under any user name."""
    given_scheme, _, text = headers.get("authorization", "").partition(" ")
    given = text.strip().encode("latin-1")
    if scheme == "basic":
        with suppress(ValueError):
            given = base64.b64decode(given).partition(b":")[2]
    digests = hashlib.sha256(given).digest(), hashlib.sha256((key or "").encode()).digest()
    return hmac.compare_digest(*digests) and bool(key) and given_scheme.lower() == scheme


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    admin_key: str | None = None
    origins: tuple[str, ...] = ()
    any_host: bool = False  # the server was opened to a network, where it goes by names that we cannot know

    @classmethod
    def checked(cls, api_key: str | None, admin_key: str | None, origins: Iterable[str], any_host: bool) -> "Access":
        api_key, admin_key = (key and key.strip() for key in (api_key, admin_key))
        if "" in (api_key, admin_key):
            raise BudwoodError("A key is empty.")
        if api_key and api_key == admin_key:
            raise BudwoodError("The admin key must differ from the API key, which every client holds.")
        origins = tuple(origin.rstrip("/").lower() for origin in ([origins] if isinstance(origins, str) else origins))
        if bad := [origin for origin in origins if origin != "*" and "://" not in origin]:
            raise BudwoodError(f"--allow-origin takes an origin such as https://example.com, not {bad[0]!r}.")
        return cls(api_key, admin_key, origins, any_host)

    def check(self, method: str, path: str, headers: Headers) -> None:
        if self.api_key and path.startswith(PLAYGROUND):
            if not holds_key(headers, self.api_key, "basic"):
                raise HttpError(
                    401,
                    "Log in with any name, and the server's key or password.",
                    scheme='Basic realm="budwood", charset="UTF-8"',
                )
            # A browser sends the password by itself, also for another site's page.
            if (origin := headers.get("origin")) and origin.partition("://")[2] not in (
                headers.get("host"),
                headers.get("x-forwarded-host"),
            ):
                raise HttpError(403, "Only the playground's own page may call it.")
        elif self.api_key:
            is_open = method in ("GET", "HEAD") and path in OPEN_PATHS
            if not (is_open or holds_key(headers, self.api_key) or holds_key(headers, self.admin_key)):
                raise HttpError(401, "Send the server's key in the header `Authorization: Bearer KEY`.")
        elif "*" not in self.origins:
            self._check_browser(headers)

    def _check_browser(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        name = _host_name(f"//{host}")
        # A page can point a name of its own at this machine, but not an address.
        is_ours = _address(name) is not None or (name is not None and name in map(_host_name, self.origins))
        if not is_ours and not self.any_host:
            raise HttpError(403, f"This server does not go by the host {host!a:.80}. Name it with --allow-origin.")
        is_same = is_ours and origin in (f"http://{host}", f"https://{host}")
        if origin is not None and not is_same and origin not in self.origins:
            raise HttpError(403, f"Pages from {origin!a:.80} may not call this server. Name them with --allow-origin.")


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._access.check(scope["method"], scope["path"], Headers(scope=scope))
            except HttpError as error:
                app = error_response(error, scope["path"])
        await app(scope, receive, send)
