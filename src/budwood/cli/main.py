"""The `budwood` command."""

import os
import signal
import sys
import threading
from typing import Annotated

import typer
from tqdm import tqdm

from budwood import __version__
from budwood.cli.batch import batch
from budwood.cli.cache import cache
from budwood.cli.check import check
from budwood.cli.eval import evaluate
from budwood.cli.init import init
from budwood.cli.play import play
from budwood.cli.run import run
from budwood.cli.serve import serve
from budwood.errors import BudwoodError
from budwood.logs import log_to_stderr

app = typer.Typer(
    help="Run and serve fine-tuned language models. MODEL is a folder or a Hub id: a PEFT adapter, or a whole model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, serve, batch, evaluate, check, play, init, cache):
    app.command("eval" if command is evaluate else None)(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"budwood {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # every file is written so that a sudden end loses nothing
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which on macOS a sudden end leaks with a warning
    log_to_stderr()
    try:
        app(prog_name="budwood")
    except BudwoodError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os._exit(128 + signal.SIGPIPE)
