"""Compiles each new grammar once, and validates finished values, in a process of its own, under limits.

llguidance is native code with no way to interrupt it, and a short grammar can exhaust its stack, or run for minutes.
So can a schema's validation.
Run as a script, this file is that process, so it imports nothing of budwood's.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any

import llguidance

CPU_SECONDS = 0.5
MEMORY_BYTES = 200_000_000
STACK_BYTES = 2 * 2**20  # a quarter of a thread's, and enough for about 500 `$ref`s in a chain
PYTHON_FRAMES = 3000  # validation takes a few for each of those
MAX_LEXER_STATES = 40_000  # about 20 MB
LIMITS = llguidance.LLParserLimits(max_lexer_states=MAX_LEXER_STATES, verbose_errors=False)
ON_MACOS = sys.platform == "darwin"
# On Apple silicon the timer of CPU time can fire far too early, so there the clock stands in for it.
TIMER = signal.ITIMER_REAL if ON_MACOS else signal.ITIMER_PROF

TOO_SLOW = f"{{}} takes more than {CPU_SECONDS} s."
TOO_DEEP = "it nests too deeply, or has too long a chain of references."
TOO_LARGE = f"{{}} takes more than {MEMORY_BYTES // 10**6} MB."
CAUSES = {signal.SIGPROF: TOO_SLOW, signal.SIGALRM: TOO_SLOW, signal.SIGSEGV: TOO_DEEP, signal.SIGBUS: TOO_DEEP}
TOKEN_BY_ID = re.compile(r"<\[\d+\]>")


class Trial:
    """The process starts on first use, and again after a grammar has ended it. It ends when its input closes."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def objection(self, grammar: str) -> str | None:
        """Why it is not safe to compile."""
        return self._ask("compiling it", {"grammar": TOKEN_BY_ID.sub("<[0]>", grammar)})  # its tokens are bytes

    def fault(self, json_text: str, schema: Mapping[str, Any]) -> str | None:
        """Why the text is no valid value. That quotes only the schema."""
        return self._ask("validating it", {"text": json_text, "schema": schema})

    def _ask(self, work: str, question: Mapping[str, Any]) -> str | None:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.close()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", __file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,  # a panic's message may quote the grammar
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # Ctrl-C is for the parent alone
                )
            assert self._process.stdin and self._process.stdout
            with suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps(question).encode() + b"\n")
                self._process.stdin.flush()
            if answer := self._process.stdout.readline():
                return json.loads(answer)
            status = self._process.wait()
            if status >= 0:
                raise OSError(f"The process that tries grammars ended with the status {status}.")
            return CAUSES.get(signal.Signals(-status), TOO_LARGE).format(work)

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:  # leaving it closes the pipes, and waits
                self._process.kill()
            self._process = None


def _exact_number(text: str) -> int | Decimal:
    """In binary, 0.07 is no multiple of 0.01."""
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else number


@cache
def _validator_class(lists_items: bool) -> Any:
    """Older drafts give a tuple's items as a list. Patterns may use Unicode classes, which `re` lacks."""
    import jsonschema
    import regex

    def match_pattern(_validator: object, pattern: str, value: object, _schema: object) -> Iterator[Exception]:
        if isinstance(value, str) and not regex.search(pattern, value):
            yield jsonschema.ValidationError("")

    draft = jsonschema.Draft201909Validator if lists_items else jsonschema.Draft202012Validator
    return jsonschema.validators.extend(draft, {"pattern": match_pattern})


def _fault(text: str, schema: dict[str, Any], validator_class: Any) -> str | None:
    import referencing

    try:
        value = json.loads(text, parse_float=_exact_number)
    except ValueError:
        return "it is no whole JSON value."
    schema.pop("$schema", None)  # or a reference to the root would choose another validator
    # With an empty registry, no reference is fetched.
    validator = validator_class(schema, format_checker=validator_class.FORMAT_CHECKER, registry=referencing.Registry())
    try:
        broken = next(validator.iter_errors(value), None)
    except Exception as error:  # a faulty schema can raise anything
        return f"its schema cannot be applied ({type(error).__name__})."
    return broken and f"it breaks the schema's {'/'.join(map(str, broken.absolute_schema_path)):.200}."


def _peak_bytes_on_macos() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts kilobytes


def _try_each_line() -> None:
    peak_at_start = _peak_bytes_on_macos()
    tokenizer = llguidance.LLTokenizer("byte")
    for line in sys.stdin.buffer:
        question = json.loads(line, parse_float=_exact_number)
        validator_class = _validator_class(b'"items": [' in line) if "schema" in question else None
        answer = None
        signal.setitimer(TIMER, CPU_SECONDS)  # its signal ends the process
        if validator_class:
            answer = _fault(question["text"], question["schema"], validator_class)
        else:
            llguidance.LLMatcher(tokenizer, question["grammar"], log_level=0, limits=LIMITS).compute_bitmask()
        signal.setitimer(TIMER, 0)
        if ON_MACOS and _peak_bytes_on_macos() - peak_at_start > MEMORY_BYTES:
            raise MemoryError
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS refuses so low a limit, so there the memory is checked afterwards
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    sys.setrecursionlimit(PYTHON_FRAMES)
    threading.stack_size(STACK_BYTES)
    threading.excepthook = lambda _: os.abort()  # such as MemoryError
    threading.Thread(target=_try_each_line).start()
