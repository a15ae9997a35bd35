"""Runs a batch's rows through the model, many at once, and makes each one's output line."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from budwood.api import IN_FLIGHT, Finetune, Model, Result, Stream
from budwood.cli.batch.ids import RowIds, adapter_name
from budwood.cli.batch.output import FORMAT_VERSION, MARK
from budwood.cli.rows import Row, read_rows
from budwood.errors import BudwoodError, LoadError, RequestError

INPUT_COLUMNS = ("inputs", "messages", "prompt", "input", "text")
OUTPUT_KEYS = (MARK, "generated_text", "generated_texts", "finish_reason", "trimmed_tokens", "logprobs", "error")
EMPTY_CELLS = (None, "")
ROWS_SEARCHED_FOR_COLUMNS = 100
COLUMNS_IN_ERRORS = 10


class Started(NamedTuple):
    index_in_file: int
    row: Row
    outcome: Stream | BudwoodError


def check_columns(model: Model, source: Path) -> None:
    known = list(dict.fromkeys([*model.adapters.main.recipe.fields, *INPUT_COLUMNS]))
    wanted = {name.lower() for name in (*known, "adapter")}
    rows = [row for row in islice(read_rows(source), ROWS_SEARCHED_FOR_COLUMNS) if not row.error]
    if rows and not any(wanted & row.columns.keys() for row in rows):
        found = ", ".join(islice(rows[0].values, COLUMNS_IN_ERRORS))
        raise BudwoodError(f"{source} needs a column named {' or '.join(known)}. It has: {found:.200}.")


class RowRunner:
    def __init__(self, model: Model, options: Mapping[str, Any], ids: RowIds) -> None:
        self._model = model
        self._options = options
        self._ids = ids

    def run(self, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Takes rows with their indices, and gives their lines with the same indices, in the same order."""
        pending: deque[Started] = deque()
        for index, row in rows:
            try:
                pending.append(Started(index, row, self._start(row)))
            except (RequestError, LoadError) as error:
                pending.append(Started(index, row, error))
            if len(pending) == IN_FLIGHT:
                yield self._finish(pending.popleft())
        while pending:
            yield self._finish(pending.popleft())

    def _start(self, row: Row) -> Stream:
        if row.error:
            raise RequestError(row.error)
        name = adapter_name(row)
        finetune = self._model.adapters.get(name)
        options = dict(self._options)
        switch = finetune.recipe.output.when
        if switch and row.columns.get(switch.lower()) not in EMPTY_CELLS:
            options["extract"] = row.columns[switch.lower()]
        request = self._model.prepare(_input_of(row, finetune, raw=options["raw"]), adapter=name, **options)
        self._ids.require_unchanged(name, request.finetune)
        return self._model.submit(request)

    def _finish(self, started: Started) -> tuple[int, dict[str, Any]]:
        index, row, outcome = started
        if not isinstance(outcome, BudwoodError):
            try:
                return index, _line(row, self._ids.of_finished(row), _result_keys(outcome.result()))
            except RequestError as error:
                outcome = error
        return index, _line(row, self._ids.of_failed(row), {"error": str(outcome)})


def _input_of(row: Row, finetune: Finetune, raw: bool) -> Any:
    """The recipe's fields, or else the first input column that is filled."""
    columns = row.columns
    fields = {}
    for name in finetune.recipe.fields:
        column = name if name in columns else name.lower()
        if column in columns:
            fields[name] = columns[column]
    if fields and not raw:
        return fields
    for name in INPUT_COLUMNS:
        value = columns.get(name)
        if value not in EMPTY_CELLS:
            return finetune.as_input(value, [], raw) if isinstance(value, str) else value
    raise RequestError(f"Line {row.line} has no input.")


def _result_keys(result: Result) -> dict[str, Any]:
    keys: dict[str, Any] = {"generated_text": result.text, "finish_reason": result.finish_reason}
    if len(result.sequences) > 1:
        keys["generated_texts"] = [completion.text for completion in result.sequences]
    if result.trimmed_tokens:
        keys["trimmed_tokens"] = result.trimmed_tokens
    scores = [*(result.prompt_scores or ()), *(result.scores or ())]
    if scores:
        keys["logprobs"] = [score.logprob for score in scores]
    return keys


def _line(row: Row, row_id: str, outcome_keys: dict[str, Any]) -> dict[str, Any]:
    line: dict[str, Any] = {MARK: {"version": FORMAT_VERSION, "id": row_id}}
    for name, value in row.values.items():
        while name in OUTPUT_KEYS or name in line:
            name = f"input_{name}"
        line[name] = value
    return line | outcome_keys
