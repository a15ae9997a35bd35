"""`budwood batch`: a file of inputs to a file of outputs, which a second run resumes."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from budwood.cli.batch.output import Output, open_output
from budwood.cli.options import (
    ADAPTERS,
    GENERATION,
    LOADING,
    ModelName,
    open_model,
    read_generation,
    read_loading,
    with_options,
)
from budwood.cli.rows import read_rows
from budwood.errors import BudwoodError

if TYPE_CHECKING:
    from budwood.api import Model

log = logging.getLogger("budwood")

CAUSES_IN_LOG = 5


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
    """Run every row of IN, and write OUT in the same order. The same command resumes, and retries failed rows."""
    options = read_generation(generation) | {"raw": raw}
    if source.exists() and not source.is_file():
        raise BudwoodError(f"{source} must be a regular file, since it is read more than once.")
    row_count = sum(1 for _ in read_rows(source))
    if not row_count:
        raise BudwoodError(f"{source} has no rows.")
    load_options, _ = read_loading(loading)

    from budwood.cli.batch.runner import check_columns  # it imports the engine

    with open_model(model, loading) as loaded:
        check_columns(loaded, source)
        with open_output(target, source) as output:
            failures = _complete(output, source, row_count, loaded, options, checkers=load_options.get("safety", ()))

    failures.log_causes()
    if failures.count == row_count:
        raise BudwoodError(f"Every row failed. {target} has each one's error, and the same command retries them.")
    if failures.count:
        log.warning("Rows in %s: %d, of which %d failed. The same command retries.", target, row_count, failures.count)
    else:
        log.info("Rows in %s: %d.", target, row_count)


class Failures:
    """Counts errors by their cause. Those that differ only in their numbers have the same one."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    @property
    def count(self) -> int:
        return self._counts.total()

    def add(self, error: str) -> None:
        cause = re.sub(r"\d+", "", error)
        self._counts[cause] += 1
        self._examples.setdefault(cause, error)

    def log_causes(self) -> None:
        for cause, count in self._counts.most_common(CAUSES_IN_LOG):
            log.warning("%d failed like this: %s", count, self._examples[cause])


def _complete(
    output: Output, source: Path, row_count: int, model: "Model", options: dict[str, Any], checkers: list[str]
) -> Failures:
    """Retries the rows that failed, and then runs those that have no line yet."""
    from tqdm import tqdm

    from budwood.cli.batch.ids import RowIds
    from budwood.cli.batch.resume import read_earlier_work
    from budwood.cli.batch.runner import RowRunner

    ids = RowIds(model, options, checkers)
    runner = RowRunner(model, options, ids)
    earlier = read_earlier_work(output, source, ids)
    output.keep_through(earlier.last_line)
    failures = Failures()
    progress = tqdm(total=row_count, initial=earlier.line_count - len(earlier.failed), unit="row", disable=None)

    def counted(lines: Iterator[tuple[int, dict[str, Any]]]) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, line in lines:
            if "error" in line:
                failures.add(line["error"])
            progress.update()
            yield index, line

    with progress:
        if earlier.failed or earlier.recovered:
            failed_rows = ((index, row) for index, row in enumerate(read_rows(source)) if index in earlier.failed)
            output.replace(counted(runner.run(failed_rows)), earlier.recovered)
        output.discard_journal()
        new_rows = islice(enumerate(read_rows(source)), earlier.line_count, None)
        for _, line in counted(runner.run(new_rows)):
            output.append(line)
    return failures
