"""Listening, and stopping."""

import gc
import logging
import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from budwood.errors import BudwoodError
from budwood.machine import allow_many_open_files

log = logging.getLogger("budwood")

DRAIN_SECONDS = 300
KEEP_ALIVE_SECONDS = 75
SWITCH_SECONDS = 0.0005  # a step waits so long for the GIL, many times over, while another thread builds a large reply


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port is known at once. Connections are refused until `run`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise BudwoodError(f"Cannot listen on {host} port {port}: {error.strerror}.") from error
    return listener


def address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(app: FastAPI) -> uvicorn.Server:
    app.state.server = uvicorn.Server(
        uvicorn.Config(
            app, log_config=None, log_level="warning", access_log=False, ws="none",
            server_header=False, proxy_headers=False, timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
    )  # fmt: skip
    return app.state.server


def run(app: FastAPI, listener: socket.socket) -> None:
    """Until SIGTERM or SIGINT. Requests in flight are finished first."""
    server = make_server(app)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again after draining
        signal.signal(number, server.handle_exit)
    gc.freeze()  # what loading made is never garbage, and a full collection would pause every stream
    sys.setswitchinterval(SWITCH_SECONDS)
    allow_many_open_files()
    listener.listen()
    log.info("Listening on %s", address(listener))
    server.run([listener])
