"""`budwood batch`: a file of inputs to a file of outputs, which a second run resumes."""

import json
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import typer

from budwood.cli.options import ADAPTERS, GENERATION, LOADING, ModelName, open_model, read_generation, with_options
from budwood.cli.rows import Row, read_rows
from budwood.errors import BudwoodError, LoadError, RequestError

if TYPE_CHECKING:
    from budwood.api import Model, Stream

log = logging.getLogger("budwood")

FORMAT_VERSION = 1
MARK = "budwood"  # the first key of each output line: which job and row it belongs to
INPUT_COLUMNS = ("inputs", "messages", "prompt", "input", "text")
OUTPUT_KEYS = (MARK, "generated_text", "generated_texts", "finish_reason", "trimmed_tokens", "logprobs", "error")


@with_options(loading=LOADING | ADAPTERS, generation=GENERATION)
def batch(
    model: ModelName,
    source: Annotated[Path, typer.Argument(metavar="IN", help="JSON Lines or CSV.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="JSON Lines.")],
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template and the recipe's format.")] = False,
    *,
    loading: dict[str, Any],
    generation: dict[str, Any],
) -> None:
    """Run every row of IN, and write OUT in the same order. After an interruption, the same command resumes."""
    from tqdm import tqdm

    options = read_generation(generation) | {"raw": raw}
    if source.exists() and not source.is_file():
        raise BudwoodError(f"{source} must be a regular file, since it is read more than once.")
    if not (total := sum(1 for _ in read_rows(source))):
        raise BudwoodError(f"{source} has no rows.")
    with open_model(model, loading) as loaded:
        _check_columns(loaded, source)
        job, rows = _job_digest(loaded, options), read_rows(source)
        with _open_output(target, source) as file:
            done, failed = _resume(file, job, rows)
            for line in tqdm(_run(loaded, rows, options, job), total=total, initial=done, unit="row", disable=None):
                file.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
                file.flush()
                failed += "error" in line
    log.info("Rows in %s: %d%s.", target, total, f", {failed} of them with an error" * bool(failed))


def _job_digest(model: "Model", options: dict[str, Any]) -> str:
    from budwood import cache

    main = model.adapters.main
    return cache.digest(
        model.base.digest, main.adapter.digest, model.quantize, main.recipe.source, sorted(options.items())
    )


def _mark(job: str, row: Row) -> dict[str, Any]:
    from budwood import cache

    return {"version": FORMAT_VERSION, "id": cache.digest(job, json.dumps(row.values))[:16]}


@contextmanager
def _open_output(target: Path, source: Path) -> Iterator[BinaryIO]:
    import fcntl

    try:
        if target.exists() and (not target.is_file() or target.samefile(source)):
            raise BudwoodError(f"{target} is the input, or no regular file. Name another file for the output.")
        with target.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield file
    except BlockingIOError as error:
        raise BudwoodError(f"Another batch is writing {target}.") from error
    except OSError as error:
        raise BudwoodError(f"Cannot write {target}: {error.strerror}. The same command resumes.") from error


def _resume(file: BinaryIO, job: str, rows: Iterator[Row]) -> tuple[int, int]:
    """Moves `rows` past those that are done, and drops a line that was cut off. Gives (done, failed)."""
    done = failed = kept = 0
    file.seek(0)
    for line in file:
        row = next(rows, None) if line.endswith(b"\n") else None
        opening = json.dumps({MARK: _mark(job, row)})[:-1].encode() if row else f'{{"{MARK}": {{'.encode()
        if not (
            line.startswith(opening) if row else not line.endswith(b"\n") and opening.startswith(line[: len(opening)])
        ):
            raise BudwoodError(
                f"{file.name} exists, and its line {done + 1} is not from this input, model and options."
                " Name another file, or remove it."
            )
        if row:
            done, failed, kept = (
                done + 1,
                failed + (b', "error": "' in line and "error" in json.loads(line)),
                kept + len(line),
            )
    file.truncate(kept)
    return done, failed


def _check_columns(model: "Model", source: Path) -> None:
    known = [*model.adapters.main.recipe.fields, *INPUT_COLUMNS]
    rows = [row for row in islice(read_rows(source), 100) if not row.error]
    wanted = {name.lower() for name in (*known, "adapter")}
    if rows and not any(wanted & row.columns.keys() for row in rows):
        found = ", ".join(list(rows[0].values)[:10])
        raise BudwoodError(f"{source} needs a column named {' or '.join(dict.fromkeys(known))}. It has: {found:.200}.")


def _start(model: "Model", row: Row, options: dict[str, Any]) -> "Stream":
    if row.error:
        raise RequestError(row.error)
    columns = row.columns
    adapter = columns.get("adapter")
    adapter = (adapter.strip() if isinstance(adapter, str) else adapter) or None
    finetune = model.adapters.get(adapter)
    given: Any = {
        name: columns[key] for name in finetune.recipe.fields for key in (name.lower(), name) if key in columns
    }
    if not given or options["raw"]:
        given = next((columns[name] for name in INPUT_COLUMNS if columns.get(name) not in (None, "")), None)
    if given is None:
        raise RequestError(f"Line {row.line} has no input.")
    given = finetune.as_input(given, [], options["raw"]) if isinstance(given, str) else given
    when = finetune.recipe.output.when
    extract = {"extract": columns[when.lower()]} if when and columns.get(when.lower()) not in (None, "") else {}
    return model.stream(given, adapter=adapter, **options, **extract)


def _finish(row: Row, stream: "Stream | str", job: str) -> dict[str, Any]:
    line: dict[str, Any] = {MARK: _mark(job, row)}
    for name, value in row.values.items():
        while name in OUTPUT_KEYS or name in line:
            name = f"input_{name}"
        line[name] = value
    if isinstance(stream, str):
        return line | {"error": stream}
    try:
        result = stream.result()
    except RequestError as error:
        return line | {"error": str(error)}
    optional = {
        "generated_texts": [one.text for one in result.sequences] if len(result.sequences) > 1 else None,
        "trimmed_tokens": result.trimmed_tokens,
        "logprobs": [score.logprob for score in (*(result.prompt_scores or ()), *(result.scores or ()))],
    }
    line |= {"generated_text": result.text, "finish_reason": result.finish_reason}
    return line | {key: value for key, value in optional.items() if value}


def _run(model: "Model", rows: Iterator[Row], options: dict[str, Any], job: str) -> Iterator[dict[str, Any]]:
    from budwood.api.model import IN_FLIGHT

    pending: deque[tuple[Row, Stream | str]] = deque()
    for row in rows:
        try:
            pending.append((row, _start(model, row, options)))
        except (RequestError, LoadError) as error:
            pending.append((row, str(error)))
        if len(pending) == IN_FLIGHT:
            yield _finish(*pending.popleft(), job)
    while pending:
        yield _finish(*pending.popleft(), job)
