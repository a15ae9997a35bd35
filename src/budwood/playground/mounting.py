"""Puts the page on a server, with all of Gradio closed that the page does not use."""

import asyncio
import re
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.datastructures import MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from budwood.api import Model
from budwood.errors import BudwoodError, first_line
from budwood.playground.page import Page

# The browser fetches from this server alone, whatever ends up on the page.
POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'; form-action 'self'"
# A page that has lost its server asks for `app_id` until that answers, and then reloads.
USED_CALLS = re.compile(r"(queue/(join|data)|heartbeat/\w+|info|app_id)/?")
STOP_CHECK_SECONDS = 0.5
STYLE = Path(__file__).with_name("style.css")


async def _receive_until_stopping(receive: Receive, server: uvicorn.Server) -> Message:
    """An open page keeps a connection for ever, which must not keep the server from stopping."""
    while not server.should_exit:
        with suppress(TimeoutError):
            return await asyncio.wait_for(receive(), STOP_CHECK_SECONDS)
    return {"type": "http.disconnect"}


class Confined:
    def __init__(self, app: ASGIApp, path: str) -> None:
        self._app = app
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = POLICY
            await send(message)

        if scope["type"] != "http" or not scope["path"].startswith(self._path):
            return await self._app(scope, receive, send)
        _, is_call, call = scope["path"].partition("/gradio_api/")
        server = getattr(scope["app"].state, "server", None)
        if server and call.startswith("heartbeat/"):
            receive = partial(_receive_until_stopping, receive, server)
        is_closed = is_call and not USED_CALLS.fullmatch(call)  # such as uploads, files and the proxy
        app = PlainTextResponse("Not Found", 404) if is_closed else self._app
        await app(scope, receive, send_with_policy)


def mount(app: FastAPI, path: str, model: Model, needs_key: bool) -> None:
    blocks = Page(model, needs_key).blocks.queue(default_concurrency_limit=16, max_size=64, api_open=False)
    theme = gr.themes.Default(
        primary_hue="green", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
    )
    gr.mount_gradio_app(
        app, blocks, path, theme=theme, css_paths=STYLE, ssr_mode=False, mcp_server=False, enable_monitoring=False
    )
    app.add_middleware(Confined, path=path)


def share(port: int) -> str:
    """A public address, through Gradio's tunnel."""
    try:
        return gr.networking.setup_tunnel("127.0.0.1", port, secrets.token_urlsafe(32), None, None)
    except Exception as error:
        raise BudwoodError(f"Cannot make a shared link: {first_line(error)}") from error
