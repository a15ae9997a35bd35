"""Runs a batch's rows through the model, many at once, and makes each one's output line."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from budwood.api import IN_FLIGHT, Finetune, Model, Request, Stream
from budwood.cli.batch.ids import RowIds
from budwood.cli.batch.lines import FORMAT_VERSION, MARK
from budwood.data.rows import Row
from budwood.errors import BudwoodError, BusyError, LoadError, RequestError


class Work(NamedTuple):
    """What one row asks of the model."""

    requests: list[Request]
    finish: Callable[[Sequence[Stream]], dict[str, Any]]  # waits for their streams, and gives the line's keys


class RowFormat(Protocol):
    """A kind of input file, with the lines that answer it."""

    row_count: int
    description: str  # of how the file is read

    def adapter_name(self, row: Row) -> Any:
        """None stands for MODEL itself. In JSON it can be any value, which the model then refuses."""

    def prepare(self, row: Row, finetune: Finetune) -> Work: ...

    def failed_line(self, row: Row, error: BudwoodError) -> dict[str, Any]: ...

    def output_columns(self) -> list[str]:
        """Every key that a line may have, for a table's header."""

    def was_misread(self, row: Row) -> bool:
        """Whether format versions 1 and 2 gave the model another prompt for it."""


class Started(NamedTuple):
    index_in_file: int
    row: Row
    outcome: Work | BudwoodError
    streams: Sequence[Stream] = ()


class RowRunner:
    def __init__(self, model: Model, row_format: RowFormat, ids: RowIds) -> None:
        self._model = model
        self._format = row_format
        self._ids = ids

    def run(self, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Takes rows with their indices, and gives their lines with the same indices, in the same order."""
        pending: deque[Started] = deque()
        for index, row in rows:
            started = self._try(index, row)
            while isinstance(started.outcome, BusyError) and pending:  # its blend has room once others end
                yield self._finish(pending.popleft())
                started = self._try(index, row)
            pending.append(started)
            if len(pending) == IN_FLIGHT:
                yield self._finish(pending.popleft())
        while pending:
            yield self._finish(pending.popleft())

    def _try(self, index: int, row: Row) -> Started:
        try:
            return self._start(index, row)
        except (RequestError, LoadError) as error:
            return Started(index, row, error.with_traceback(None))

    def _start(self, index: int, row: Row) -> Started:
        if row.error:
            raise RequestError(row.error)
        name = self._format.adapter_name(row)
        finetune = self._model.adapters.get(name)
        work = self._format.prepare(row, finetune)
        self._ids.require_unchanged(name, finetune)
        return Started(index, row, work, [self._model.submit(request) for request in work.requests])

    def _finish(self, started: Started) -> tuple[int, dict[str, Any]]:
        index, row, outcome, streams = started
        if isinstance(outcome, Work):
            try:
                row_id = self._ids.of_finished(row, self._format.adapter_name(row))
                return index, _marked(row_id, outcome.finish(streams))
            except RequestError as error:
                outcome = error
        return index, _marked(self._ids.of_failed(row), self._format.failed_line(row, outcome))


def _marked(row_id: str, keys: dict[str, Any]) -> dict[str, Any]:
    return {MARK: {"version": FORMAT_VERSION, "id": row_id}, **keys}
