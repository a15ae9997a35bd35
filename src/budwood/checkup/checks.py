"""The checks, each of which adds to a report."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import mean

from budwood.api import Model, Result
from budwood.checkup.description import PROBES, describe, probe
from budwood.checkup.examples import EncodedExample, Examples, score_examples
from budwood.checkup.pooled import check_pooled
from budwood.checkup.quantisations import AS_GOOD, Opener, compare_quantisations
from budwood.checkup.report import Effect, Losses, Report, Stopping
from budwood.data.reader import Reader
from budwood.engine.divergence import divergence
from budwood.errors import RequestError
from budwood.evaluation.candidates import base_prompted_like
from budwood.recipes.recipe import PromptRules, Recipe, built_in_names, find_recipe, read_recipe

log = logging.getLogger("budwood")

PROBE_TOKENS = 256
COMPARED_TOKENS = 64  # of each answer, with the base's predictions
DEAD_KL = 1e-5
EXACT_UP_TO_BYTES = 4e9  # so small a model is measured unquantised, where rounding cannot pass for an effect
BETTER_FORMAT = 0.8  # of the loss


def check(open_model: Opener, data: Reader | None = None, prompt: str | None = None) -> Report:
    with open_model(None) as model:
        if model.adapters.main.readout:
            return check_pooled(model, open_model, data, prompt)
        is_adapter = model.adapters.main.source.is_adapter
        examples = Examples(data, model.adapters.main) if data else None
        if examples:
            log.info("%s", examples.description)
        answers = _answer_probes(model, examples, prompt)
        first = answers[0]
        report = describe(model, prompt=first.prompt, token_ids=first.prompt_token_ids, answer=first.text)
        _check_stopping(model, answers, report)
        exact_bytes = report.memory.weights.get("none", EXACT_UP_TO_BYTES)
        is_worth_reloading = model.quantize != "none" and exact_bytes < EXACT_UP_TO_BYTES
        if is_adapter and not is_worth_reloading:
            _check_effect(model, answers, report)
        if examples:
            _check_loss(model, examples, report)
    if is_adapter and is_worth_reloading:
        with open_model("none") as exact:
            _check_effect(exact, answers, report)
    if examples:
        compare_quantisations(open_model, examples, report)
    return report


def _probe_tokens(model: Model) -> int:
    return min(PROBE_TOKENS, model.context // 2)


def _answer_probes(model: Model, examples: Examples | None, prompt: str | None) -> list[Result]:
    main = model.adapters.main
    questions = examples.questions()[: len(PROBES)] if examples else []
    asked = [(one.input, one.options) for one in questions] or [(probe(main, text), {}) for text in PROBES]
    if prompt:
        asked.insert(0, (probe(main, prompt), {}))
    greedy = {"max_new_tokens": _probe_tokens(model), "do_sample": False, "num_return_sequences": 1}
    streams = [model.stream(given, **greedy, **options) for given, options in asked]
    return [stream.result() for stream in streams]


def _check_stopping(model: Model, answers: list[Result], report: Report) -> None:
    main = model.adapters.main
    report.stopping = Stopping(
        end_tokens=[main.codec.token_text(token) for token in sorted(main.end_ids)],
        stopped=sum(answer.finish_reason == "stop" for answer in answers),
        tried=len(answers),
    )
    if report.stopping.stopped:
        return
    is_meant_to_stop = answers[0].messages is not None or bool(main.recipe.fields) or not main.end_ids
    findings = report.faults if is_meant_to_stop else report.warnings
    findings.append(
        f"No answer ended within {_probe_tokens(model)} tokens."
        " If the training texts had no end token, add a stop to the recipe."
    )


def _check_effect(model: Model, answers: list[Result], report: Report) -> None:
    base_vocabulary = model.base.finetune.adapter.vocabulary
    divergences = []
    is_changed: list[bool] = []
    for answer in answers:
        text = answer.prompt_token_ids + answer.token_ids[:COMPARED_TOKENS]
        ids = [token for token in text if token < base_vocabulary]
        of_base = model.logits(ids, "base")
        own = model.logits(ids)
        divergences.append(divergence(of_base, own))
        is_changed += (of_base.argmax(axis=1) != own.argmax(axis=1)).tolist()
    report.effect = Effect(kl_from_base=mean(divergences), top_token_changed=sum(is_changed) / len(is_changed))
    if report.effect.kl_from_base < DEAD_KL:
        report.faults.append("The adapter is dead: it predicts what its base does. Was it saved before training?")


def _check_loss(model: Model, examples: Examples, report: Report) -> None:
    main = model.adapters.main
    encoded = examples.encode(model, main)
    own = score_examples(model, main, encoded)
    base_loss = None
    if main.source.is_adapter:
        base = base_prompted_like(model, main)
        base_loss = score_examples(model, base, examples.encode(model, base)).loss
        if own.loss >= base_loss:
            report.faults.append("The adapter does no better than its base on this data. Check the prompt format.")
    others = _losses_in_other_formats(model, examples, encoded)
    if others:
        best = min(others, key=others.__getitem__)
        if others[best] < BETTER_FORMAT * own.loss - AS_GOOD:
            report.faults.append(f"The prompt format looks wrong: with {best}, the loss falls to {others[best]:.3f}.")
    report.data = Losses(len(encoded), own.loss, own.end_probability, base_loss, others)


def _other_formats() -> Iterator[tuple[str, Recipe]]:
    yield "the plain chat template", Recipe()
    yield "raw text", Recipe(prompt=PromptRules(raw=True))
    for name in built_in_names():
        recipe = read_recipe(find_recipe(name))
        if recipe.fields:
            yield f"--recipe {name}", recipe


def _losses_in_other_formats(model: Model, examples: Examples, own: list[EncodedExample]) -> dict[str, float]:
    main = model.adapters.main
    losses = {}
    tried = [own]
    for name, recipe in _other_formats():
        other = replace(main, recipe=recipe)
        with suppress(RequestError):  # the examples do not fit this format
            encoded = examples.encode(model, other)
            if encoded not in tried:
                tried.append(encoded)
                losses[name] = score_examples(model, other, encoded).loss
    return losses
