"""Is a fine-tune whole, live, able to stop, and prompted as it was trained? The answer is a JSON-like report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from budwood.api.examples import Example, divergence, score_examples
from budwood.api.finetune import Finetune
from budwood.api.model import Model
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError, RequestError
from budwood.recipes.recipe import PromptRules, Recipe, built_in_names, find_recipe, read_recipe

PROBES = ("Name one primary colour.", "Say hello in French.", "What is two plus three?")
PROBE_TOKENS = 256
TIMED = {"max_new_tokens": 48, "ignore_eos": True, "temperature": 1, "seed": 0}
DEAD = 1e-5  # KL from the base
EXACT_UP_TO = 4e9  # bytes: so small a model is measured unquantised, where rounding cannot pass for an effect
BETTER_FORMAT = 0.8  # of the loss
AS_GOOD = 0.03  # nats of loss

Opener = Callable[[str | None], Model]  # loads the model in a quantisation


def check(open_model: Opener, examples: Sequence[Example] = (), prompt: str | None = None) -> dict[str, Any]:
    report: dict[str, Any] = {"faults": [], "warnings": []}
    with open_model(None) as model:
        main, base = model.adapters.main, model.base
        report |= {
            "model": main.name,
            "base": base.finetune.name,
            "path": "fast" if base.is_fast_path else "transformers",
            "quantize": model.quantize,
            "tensors": {one.name: len(Tensors(one.source).stored_names) for one in (base.finetune, main)},
            "memory": {
                "weights": dict(base.sizes),
                "adapter": main.adapter.nbytes,
                "kv_per_token": base.kv_bytes_per_token,
                "context": model.context,
            },
        }
        asked = [example for example in examples if example.answer is not None][: len(PROBES)]
        inputs = [example.as_input(main) for example in asked] or [_probe(main, text) for text in PROBES]
        answers = _check_stopping(model, [_probe(main, prompt), *inputs] if prompt else inputs, report)
        is_exact = model.quantize == "none" or base.sizes.get("none", EXACT_UP_TO) >= EXACT_UP_TO
        if main.source.is_adapter and is_exact:
            _check_effect(model, answers, report)
        if examples:
            _check_loss(model, examples, report)
    if main.source.is_adapter and not is_exact:
        with open_model("none") as exact:
            _check_effect(exact, answers, report)
    if examples:
        _compare_quantisations(open_model, list(base.sizes), examples, report)
    return report


def _probe(finetune: Finetune, text: str) -> Any:
    required = [name for name, default in finetune.recipe.fields.items() if default is None]
    return dict.fromkeys(required, text) if required else finetune.as_input(text, [])


def _check_stopping(model: Model, inputs: list[Any], report: dict[str, Any]) -> list[list[int]]:
    """Gives each prompt's tokens with its answer's."""
    main, limit = model.adapters.main, min(PROBE_TOKENS, model.context // 2)
    results = model.generate_many(inputs, max_new_tokens=limit, do_sample=False, num_return_sequences=1)
    spell, first, stopped = main.language.codec.token_text, results[0], sum(r.finish_reason == "stop" for r in results)
    tokens = [{"id": token, "text": spell(token)} for token in first.prompt_token_ids]
    report["prompt"] = {"text": first.prompt, "tokens": tokens, "answer": first.text}
    report["stopping"] = {
        "end_tokens": [spell(i) for i in sorted(main.end_ids)],
        "stopped": stopped,
        "tried": len(results),
    }
    if not stopped:
        answers_questions = first.messages is not None or bool(main.recipe.fields) or not main.end_ids
        report["faults" if answers_questions else "warnings"].append(
            f"No answer ended within {limit} tokens. If the training texts had no end token, add a stop to the recipe."
        )
    return [result.prompt_token_ids + result.token_ids[:64] for result in results]


def _check_effect(model: Model, texts: list[list[int]], report: dict[str, Any]) -> None:
    known, shifts, changed = model.base.finetune.adapter.vocabulary, [], []
    for ids in ([token for token in text if token < known] for text in texts):
        base, own = model.logits(ids, "base"), model.logits(ids)
        shifts.append(divergence(base, own))
        changed += (base.argmax(axis=1) != own.argmax(axis=1)).tolist()
    report["effect"] = {"kl_from_base": sum(shifts) / len(shifts), "top_token_changed": sum(changed) / len(changed)}
    if report["effect"]["kl_from_base"] < DEAD:
        report["faults"].append("The adapter is dead: it predicts what its base does. Was it saved before training?")


def _other_formats() -> Iterator[tuple[str, Recipe]]:
    yield "the plain chat template", Recipe()
    yield "raw text", Recipe(prompt=PromptRules(raw=True))
    for name in built_in_names():
        if (recipe := read_recipe(find_recipe(name))).fields:
            yield f"--recipe {name}", recipe


def _check_loss(model: Model, examples: Sequence[Example], report: dict[str, Any]) -> None:
    main = model.adapters.main
    own = score_examples(model, main, examples)
    report["data"] = data = {"examples": len(examples), "loss": own.loss, "end_probability": own.end_probability}
    if main.source.is_adapter:
        base = replace(model.base.finetune, recipe=main.recipe)
        data["base_loss"] = score_examples(model, base, examples).loss
        if own.loss >= data["base_loss"]:
            report["faults"].append("The adapter does no better than its base on this data. Check the prompt format.")
    others, tried = {}, [examples[0].encode(model, main)]
    for name, recipe in _other_formats():
        with suppress(RequestError):  # the examples do not fit this format
            if (ids := examples[0].encode(model, other := replace(main, recipe=recipe))) not in tried:
                tried.append(ids)
                others[name] = score_examples(model, other, examples).loss
    report["data"]["other_formats"] = others
    if others and others[best := min(others, key=others.__getitem__)] < BETTER_FORMAT * own.loss - AS_GOOD:
        report["faults"].append(f"The prompt format looks wrong: with {best}, the loss falls to {others[best]:.3f}.")


def _compare_quantisations(
    open_model: Opener, kinds: list[str], examples: Sequence[Example], report: dict[str, Any]
) -> None:
    """KL is from the first, and finest, that fits in memory."""
    rows, reference = {}, None
    for kind in kinds:
        try:
            model = open_model(kind)
        except LoadError as error:
            report["warnings"].append(f"{kind} was not measured: {error}")
            continue
        with model:
            main = model.adapters.main
            scored = score_examples(model, main, examples)
            reference = scored.logprobs if reference is None else reference
            timed = model.generate(PROBES[0], adapter=main.bare(), **TIMED)
            speed = (len(timed.token_ids) - 1) / (timed.seconds - timed.first_token_seconds)
            rows[kind] = {"loss": scored.loss, "kl": divergence(reference, scored.logprobs), "tokens_per_second": speed}
    best, sizes = min(row["loss"] for row in rows.values()), report["memory"]["weights"]
    good = [kind for kind, row in rows.items() if row["loss"] <= best + AS_GOOD]
    report |= {"quantisations": rows, "recommended": min(good, key=lambda kind: (sizes[kind], rows[kind]["loss"]))}
