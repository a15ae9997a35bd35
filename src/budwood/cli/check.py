"""`budwood check`."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from budwood.cli.options import LOADING, ModelName, open_model, with_options
from budwood.cli.rows import read_rows
from budwood.errors import BudwoodError

MAX_EXAMPLES = 32


@with_options(loading=LOADING)
def check(
    model: ModelName,
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="Training examples, as JSON Lines or CSV.")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Show the prompt that this becomes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Is this fine-tune whole, live, and prompted as it was trained? Exits with 1 on a fault."""
    from budwood.api import checkup

    def open_as(kind: str | None) -> Any:
        plain = {"safety": "none", "speculate": False}  # guesses would flatter a quantisation whose text loops
        return open_model(model, loading | plain | ({"quantize": kind} if kind else {}))

    try:
        report = checkup.check(open_as, _read_examples(data) if data else (), prompt)
    except BudwoodError as error:
        if not as_json:
            raise
        report = {"model": model, "faults": [str(error)], "warnings": []}
    print(json.dumps(report | {"ok": not report["faults"]}, indent=2) if as_json else "\n".join(_lines(report)))
    raise typer.Exit(bool(report["faults"]))


def _read_examples(path: Path) -> list[Any]:
    from budwood.api.examples import Example

    if not (rows := list(islice(read_rows(path), MAX_EXAMPLES))):
        raise BudwoodError(f"{path} has no rows.")
    if broken := next((row for row in rows if row.error), None):
        raise BudwoodError(f"In {path}: {broken.error}")
    return [Example.of(row.columns) for row in rows]


def _lines(report: dict[str, Any]) -> Iterator[str]:
    from budwood.machine import format_size

    memory, prompt, stopping = report["memory"], report["prompt"], report["stopping"]
    yield f"Model     {report['model']}"
    yield f"Base      {report['base']}, as {report['quantize']}, on the {report['path']} path"
    yield "Tensors   all accounted for: " + ", ".join(f"{n} in {name}" for name, n in report["tensors"].items())
    if effect := report.get("effect"):
        changed = f"the likeliest token changes at {effect['top_token_changed']:.0%} of positions"
        yield f"Effect    KL {effect['kl_from_base']:.3g} from the base; {changed}"
    yield f"Prompt    {prompt['text']!r}"
    yield "Tokens    " + " ".join(f"{token['text']!r}:{token['id']}" for token in prompt["tokens"])
    yield f"Answer    {prompt['answer']!r:.400}"
    ends = ", ".join(map(repr, stopping["end_tokens"])) or "none"
    yield f"Stopping  {stopping['stopped']} of {stopping['tried']} answers ended; end tokens: {ends}"
    yield "Weights   " + ", ".join(f"{format_size(size)} as {kind}" for kind, size in memory["weights"].items())
    kv = f"{format_size(1000 * memory['kv_per_token'])} of KV for 1,000 tokens"
    yield f"Also      {format_size(memory['adapter'])} of adapter, and {kv}; the context is {memory['context']}"
    if data := report.get("data"):
        base = f", and the base's is {data['base_loss']:.3f}" if "base_loss" in data else ""
        yield f"Loss      {data['loss']:.3f} on {data['examples']} examples{base}"
        yield from (f"          {loss:.3f} with {name}" for name, loss in data["other_formats"].items())
        yield f"Ending    an end token has the probability {data['end_probability']:.2f} after an answer"
        yield f"\n{'':10}{'loss':>8}{'KL':>9}{'tokens/s':>10}"
        for kind, row in report["quantisations"].items():
            choice = "  <- choose this" * (kind == report["recommended"])
            yield f"{kind:10}{row['loss']:8.3f}{row['kl']:9.4f}{row['tokens_per_second']:10.1f}{choice}"
    yield ""
    yield from (f"Warning: {warning}" for warning in report["warnings"])
    yield from [f"Fault: {fault}" for fault in report["faults"]] or ["No faults."]
