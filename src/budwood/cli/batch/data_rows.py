"""A batch on rows of data. Each line has its row's own columns, and the answer."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from budwood.api import Finetune, Kind, Model, Result, Stream, pooled_options
from budwood.api.pooled_request import EMBEDDING_OPTIONS
from budwood.cli.batch.lines import MARK
from budwood.cli.batch.runner import Work
from budwood.data.reader import Reader
from budwood.data.rows import Row, column_key, is_empty
from budwood.errors import BudwoodError

ADAPTER_COLUMN = "adapter"
ANSWER_KEYS = {
    Kind.WRITER: (
        "generated_text",
        "finish_reason",
        "generated_texts",
        "generated_tool_calls",
        "trimmed_tokens",
        "logprobs",
    ),
    Kind.CLASSIFIER: ("label", "labels", "scores", "logits", "rejected_logits", "trimmed_tokens"),
    Kind.EMBEDDER: ("embedding", "trimmed_tokens"),
}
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
        self._names_adapters = any(column_key(column) == ADAPTER_COLUMN for column in survey.filled)
        pooled_keys = {*ANSWER_KEYS[Kind.CLASSIFIER], *ANSWER_KEYS[Kind.EMBEDDER]}
        may_clash = not pooled_keys.isdisjoint(survey.columns)
        self._output_names = _output_names(survey.columns, self._answer_keys if may_clash else _keys_of([Kind.WRITER]))
        if not self._names_adapters and (unused := options.keys() - self._options_for(main).keys()):
            raise BudwoodError(f"--{min(unused).replace('_', '-')} does not apply to {main.name}.")
        self.row_count = survey.row_count
        self.description = survey.describe(reader.name)

    @cached_property
    def _answer_keys(self) -> list[str]:
        """Of the kinds of fine-tune that the rows name. To find those, it may have to load each."""
        kinds = {self._model.adapters.main.kind}
        names = map(self.adapter_name, self._reader.rows()) if self._names_adapters else ()
        for name in {name for name in names if isinstance(name, str)}:
            with suppress(BudwoodError):  # its rows will say why
                kinds.add(self._model.adapters.kind_of(name))
        return _keys_of(kinds)

    def _options_for(self, finetune: Finetune) -> dict[str, Any]:
        """Rows may name several kinds of fine-tune, and each takes the options that are for it."""
        if finetune.readout:
            return {name: value for name, value in self._options.items() if name in pooled_options(finetune)}
        return {name: value for name, value in self._options.items() if name not in EMBEDDING_OPTIONS}

    def adapter_name(self, row: Row) -> Any:
        name = row.get(ADAPTER_COLUMN)
        if isinstance(name, str):
            name = name.strip()
        return name or None

    def prepare(self, row: Row, finetune: Finetune) -> Work:
        example = self._reader.example(row, finetune)
        options = self._options_for(finetune) | example.options
        if finetune.readout:
            maker = self._model.pooled_request_maker(finetune.kind, finetune, options)
            has_rival = example.rival is not None and finetune.kind is Kind.CLASSIFIER
            requests = [maker.make(given) for given in (example.input, *([example.rival] if has_rival else []))]
            return Work(requests, lambda streams: self._own_keys(row) | _pooled_keys(streams))
        switch = finetune.recipe.output.when
        if switch and not is_empty(row.get(switch)):
            options["extract"] = row.get(switch)
        request = self._model.prepare(example.input, adapter=finetune, **options)
        return Work([request], lambda streams: self._own_keys(row) | _written_keys(streams[0].result()))

    def failed_line(self, row: Row, error: BudwoodError) -> dict[str, Any]:
        return self._own_keys(row) | {"error": str(error)}

    def _own_keys(self, row: Row) -> dict[str, Any]:
        return {self._output_names.get(name, name): value for name, value in row.values.items()}

    def output_columns(self) -> list[str]:
        return [*self._output_names.values(), *self._answer_keys]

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


def _keys_of(kinds: Collection[Kind]) -> list[str]:
    return [*dict.fromkeys(key for kind, keys in ANSWER_KEYS.items() if kind in kinds for key in keys), "error"]


def _output_names(columns: Iterable[str], answer_keys: Iterable[str]) -> dict[str, str]:
    """A column with the name of one of ours gets another."""
    names = {name: name for name in columns}
    for reserved in (MARK, *answer_keys):
        if reserved in names:
            free = f"input_{reserved}"
            while free in names:
                free = f"input_{free}"
            names[reserved] = free
    return names


def _written_keys(result: Result) -> dict[str, Any]:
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


def _pooled_keys(streams: Sequence[Stream]) -> dict[str, Any]:
    """A second stream has a preference's rejected answer."""
    first, *rivals = streams
    keys: dict[str, Any]
    if first.request.finetune.kind is Kind.EMBEDDER:
        keys = {"embedding": first.embedding().tolist()}
    else:
        found = first.classification()
        keys = {"label": found.label, "labels": found.labels, "scores": found.scores, "logits": found.logits}
    if rivals:
        keys["rejected_logits"] = rivals[0].classification().logits
    if trimmed_tokens := sum(stream.request.prompt.trimmed_tokens for stream in streams):
        keys["trimmed_tokens"] = trimmed_tokens
    return keys
