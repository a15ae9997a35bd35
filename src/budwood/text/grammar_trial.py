"""Compiles each new grammar once in a process of its own, under limits.

llguidance is native code with no way to interrupt it, and a short grammar can exhaust its stack, or run for minutes.
Run as a script, this file is that process, so it imports nothing of budwood's.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import llguidance

CPU_SECONDS = 0.5
MEMORY_BYTES = 200_000_000
STACK_BYTES = 2 * 2**20  # a quarter of a thread's, and enough for about 500 `$ref`s in a chain
MAX_LEXER_STATES = 40_000  # about 20 MB
LIMITS = llguidance.LLParserLimits(max_lexer_states=MAX_LEXER_STATES, verbose_errors=False)

TOO_SLOW = f"compiling it takes more than {CPU_SECONDS} s."
TOO_DEEP = "it nests too deeply, or has too long a chain of references."
TOO_LARGE = f"compiling it takes more than {MEMORY_BYTES // 10**6} MB."
CAUSES = {signal.SIGPROF: TOO_SLOW, signal.SIGSEGV: TOO_DEEP, signal.SIGBUS: TOO_DEEP}


class Trial:
    """The process starts on first use, and again after a grammar has ended it. It ends when its input closes."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def objection(self, grammar: str) -> str | None:
        """Why it is not safe to compile."""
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
                self._process.stdin.write(json.dumps(grammar).encode() + b"\n")
                self._process.stdin.flush()
            if self._process.stdout.readline():
                return None
            status = self._process.wait()
            if status >= 0:
                raise OSError(f"The process that tries grammars ended with the status {status}.")
            return CAUSES.get(signal.Signals(-status), TOO_LARGE)

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:  # leaving it closes the pipes, and waits
                self._process.kill()
            self._process = None


def _try_each_line() -> None:
    tokenizer = llguidance.LLTokenizer("byte")
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        llguidance.LLMatcher(tokenizer, json.loads(line), log_level=0, limits=LIMITS).compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS takes no such limit, and there the limit on time bounds the memory
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_try_each_line).start()
