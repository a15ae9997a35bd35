"""Servers on loopback, for the length of a measurement."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple


class Running(NamedTuple):
    port: int
    pid: int
    start_seconds: float


def request(port, path, body=None, key=None):
    """The response, unread. Closing it hangs up."""
    connection = HTTPConnection("127.0.0.1", port, timeout=900)
    headers = {"Content-Type": "application/json", "Connection": "close"} | (
        {"Authorization": f"Bearer {key}"} if key else {}
    )
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
    return connection.getresponse()


def memory(pid="self", field="VmHWM"):
    """Bytes resident, mapped files included: by default at the peak."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


@contextmanager
def running(*command, env=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    started, quiet = time.perf_counter(), subprocess.DEVNULL
    with subprocess.Popen([*map(str, command), "--port", str(port)], stdout=quiet, stderr=quiet, env=env) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    if request(port, "/health").status == 200:
                        break
                time.sleep(0.02)
            else:
                sys.exit(f"{command} did not start.")
            yield Running(port, process.pid, time.perf_counter() - started)
        finally:
            process.terminate() if "--replicas" in command else process.kill()  # a local Ray cleans up first


def budwood(*arguments, env=None):
    return running(sys.executable, "-m", "budwood", "serve", *arguments, env=env)
