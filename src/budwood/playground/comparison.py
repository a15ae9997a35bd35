"""One prompt through one or two fine-tunes in the same batch, and what the page shows of it."""

import asyncio
import json
import secrets
import shlex
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from budwood.api import Input, Model, Request, Stream
from budwood.errors import BudwoodError

REFRESH_SECONDS = 0.08
RANDOM_SEEDS = 1_000_000  # few enough to type again


@dataclass
class Side:
    text: str = ""
    note: str = ""  # speed and safety reports, or the error
    prompt: str = ""
    failed: bool = False


def generation_options(*, temperature: float, top_p: float, top_k: int, length: int, seed: str) -> dict[str, Any]:
    options = {"max_new_tokens": length, "do_sample": bool(temperature)}
    if not temperature:
        return options
    return options | {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": _read_seed(seed.strip())}


def _read_seed(typed: str) -> int | str:
    """Without one it is chosen here, so that both sides and the copied request share it."""
    if not typed:
        return secrets.randbelow(RANDOM_SEEDS)
    return int(typed) if typed.isdecimal() else typed  # the model reads or refuses any other text


def _requests(model: Model, names: Sequence[str], inputs: Sequence[Input], options: dict[str, Any]) -> list[Request]:
    """A side with no recipe takes the other's, so that a base gets the prompt that its fine-tune gets."""
    finetunes = [model.adapters.get(name) for name in names]
    shared_recipe = next((one.recipe for one in finetunes if one.recipe.source), finetunes[0].recipe)
    requests = []
    for finetune, given in zip(finetunes, inputs, strict=False):
        if not finetune.recipe.source:
            finetune = replace(finetune, recipe=shared_recipe.under(finetune.recipe))
        requests.append(model.prepare(given, adapter=finetune, **options))
    return requests


async def compare(
    model: Model, names: Sequence[str], inputs: Sequence[Input], options: dict[str, Any]
) -> AsyncGenerator[list[Side], None]:
    """Gives the sides again and again as they grow."""
    sides = [Side() for _ in names]
    try:
        requests = await asyncio.to_thread(_requests, model, names, inputs, options)
    except BudwoodError as error:
        yield [Side(note=str(error), failed=True) for _ in names]
        return
    with ExitStack() as stack:
        streams = [stack.enter_context(model.submit(request)) for request in requests]
        readers = [asyncio.ensure_future(_read(stream, side)) for stream, side in zip(streams, sides, strict=True)]
        while True:
            _, pending = await asyncio.wait(readers, timeout=REFRESH_SECONDS)
            yield sides
            if not pending:
                return


async def _read(stream: Stream, side: Side) -> None:
    side.prompt = stream.request.prompt.text
    try:
        async for piece in stream:
            if piece.sequence == 0:
                side.text += piece.text
        result = await stream.aresult()
        if not stream.request.plan.markers.texts.keys().isdisjoint(result.token_ids[:-1]):
            side.text = result.content  # the text goes back to the model, where its markers would be plain text
    except BudwoodError as error:
        side.note = str(error)
        side.failed = True
        return
    count = len(result.token_ids)
    facts = [
        f"{count} tokens",
        f"{count / result.seconds:.0f} tokens/s",
        f"first after {result.first_token_seconds * 1000:.0f} ms",
    ]
    if result.finish_reason == "length":
        facts.append("cut at the length limit")
    if result.trimmed_tokens:
        facts.append(f"{result.trimmed_tokens} prompt tokens trimmed")
    side.note = "\n".join([" · ".join(facts), *(f"{verdict.name}: {verdict.report}" for verdict in result.verdicts)])


def as_curl(url: str, needs_key: bool, name: str, given: Input, options: dict[str, Any]) -> str:
    body = json.dumps({"inputs": given, "parameters": {"adapter_id": name, **options}}, ensure_ascii=False)
    key = ' -H "Authorization: Bearer $BUDWOOD_API_KEY"' if needs_key else ""
    return f"curl {shlex.quote(url + '/generate')}{key} \\\n  --json {shlex.quote(body)}"


def as_python(model: Model, name: str, given: Input, options: dict[str, Any]) -> str:
    finetune = model.adapters.get(name)
    source = model.name if name == model.name else str(finetune.source.folder)
    loading = {"quantize": model.quantize}
    if finetune.recipe.source:
        loading["recipe"] = finetune.recipe.origin

    def keywords(values: dict[str, Any]) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in values.items())

    load = f"load({source!r}, {keywords(loading)})"
    generate = f"generate({given!r}, {keywords(options)})"
    return f"import budwood\n\nmodel = budwood.{load}\nprint(model.{generate}.text)"
