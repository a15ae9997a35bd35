"""`budwood batch`: a file of inputs to a file of outputs, which a second run resumes."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from budwood.cli.batch.lines import JsonLines, Storage, failure_of
from budwood.cli.batch.output import Output, open_output
from budwood.cli.options import (
    ADAPTERS,
    EMBEDDING,
    GENERATION,
    LOADING,
    ModelName,
    open_model,
    read_generation,
    read_loading,
    read_pairs,
    with_options,
)
from budwood.cli.reading import FORMATS, Columns, Raw, System
from budwood.errors import BudwoodError

if TYPE_CHECKING:
    from budwood.api import Model
    from budwood.cli.batch.ids import RowIds
    from budwood.cli.batch.runner import RowFormat
    from budwood.data.reader import Reader

log = logging.getLogger("budwood")

CAUSES_IN_LOG = 5
OPENAI_KEYS = {"custom_id", "body"}  # of a line in one of its Batch files


@with_options(loading=LOADING | ADAPTERS, generation=GENERATION, embedding=EMBEDDING)
def batch(
    model: ModelName,
    source: Annotated[Path, typer.Argument(metavar="IN", help=FORMATS)],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="JSON Lines, or CSV if it is named .csv.")],
    raw: Raw = False,
    column: Columns = None,
    system: System = None,
    *,
    loading: dict[str, Any],
    generation: dict[str, Any],
    embedding: dict[str, Any],
) -> None:
    """Run every row of IN, and write OUT in the same order. The same command resumes, and retries failed rows."""
    from budwood.cli.batch.ids import RowIds  # these import the engine
    from budwood.data.reader import Reader

    options = read_generation(generation) | embedding | {"raw": raw}
    reader = Reader(source, columns=read_pairs("--column", column), system=system, raw=raw)
    load_options, _ = read_loading(loading)
    with open_model(model, loading) as loaded:
        row_format = _row_format(loaded, reader, options)
        row_count = row_format.row_count
        storage = _storage(target, row_format)
        log.info("%s", row_format.description)
        ids = RowIds(loaded, options, load_options.get("safety", ()), reader)
        with open_output(target, source, storage) as output:
            failures = _complete(output, reader, row_format, loaded, ids)

    failures.log_causes()
    if failures.count == row_count:
        raise BudwoodError(f"Every row failed. {target} has each one's error, and the same command retries them.")
    if failures.count:
        log.warning("Rows in %s: %d, of which %d failed. The same command retries.", target, row_count, failures.count)
    else:
        log.info("Rows in %s: %d.", target, row_count)


def _row_format(model: "Model", reader: "Reader", options: dict[str, Any]) -> "RowFormat":
    first = next((row for row in reader.rows() if not row.error), None)
    if first and first.values.keys() >= OPENAI_KEYS:
        from budwood.cli.batch.openai_rows import OpenAiRows  # it imports the server

        return OpenAiRows(model, reader, options)
    from budwood.cli.batch.data_rows import DataRows

    return DataRows(model, reader, options)


def _storage(target: Path, row_format: "RowFormat") -> Storage:
    from budwood.cli.batch.spreadsheet import Spreadsheet

    return Spreadsheet(row_format.output_columns()) if target.suffix.lower() == ".csv" else JsonLines()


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


def _complete(output: Output, reader: "Reader", row_format: "RowFormat", model: "Model", ids: "RowIds") -> Failures:
    """Retries the rows that failed, and then runs those that have no line yet."""
    from tqdm import tqdm

    from budwood.cli.batch.resume import read_earlier_work
    from budwood.cli.batch.runner import RowRunner

    runner = RowRunner(model, row_format, ids)
    earlier = read_earlier_work(output, reader, row_format, ids)
    if earlier.misread:
        log.warning(
            "%d finished lines, from line %d on, are from a budwood that showed the model the reference answer or left"
            " a column out of the prompt. They are kept. To run them again, name a new file.",
            len(earlier.misread),
            earlier.misread[0],
        )
    output.keep_through(earlier.last_line)
    failures = Failures()
    finished_count = earlier.line_count - len(earlier.failed)
    progress = tqdm(total=row_format.row_count, initial=finished_count, unit="row", disable=None)

    def counted(lines: Iterator[tuple[int, dict[str, Any]]]) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, line in lines:
            if (error := failure_of(line)) is not None:
                failures.add(error)
            progress.update()
            yield index, line

    with progress:
        if earlier.failed or earlier.recovered:
            failed_rows = ((index, row) for index, row in enumerate(reader.rows()) if index in earlier.failed)
            output.replace(counted(runner.run(failed_rows)), earlier.recovered)
        output.discard_journal()
        new_rows = islice(enumerate(reader.rows()), earlier.line_count, None)
        for _, line in counted(runner.run(new_rows)):
            output.append(line)
    return failures
