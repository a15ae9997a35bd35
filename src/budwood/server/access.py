"""Who may call, and who is calling. It also keeps a web page in the user's browser from driving the server."""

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
from budwood.server.dialects import Dialect
from budwood.server.errors import HttpError, error_response

PLAYGROUND = "/playground"
OPEN_PATHS = ("/", "/health", "/ping", "/docs", "/openapi.json")  # to GET with no key
DOCS_ASSETS = "/docs/assets"  # so are those under this
TENANT = "budwood.tenant"  # in a request's scope: its key's place, or else its address
PASSWORD_SCHEME = 'Basic realm="budwood", charset="UTF-8"'


def _address(host: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host or "")
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address is not None and address.is_loopback


def _host_name(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def holds_key(headers: Headers, key: str | None, scheme: str = "bearer") -> bool:
    """With `basic`, the key is the password, under any user name. Anthropic's header counts as `bearer`."""
    given_scheme, _, text = headers.get("authorization", "").partition(" ")
    given = text.strip().encode("latin-1")
    if scheme == "basic":
        with suppress(ValueError):
            _, _, given = base64.b64decode(given).partition(b":")
    elif _is_key(headers.get("x-api-key", "").strip().encode("latin-1"), key):
        return True
    return _is_key(given, key) and given_scheme.lower() == scheme


def _is_key(given: bytes, key: str | None) -> bool:
    is_same = hmac.compare_digest(hashlib.sha256(given).digest(), hashlib.sha256((key or "").encode()).digest())
    return is_same and bool(key)


def _key_holder(headers: Headers, keys: Iterable[str | None], scheme: str) -> str | None:
    return next((f"key {place}" for place, key in enumerate(keys) if holds_key(headers, key, scheme)), None)


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = ()  # one for each tenant
    admin_key: str | None = None
    origins: tuple[str, ...] = ()
    any_host: bool = False  # the server was opened to a network, where it goes by names that we cannot know

    @classmethod
    def checked(
        cls, api_keys: Iterable[str], admin_key: str | None, origins: Iterable[str], any_host: bool
    ) -> "Access":
        api_keys = tuple(key.strip() for key in api_keys)
        admin_key = admin_key and admin_key.strip()
        if "" in (*api_keys, admin_key):
            raise BudwoodError("A key is empty.")
        if admin_key in api_keys:
            raise BudwoodError("The admin key must differ from the API keys, which clients hold.")
        origins = tuple(origin.rstrip("/").lower() for origin in origins)
        for origin in origins:
            if origin != "*" and "://" not in origin:
                raise BudwoodError(f"--allow-origin takes an origin such as https://example.com, not {origin!r}.")
        return cls(api_keys, admin_key, origins, any_host)

    def check(self, scope: Scope) -> str:
        """Gives the caller's tenant."""
        headers = Headers(scope=scope)
        if self.api_keys and scope["path"].startswith(PLAYGROUND):
            return self._check_password(headers)
        if self.api_keys:
            holder = _key_holder(headers, (*self.api_keys, self.admin_key), "bearer")
            is_public = scope["path"] in OPEN_PATHS or scope["path"].startswith(f"{DOCS_ASSETS}/")
            is_open = is_public and scope["method"] in ("GET", "HEAD")
            if not holder and not is_open:
                raise HttpError(401, "Send the server's key in the header `Authorization: Bearer KEY`, or `x-api-key`.")
            return holder or ""
        if "*" not in self.origins:
            self._check_browser(headers)
        client_address, _ = scope.get("client") or ("", 0)
        return f"address {client_address}"

    def _check_password(self, headers: Headers) -> str:
        holder = _key_holder(headers, self.api_keys, "basic")
        if not holder:
            raise HttpError(401, "Log in with any name, and the server's key or password.", scheme=PASSWORD_SCHEME)
        # A browser sends the password by itself, also for another site's page.
        if origin := headers.get("origin"):
            _, _, origin_host = origin.partition("://")
            if origin_host not in (headers.get("host"), headers.get("x-forwarded-host")):
                raise HttpError(403, "Only the playground's own page may call it.")
        return holder

    def _check_browser(self, headers: Headers) -> None:
        host = headers.get("host", "localhost")
        name = _host_name(f"//{host}")
        # A page can point a name of its own at this machine, but not an address.
        is_ours = _address(name) is not None or (name is not None and name in map(_host_name, self.origins))
        if not is_ours and not self.any_host:
            raise HttpError(403, f"This server does not go by the host {host!a:.80}. Name it with --allow-origin.")
        origin = headers.get("origin")
        is_same_site = is_ours and origin in (f"http://{host}", f"https://{host}")
        if origin is not None and not is_same_site and origin not in self.origins:
            raise HttpError(403, f"Pages from {origin!a:.80} may not call this server. Name them with --allow-origin.")


class AccessCheck:
    """The middleware."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                scope[TENANT] = self._access.check(scope)
            except HttpError as error:
                app = error_response(error, Dialect.of(scope["path"]))
        await app(scope, receive, send)
