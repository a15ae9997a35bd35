"""A batch on rows of data. Each line has its row's own columns, and the answer."""

from collections.abc import Iterable, Mapping
from typing import Any

from budwood.api import Finetune, Model, Result
from budwood.cli.batch.lines import MARK
from budwood.cli.batch.runner import Work
from budwood.data.reader import Reader
from budwood.data.rows import Row, column_key, is_empty
from budwood.errors import BudwoodError

ADAPTER_COLUMN = "adapter"
ANSWER_KEYS = (
    "generated_text", "finish_reason", "generated_texts", "generated_tool_calls", "trimmed_tokens", "logprobs", "error",
)  # fmt: skip
OLD_INPUT_COLUMNS = ("inputs", "messages", "prompt", "input", "text")  # of format versions 1 and 2


class DataRows:
    def __init__(self, model: Model, reader: Reader, options: Mapping[str, Any]) -> None:
        self._model = model
        self._reader = reader
        self._options = options
        main = model.adapters.main
        survey = reader.survey(main, other_columns=[ADAPTER_COLUMN])  # another adapter's recipe may have other fields
        uses = {ADAPTER_COLUMN: "the adapter", column_key(main.recipe.output.when or ""): "the recipe's switch"}
        for column in survey.filled:
            if column and column_key(column) in uses:
                survey.meanings.setdefault(column, uses[column_key(column)])
        self._output_names = _output_names(survey.columns)
        self.row_count = survey.row_count
        self.description = survey.describe(reader.name)

    def adapter_name(self, row: Row) -> Any:
        name = row.get(ADAPTER_COLUMN)
        if isinstance(name, str):
            name = name.strip()
        return name or None

    def prepare(self, row: Row, finetune: Finetune) -> Work:
        example = self._reader.example(row, finetune)
        options = {**self._options, **example.options}
        switch = finetune.recipe.output.when
        if switch and not is_empty(row.get(switch)):
            options["extract"] = row.get(switch)
        request = self._model.prepare(example.input, adapter=finetune, **options)
        return Work([request], lambda streams: self._own_keys(row) | _answer_keys(streams[0].result()))

    def failed_line(self, row: Row, error: BudwoodError) -> dict[str, Any]:
        return self._own_keys(row) | {"error": str(error)}

    def _own_keys(self, row: Row) -> dict[str, Any]:
        return {self._output_names.get(name, name): value for name, value in row.values.items()}

    def output_columns(self) -> list[str]:
        return [*self._output_names.values(), *ANSWER_KEYS]

    def was_misread(self, row: Row) -> bool:
        try:
            finetune = self._model.adapters.get(self.adapter_name(row))
            example = self._reader.example(row, finetune)
        except BudwoodError:
            return False
        if example.options or isinstance(example.input, Mapping):
            return bool(example.options)
        old = next((row.get(name) for name in OLD_INPUT_COLUMNS if not is_empty(row.get(name))), None)
        return example.input != (finetune.as_input(old, [], self._reader.raw) if isinstance(old, str) else old)


def _output_names(columns: Iterable[str]) -> dict[str, str]:
    """A column with the name of one of ours gets another."""
    names = {name: name for name in columns}
    for reserved in (MARK, *ANSWER_KEYS):
        if reserved in names:
            free = f"input_{reserved}"
            while free in names:
                free = f"input_{free}"
            names[reserved] = free
    return names


def _answer_keys(result: Result) -> dict[str, Any]:
    keys: dict[str, Any] = {"generated_text": result.text, "finish_reason": result.finish_reason}
    if len(result.sequences) > 1:
        keys["generated_texts"] = [completion.text for completion in result.sequences]
    if result.tool_calls:
        keys["generated_tool_calls"] = [{"name": call.name, "arguments": call.arguments} for call in result.tool_calls]
    if result.trimmed_tokens:
        keys["trimmed_tokens"] = result.trimmed_tokens
    scores = [*(result.prompt_scores or ()), *(result.scores or ())]
    if scores:
        keys["logprobs"] = [score.logprob for score in scores]
    return keys
