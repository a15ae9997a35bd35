"""Finds what an earlier run of a batch finished, and refuses output that came from anything else."""

from dataclasses import dataclass, field
from pathlib import Path

from budwood.cli.batch.ids import RowIds
from budwood.cli.batch.output import MARK, Line, Output
from budwood.cli.rows import Row, read_rows
from budwood.errors import LoadError, RequestError


@dataclass
class EarlierWork:
    line_count: int = 0  # the file has lines for this many rows, the first ones
    last_line: Line | None = None
    failed: set[int] = field(default_factory=set)  # the indices of those to run again
    recovered: dict[int, Line] = field(default_factory=dict)  # failed in the file, but finished in its journal


def read_earlier_work(output: Output, source: Path, ids: RowIds) -> EarlierWork:
    """Changes nothing. A failed line holds no text, so its row, its adapter and the options may all have changed."""
    work = EarlierWork()
    journal = output.journal()
    rows = read_rows(source)
    for index, line in enumerate(output.lines()):
        row = next(rows, None)
        if row is None:
            raise line.refusal(f"has no row in {source}")
        if not line.failed:
            _require_match(line, row, ids)
        elif index in journal and not journal[index].failed:
            _require_match(journal[index], row, ids)
            work.recovered[index] = journal[index]
        else:
            work.failed.add(index)
        work.line_count += 1
        work.last_line = line
    return work


def _require_match(line: Line, row: Row, ids: RowIds) -> None:
    mark = line.values[MARK]
    try:
        expected = ids.of_version_1(row) if mark["version"] == 1 else ids.of_finished(row)
    except (RequestError, LoadError) as error:
        raise line.refusal(f"is from an adapter that cannot be used now ({error})") from error
    if mark.get("id") != expected:
        raise line.refusal("is not from this input, model, adapter and options")
