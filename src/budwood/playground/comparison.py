"""One prompt through one or two fine-tunes in the same batch, and what the page shows of it."""

import asyncio
import json
import secrets
import shlex
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from budwood.api import Finetune, Model, Request, Stream
from budwood.errors import BudwoodError

REFRESH_SECONDS = 0.08


@dataclass
class Side:
    text: str = ""
    note: str = ""  # speed and safety reports, or the error
    prompt: str = ""
    failed: bool = False


def read_sliders(values: Sequence[Any]) -> dict[str, Any]:
    """Without a seed one is chosen here, so that both sides and the copied request share it."""
    temperature, top_p, top_k, length, typed = values
    seed = int(typed) if typed.strip().isdecimal() else typed.strip() or secrets.randbelow(10**6)
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
    return {"max_new_tokens": length, "do_sample": bool(temperature)} | (sampling if temperature else {})


def _requests(model: Model, names: Sequence[str], inputs: Sequence[Any], options: dict[str, Any]) -> list[Request]:
    """A side with no recipe takes the other's, so that a base gets the prompt that its fine-tune gets."""
    finetunes = [model.adapters.get(name) for name in names]
    recipe = next((one.recipe for one in finetunes if one.recipe.source), finetunes[0].recipe)
    alike: list[Finetune] = [
        one if one.recipe.source else replace(one, recipe=recipe.under(one.recipe)) for one in finetunes
    ]
    return [model.prepare(given, adapter=one, **options) for one, given in zip(alike, inputs, strict=False)]


async def compare(
    model: Model, names: Sequence[str], inputs: Sequence[Any], options: dict[str, Any]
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
            side.text += piece.text * (piece.sequence == 0)
        result = await stream.aresult()
    except BudwoodError as error:
        side.note, side.failed = str(error), True
        return
    count = len(result.token_ids)
    facts = [
        f"{count} tokens",
        f"{count / result.seconds:.0f} tokens/s",
        f"first after {result.first_token_seconds * 1000:.0f} ms",
    ]
    facts += ["cut at the length limit"] * (result.finish_reason == "length")
    facts += [f"{result.trimmed_tokens} prompt tokens trimmed"] * bool(result.trimmed_tokens)
    side.note = "\n".join([" · ".join(facts), *(f"{verdict.name}: {verdict.report}" for verdict in result.verdicts)])


def as_curl(url: str, needs_key: bool, name: str, given: Any, options: dict[str, Any]) -> str:
    body = json.dumps({"inputs": given, "parameters": {"adapter_id": name, **options}}, ensure_ascii=False)
    key = ' -H "Authorization: Bearer $BUDWOOD_API_KEY"' * needs_key
    return f"curl {shlex.quote(url + '/generate')}{key} \\\n  --json {shlex.quote(body)}"


def as_python(model: Model, name: str, given: Any, options: dict[str, Any]) -> str:
    finetune = model.adapters.get(name)
    source = model.name if name == model.name else str(finetune.source.folder)
    loading = {"quantize": model.quantize} | ({"recipe": finetune.recipe.origin} if finetune.recipe.source else {})

    def keywords(values: dict[str, Any]) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in values.items())

    load, generate = f"load({source!r}, {keywords(loading)})", f"generate({given!r}, {keywords(options)})"
    return f"import budwood\n\nmodel = budwood.{load}\nprint(model.{generate}.text)"
