"""The process behind a written `handler.py`. Its arguments are two pipes, which carry lines of JSON.

The first message is `{"path", "options"}`, and each later one is a request's body. Each gets one answer:
`{"reply"}`, or `{"error"}` with `missing_extra` or `needs_restart` where that would help.
"""

import json
import logging
import os
import queue
import re
import sys
import threading
from typing import Any, BinaryIO

import budwood
from budwood.errors import BudwoodError, EngineError, StepError, first_line
from budwood.logs import log_to_stderr

log = logging.getLogger("budwood")

MISSING_EXTRA = re.compile(r"needs the (torch|cuda|azure) extra")  # as `needs_extra` words it


def main(messages_descriptor: int, answers_descriptor: int) -> None:
    log_to_stderr()
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    reader = threading.Thread(target=_read, args=(_open_pipe(messages_descriptor, "rb"), messages), daemon=True)
    reader.start()
    answers = _open_pipe(answers_descriptor, "wb")

    try:
        load = json.loads(messages.get())
        handler = budwood.EndpointHandler(load["path"], **load["options"])
    except Exception as error:
        _send(answers, _describe(error))
        return
    _send(answers, {"reply": None})

    while True:
        try:
            _send(answers, {"reply": handler(json.loads(messages.get()))})
        except Exception as error:
            _send(answers, _describe(error))


def _open_pipe(descriptor: int, mode: str) -> BinaryIO:
    os.set_inheritable(descriptor, False)  # a process of ours that kept it open would hide our end from the host
    return os.fdopen(descriptor, mode)  # type: ignore[return-value]


def _read(pipe: BinaryIO, messages: queue.SimpleQueue[bytes]) -> None:
    """On a thread of its own, so that the host's end is ours too, even in the middle of a load or a call."""
    for line in pipe:
        messages.put(line)
    os._exit(0)


def _send(pipe: BinaryIO, answer: dict[str, Any]) -> None:
    pipe.write(json.dumps(answer).encode() + b"\n")
    pipe.flush()


def _describe(error: Exception) -> dict[str, Any]:
    if not isinstance(error, BudwoodError):
        log.error("The handler failed.", exc_info=error)
        return {"error": f"{type(error).__name__}: {first_line(error)}"}
    missing_extra = MISSING_EXTRA.search(str(error))
    return {
        "error": str(error),
        "missing_extra": missing_extra[1] if missing_extra else None,
        "needs_restart": isinstance(error, EngineError) and not isinstance(error, StepError),
    }


if __name__ == "__main__":
    main(messages_descriptor=int(sys.argv[1]), answers_descriptor=int(sys.argv[2]))
