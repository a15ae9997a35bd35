"""Runs this folder's model with budwood on Inference Endpoints. `budwood init` wrote this file.

The host pins packages that budwood needs newer. So this file uses only the standard library: it installs budwood
into a private environment, runs it there in a worker process, and passes each call on as a line of JSON.
"""

from __future__ import annotations  # an old Python must get as far as the check of its version

import ast
import fcntl
import hashlib
import json
import logging
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

SOURCE = ""  # budwood's URL, or the name of a wheel beside this file
EXTRAS: list[str] = []  # such as "torch". Those that the model needs in order to load are added anyway.
PACKAGES: list[str] = []  # further requirements or pins, such as "einops" or "torch==2.13.0"

OLDEST_PYTHON = (3, 11)
GPU_DEVICE = Path("/dev/nvidiactl")  # a container has it only if it was given a GPU
READY_FILE = "ready"  # an environment without it is half built
PIP_LINES_IN_ERRORS = 8
# The host's pip settings that say how to reach packages. The others could pin them, or install them elsewhere.
PIP_NETWORK_SETTINGS = (
    "index-url", "extra-index-url", "no-index", "find-links", "trusted-host", "cert", "client-cert", "proxy",
    "timeout", "default-timeout", "retries",
)  # fmt: skip

log = logging.getLogger("budwood")

if sys.version_info < OLDEST_PYTHON:
    raise RuntimeError(
        f"budwood needs Python 3.11 or later, but this host has {sys.version_info[0]}.{sys.version_info[1]}."
        " Choose a newer image, or budwood's container."
    )


class HandlerError(Exception):
    """The host shows its text to the client."""


class EndpointHandler:
    def __init__(self, path: str = "", **options: Any) -> None:
        """An empty `path` means /repository. `options` are those of `budwood.load`."""
        self._load_message = encode({"path": path, "options": options})
        self._extras = set(EXTRAS)
        device = options.get("device") or os.environ.get("BUDWOOD_DEVICE", "").strip()
        if GPU_DEVICE.exists() and device != "cpu":
            self._extras.add("cuda")
        self._lock = threading.Lock()
        self._worker = self._start_worker()

    def __call__(self, data: Mapping[str, Any]) -> Any:
        message = encode(data)
        with self._lock:
            if not self._worker.is_running():
                self._worker = self._start_worker()
            answer = self._worker.ask(message)
            if answer.get("needs_restart"):
                self._worker.stop()
        if "error" in answer:
            raise HandlerError(answer["error"])
        return answer["reply"]

    def _start_worker(self) -> Worker:
        """Only loading shows which extras a model needs, so a missing one leads to another try."""
        while True:
            worker = Worker(private_python(sorted(self._extras)))
            answer = worker.ask(self._load_message)
            if "error" not in answer:
                return worker
            worker.stop()
            extra = answer.get("missing_extra")
            if extra is None or extra in self._extras:
                raise HandlerError(answer["error"])
            self._extras.add(extra)


class Worker:
    """A process that answers each message with one of its own. It ends when its pipe closes, so it never outlives us.

    The pipes are apart from stdout, so that what a library prints just goes to the host's log.
    """

    def __init__(self, python: Path) -> None:
        messages_out, messages_in = os.pipe()
        answers_out, answers_in = os.pipe()
        self._messages = os.fdopen(messages_in, "wb")
        self._answers = os.fdopen(answers_out, "rb")
        self._parent_id = os.getpid()
        try:
            self._process = subprocess.Popen(
                [python, "-I", "-u", "-m", "budwood.hosting.worker", str(messages_out), str(answers_in)],
                stdin=subprocess.DEVNULL,
                pass_fds=(messages_out, answers_in),
                env=clean_variables(),
                start_new_session=True,  # a signal to the host's group must let it finish its calls
            )
        finally:
            os.close(messages_out)
            os.close(answers_in)
        self.stop = weakref.finalize(self, end_process, self._process, self._parent_id)

    def is_running(self) -> bool:
        """A forked copy of the host gets a worker of its own, or the two would read each other's answers."""
        return os.getpid() == self._parent_id and self._process.poll() is None

    def ask(self, message: bytes) -> dict[str, Any]:
        try:
            with suppress(BrokenPipeError):  # the missing answer reports it
                self._messages.write(message)
                self._messages.flush()
            answer = self._answers.readline()
        except BaseException:
            self.stop()  # or its late answer would go to the next caller
            raise
        if not answer.endswith(b"\n"):
            status = self._process.wait()
            cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise HandlerError(f"budwood's process {cause}. The endpoint's log or its memory use may show why.")
        return json.loads(answer)


def end_process(process: subprocess.Popen[bytes], parent_id: int) -> None:
    if os.getpid() == parent_id:
        process.kill()
        process.wait()


def encode(message: object) -> bytes:
    try:
        return json.dumps(message, default=os.fspath).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise HandlerError('The request must be JSON, such as {"inputs": "..."}.') from error


def clean_variables() -> dict[str, str]:
    """The host's variables, without those that would lead Python or pip to the host's packages."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PIP_"))}
    if variables.get("HF_HUB_TOKEN"):  # the host's name for it
        variables.setdefault("HF_TOKEN", variables["HF_HUB_TOKEN"])
    return variables


def private_python(extras: list[str]) -> Path:
    """The interpreter of an environment with budwood. Each is built once and never changed, so workers share it."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(os.environ.get("BUDWOOD_CACHE") or Path(user_cache, "budwood")).absolute()
    url, content = locate_source()
    name = f"budwood[{','.join(extras)}]" if extras else "budwood"
    key = hashlib.sha256(json.dumps([sys.version, sys.base_prefix, content, name, PACKAGES]).encode()).hexdigest()
    folder = cache / "environments" / key[:32]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / READY_FILE).exists():
                log.warning("Installing %s into %s. This takes a while, once.", name, folder)
                build_environment(folder, [f"{name} @ {url}", *PACKAGES], lock.fileno())
    except OSError as error:
        raise HandlerError(
            f"Cannot write to the cache folder {cache}: {error.strerror}. Set BUDWOOD_CACHE to another folder."
        ) from error
    return folder / "bin" / "python"


def locate_source() -> tuple[str, str]:
    """budwood's URL, and a text that changes when its content does."""
    if "://" in SOURCE:
        return SOURCE, SOURCE
    wheel = Path(__file__).absolute().parent / SOURCE
    try:
        return wheel.as_uri(), hashlib.sha256(wheel.read_bytes()).hexdigest()
    except OSError as error:
        raise HandlerError(f"Cannot read {wheel}: {error.strerror}. Upload it with handler.py.") from error


def build_environment(folder: Path, requirements: list[str], lock_descriptor: int) -> None:
    """The host's pip does the installing, since the host may lack ensurepip."""
    create = [sys.executable, "-I", "-m", "venv", "--clear", "--without-pip", str(folder)]
    install = [sys.executable, "-P", "-m", "pip", "--python", str(folder / "bin" / "python"), "install"]
    install += ["--no-cache-dir", "--no-compile", "--no-input", "--disable-pip-version-check", *requirements]
    # A host may kill a slow start and try again. The shell then keeps the lock and finishes the work for the next try.
    install_and_mark = ["sh", "-c", '"$@" && touch "$0"', str(folder / READY_FILE), *install]
    variables = clean_variables() | pip_variables()
    log_path = folder.with_suffix(".log")
    with log_path.open("wb") as output:
        for command in (create, install_and_mark):
            done = subprocess.run(
                command, stdout=output, stderr=output, env=variables, pass_fds=[lock_descriptor], check=False
            )
            if done.returncode:
                last_lines = log_path.read_text(errors="replace").splitlines()[-PIP_LINES_IN_ERRORS:]
                raise HandlerError("\n".join([f"Cannot install budwood. {log_path} ends with:", *last_lines]))


def pip_variables() -> dict[str, str]:
    """The host's network settings for pip, from its files and its variables, and none of its other settings."""
    own = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    command = [sys.executable, "-P", "-m", "pip", "config", "list"]
    listing = subprocess.run(command, capture_output=True, text=True, env=clean_variables() | own, check=False)
    settings = dict(line.split("=", 1) for line in listing.stdout.splitlines() if "=" in line)
    variables = {"PIP_CONFIG_FILE": os.devnull}  # pip then reads no file
    for section in ("global", "install", ":env:"):  # the later wins
        for name in PIP_NETWORK_SETTINGS:
            if f"{section}.{name}" in settings:
                variables["PIP_" + name.upper().replace("-", "_")] = ast.literal_eval(settings[f"{section}.{name}"])
    return variables
