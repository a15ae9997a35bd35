"""Finds what an earlier run of a batch finished, and refuses output that came from anything else."""

from dataclasses import dataclass, field

from budwood.cli.batch.ids import RowIds
from budwood.cli.batch.lines import MARK, Line
from budwood.cli.batch.output import Output
from budwood.cli.batch.runner import RowFormat
from budwood.data.reader import Reader
from budwood.data.rows import Row
from budwood.errors import LoadError, RequestError

FIRST_VERSION_OF_READER = 3  # before it, a row's input was one column, whole


@dataclass
class EarlierWork:
    line_count: int = 0  # the file has lines for this many rows, the first ones
    last_line: Line | None = None
    failed: set[int] = field(default_factory=set)  # the indices of those to run again
    recovered: dict[int, Line] = field(default_factory=dict)  # failed in the file, but finished in its journal
    misread: list[int] = field(default_factory=list)  # numbers of finished lines whose rows now give another prompt


def read_earlier_work(output: Output, reader: Reader, row_format: RowFormat, ids: RowIds) -> EarlierWork:
    """Changes nothing. A failed line holds no text, so its row, its adapter and the options may all have changed."""
    work = EarlierWork()
    journal = output.journal()
    rows = reader.rows()
    for index, line in enumerate(output.lines()):
        row = next(rows, None)
        if row is None:
            raise line.refusal(f"has no row in {reader.name}")
        if not line.failed:
            _require_match(line, row, row_format, ids)
            if line.values[MARK]["version"] < FIRST_VERSION_OF_READER and row_format.was_misread(row):
                work.misread.append(line.number)
        elif index in journal and not journal[index].failed:
            _require_match(journal[index], row, row_format, ids)
            work.recovered[index] = journal[index]
        else:
            work.failed.add(index)
        work.line_count += 1
        work.last_line = line
    return work


def _require_match(line: Line, row: Row, row_format: RowFormat, ids: RowIds) -> None:
    mark = line.values[MARK]
    try:
        expected = ids.of_finished(row, row_format.adapter_name(row), mark["version"])
    except (RequestError, LoadError) as error:
        raise line.refusal(f"is from an adapter that cannot be used now ({error})") from error
    has_its_options = mark["version"] >= FIRST_VERSION_OF_READER or ids.fits_old_versions
    if mark.get("id") != expected or not has_its_options:
        raise line.refusal("is not from this input, model, adapter and options")
