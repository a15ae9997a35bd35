"""budwood as a process, and as a server on loopback."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import count
from typing import NamedTuple

from budwood.server import running
from budwood.server.access import Access
from budwood.server.app import make_app


def command(*arguments):
    return [sys.executable, "-m", "budwood", *map(str, arguments)]


def budwood(*arguments, stdin=b"", **variables):
    done = subprocess.run(
        command(*arguments), input=stdin, capture_output=True, env=os.environ | variables, check=False
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def assert_refused(done, cause):
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (1, "", False), done.stderr
    assert errors == done.stderr.splitlines()[-1:] and cause in errors[0], done.stderr


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Reply(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Server:
    def __init__(self, port, app=None):
        self.port, self.app, self.url = port, app, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, **headers):
        """The open connection, whose reply has not been read."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, **headers):
        connection = self.send(path, body, **headers)
        response = connection.getresponse()
        reply = Reply(response.status, {k.lower(): v for k, v in response.getheaders()}, response.read().decode())
        connection.close()
        return reply

    def metric(self, name):
        lines = self.call("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"budwood_{name}"))


@contextmanager
def serving(model, max_queue=512, app=None, port=0, **access):
    listener = running.bind("127.0.0.1", port)
    listener.listen()
    app = app or make_app(model, Access(**access), max_queue)
    server = running.make_server(app)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield Server(listener.getsockname()[1], app)
    finally:
        server.should_exit, server.config.timeout_graceful_shutdown = True, 2
        thread.join()


@contextmanager
def serving_process(*arguments, **variables):
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | variables}
    with subprocess.Popen(command("serve", *arguments, "--port", 0), **options) as process:
        try:
            listening = next(line for line in process.stderr if "Listening" in line)
            server = Server(int(re.search(r"http:\S+:(\d+)", listening)[1]))
            server.process, server.log = process, []
            reader = threading.Thread(target=lambda: [server.log.append(line) for line in process.stderr])
            reader.start()
            yield server
        finally:
            process.terminate()
            process.wait(60)
        reader.join()


@contextmanager
def paused(model, after_steps=0):
    """Holds the engine at its next step, so that a test need not race it."""
    runner, gate = model.engine.runner, threading.Event()
    forward, steps = runner.forward, count()
    runner.forward = lambda *arguments: (next(steps) < after_steps or gate.wait()) and forward(*arguments)
    try:
        yield
    finally:
        del runner.forward
        gate.set()
