"""`budwood run`: one answer, or a chat in the terminal."""

import dataclasses
import json
import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from budwood.cli.options import (
    EMBEDDING,
    GENERATION,
    LOADING,
    ModelName,
    open_model,
    read_generation,
    read_pairs,
    with_options,
)
from budwood.cli.reading import Raw
from budwood.errors import BudwoodError, RequestError
from budwood.text.files import read_stream, read_text

if TYPE_CHECKING:
    from budwood.api import Input, Model, Result, Stream

log = logging.getLogger("budwood")


@with_options(loading=LOADING, generation=GENERATION, embedding=EMBEDDING)
def run(
    model: ModelName,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", show_default=False)] = None,
    prompt_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Read the prompt from this file.")] = None,
    field: Annotated[list[str] | None, typer.Option(metavar="NAME=TEXT", help="A recipe's field. Repeatable.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    raw: Raw = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    *,
    loading: dict[str, Any],
    generation: dict[str, Any],
    embedding: dict[str, Any],
) -> None:
    """Answer, classify or embed PROMPT, a file or stdin. With none of them, chat in the terminal."""
    options = read_generation(generation) | embedding | {"raw": raw}
    fields = read_pairs("--field", field)
    if prompt is not None and prompt_file:
        raise BudwoodError("Give a prompt or --prompt-file, but not both.")
    if (raw or fields) and system is not None:
        raise BudwoodError("--system goes with a chat message, not with --raw or --field.")
    if prompt_file:
        prompt = read_text(prompt_file)
    elif prompt is None and not fields and not sys.stdin.isatty():
        prompt = read_stream(sys.stdin.buffer, "The standard input")
    if prompt is not None and not prompt.strip():
        raise BudwoodError("The prompt is empty.")
    with open_model(model, loading) as loaded:
        opening = [] if system is None else [{"role": "system", "content": system}]
        if fields:
            _answer(loaded, _with_fields(loaded, prompt, fields), options, as_json)
        elif prompt is not None:
            _answer(loaded, loaded.adapters.main.as_input(prompt, opening, raw), options, as_json)
        else:
            _chat(loaded, opening, options, as_json)


def _with_fields(model: "Model", prompt: str | None, fields: dict[str, str]) -> dict[str, str]:
    recipe = model.adapters.main.recipe
    if not recipe.fields:
        raise BudwoodError(f"--field needs a recipe with fields, and {model.name} has none.")
    if prompt is None:
        return fields
    unfilled = [name for name in (recipe.prompt.string, *recipe.fields) if name and name not in fields]
    if not unfilled:
        raise BudwoodError("Every field has its --field, so the prompt has no place.")
    return fields | {unfilled[0]: prompt.rstrip("\n")}


def _answer(model: "Model", given: "Input", options: dict[str, Any], as_json: bool) -> str:
    """Prints it. Gives what a conversation remembers of it."""
    main = model.adapters.main
    maker = model.pooled_request_maker(main.kind, main, options) if main.readout else model.request_maker(main, options)
    stream = model.submit(maker.make(given))
    if trimmed_tokens := stream.request.prompt.trimmed_tokens:
        log.warning("The prompt was too long: %d tokens were trimmed.", trimmed_tokens)
    if main.readout:
        print(_readout_text(stream, as_json), flush=True)
        return ""
    return _write(stream, as_json).content


def _readout_text(stream: "Stream", as_json: bool) -> str:
    from budwood.api import Kind

    if stream.request.finetune.kind is Kind.EMBEDDER:
        vector = stream.embedding().tolist()
        return json.dumps({"embedding": vector, "prompt": stream.request.prompt.text} if as_json else vector)
    found = stream.classification()
    if as_json:
        return json.dumps(dataclasses.asdict(found), ensure_ascii=False)
    ranked = sorted(zip(found.logits, found.scores.items(), strict=True), reverse=True)
    return "\n".join(f"{label}\t{score:.4f}\tlogit {logit:.4f}" for logit, (label, score) in ranked)


def _write(stream: "Stream", as_json: bool) -> "Result":
    request = stream.request
    shown_prompt = request.prompt.text if request.finetune.recipe.output.include_prompt else ""
    if as_json:
        result = stream.result()
        print(json.dumps(dataclasses.asdict(result), ensure_ascii=False), flush=True)
    elif request.extracts or request.settings.num_return_sequences > 1:
        result = stream.result()
        texts = [one.text if one.extracted else shown_prompt + one.text for one in result.sequences]
        print("\n\n".join(texts), flush=True)
    else:
        for piece in stream:
            print(shown_prompt + piece.text, end="", flush=True)
            shown_prompt = ""
        result = stream.result()
        print(flush=True)
    log.info("%s", _summary(result))
    return result


def _summary(result: "Result") -> str:
    tokens = sum(len(one.token_ids) for one in result.sequences)
    summary = (
        f"{tokens} tokens in {result.seconds:.2f} s ({tokens / result.seconds:.1f} tokens/s)."
        f" The first came after {result.first_token_seconds:.2f} s, for a prompt of {len(result.prompt_token_ids)}."
    )
    if result.finish_reason == "length":
        summary += " The text was cut short by its limit."
    return summary


def _chat(model: "Model", opening: list[dict[str, str]], options: dict[str, Any], as_json: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` editing and history
    finetune = model.adapters.main
    history = opening
    remembers = finetune.chats and not options["raw"]
    log.info(
        "/clear forgets the conversation. Ctrl-D ends it." if remembers else "Each line stands alone. Ctrl-D ends."
    )
    while True:
        try:
            line = input("> ")
        except EOFError:
            return print()
        if line.strip() == "/clear":
            history = opening
        elif line.strip():
            given = finetune.as_input(line, history, options["raw"])
            try:
                content = _answer(model, given, options, as_json)
            except RequestError as error:
                log.error("error: %s", error)
                continue
            if remembers:
                assert not isinstance(given, str)
                history = [*given, {"role": "assistant", "content": content}]
