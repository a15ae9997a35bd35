"""`budwood check`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from budwood.cli.options import LOADING, ModelName, open_model, read_pairs, with_options
from budwood.cli.reading import FORMATS, Columns, System
from budwood.errors import BudwoodError

if TYPE_CHECKING:
    from budwood.api import Model
    from budwood.checkup.report import Report


@with_options(loading=LOADING)
def check(
    model: ModelName,
    data: Annotated[Path | None, typer.Option(metavar="FILE", help=f"Examples: {FORMATS}")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Show the prompt that this becomes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    column: Columns = None,
    system: System = None,
    *,
    loading: dict[str, Any],
) -> None:
    """Is this fine-tune whole, live, and prompted as it was trained? Exits with 1 on a fault."""
    from budwood.checkup import checks
    from budwood.data.reader import Reader

    def open_as(quantize: str | None) -> "Model":
        options = loading | {"safety": "none", "speculate": False}  # guesses would flatter a text that loops
        return open_model(model, options | {"quantize": quantize} if quantize else options)

    try:
        if not data and (column or system is not None):
            raise BudwoodError("--column and --system say how to read --data, which is not given.")
        reader = Reader(data, columns=read_pairs("--column", column), system=system) if data else None
        report = checks.check(open_as, reader, prompt)
    except BudwoodError as error:
        if not as_json:
            raise
        print(json.dumps({"model": model, "faults": [str(error)], "warnings": [], "ok": False}, indent=2))
        raise typer.Exit(1) from error
    print(json.dumps(report.as_json(), indent=2) if as_json else "\n".join(_lines(report)))
    raise typer.Exit(1 if report.faults else 0)


def _lines(report: "Report") -> Iterator[str]:
    from budwood.machine import format_size

    yield f"Model     {report.model}"
    yield f"Base      {report.base}, as {report.quantize}, on the {report.path} path"
    yield "Tensors   all accounted for: " + ", ".join(f"{count} in {name}" for name, count in report.tensors.items())
    if report.effect:
        changed = f"the likeliest token changes at {report.effect.top_token_changed:.0%} of positions"
        yield f"Effect    KL {report.effect.kl_from_base:.3g} from the base; {changed}"
    yield f"Prompt    {report.prompt.text!r}"
    yield "Tokens    " + " ".join(f"{token.text!r}:{token.id}" for token in report.prompt.tokens)
    yield f"Answer    {report.prompt.answer!r:.400}"
    if stopping := report.stopping:
        ends = ", ".join(map(repr, stopping.end_tokens)) or "none"
        yield f"Stopping  {stopping.stopped} of {stopping.tried} answers ended; end tokens: {ends}"
    if readout := report.readout:
        gives = f"the labels {readout.labels!r:.400}" if readout.labels else f"{readout.dimensions} dimensions"
        yield f"Gives     {gives}, pooled by {' and '.join(readout.pooling)}"
        if readout.state_change is not None:
            yield f"Effect    the pooled state moves by {readout.state_change:.1%} of its length"
    memory = report.memory
    yield "Weights   " + ", ".join(f"{format_size(size)} as {kind}" for kind, size in memory.weights.items())
    kv = f"{format_size(1000 * memory.kv_per_token)} of KV for 1,000 tokens"
    yield f"Also      {format_size(memory.adapter)} of adapter, and {kv}; the context is {memory.context}"
    yield from _loss_lines(report)
    yield from _score_lines(report)
    yield ""
    for warning in report.warnings:
        yield f"Warning: {warning}"
    for fault in report.faults:
        yield f"Fault: {fault}"
    if not report.faults:
        yield "No faults."


def _loss_lines(report: "Report") -> Iterator[str]:
    data = report.data
    if not data or not report.quantisations:
        return
    of_base = "" if data.base_loss is None else f", and the base's is {data.base_loss:.3f}"
    yield f"Loss      {data.loss:.3f} on {data.examples} examples{of_base}"
    for name, loss in data.other_formats.items():
        yield f"          {loss:.3f} with {name}"
    yield f"Ending    an end token has the probability {data.end_probability:.2f} after an answer"
    yield f"\n{'':10}{'loss':>8}{'KL':>9}{'answers changed':>17}{'tokens/s':>10}"
    for kind, row in report.quantisations.items():
        advice = "  <- choose this" if kind == report.recommended else ""
        changed = f"{row.changed_answers} of {row.compared_answers}"
        yield f"{kind:10}{row.loss:8.3f}{row.kl:9.4f}{changed:>17}{row.tokens_per_second:10.1f}{advice}"
    yield "To be sure, compare them on held-out rows with: budwood eval MODEL DATA --quantize " + ",".join(
        report.quantisations
    )


def _score_lines(report: "Report") -> Iterator[str]:
    for kind, row in (report.pooled_scores or {}).items():
        scores = ", ".join(f"{name} {value:.3f}" for name, value in row.scores.items())
        advice = "  <- choose this" if kind == report.recommended else ""
        yield f"{kind:10}{scores}; {row.changed_answers} of {row.compared_answers} answers changed{advice}"
