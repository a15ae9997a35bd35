"""The checks, each of which adds to a report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import mean

from budwood.api import Finetune, Input, Model, Result
from budwood.checkpoints.tensors import Tensors
from budwood.checkup.examples import Example, divergence, score_examples
from budwood.checkup.report import Effect, Losses, Memory, Quantisation, Report, ShownPrompt, Stopping, Token
from budwood.errors import LoadError, RequestError
from budwood.recipes.recipe import PromptRules, Recipe, built_in_names, find_recipe, read_recipe

PROBES = ("Name one primary colour.", "Say hello in French.", "What is two plus three?")
PROBE_TOKENS = 256
COMPARED_TOKENS = 64  # of each answer, with the base's predictions
TIMED_TOKENS = 48
DEAD_KL = 1e-5
EXACT_UP_TO_BYTES = 4e9  # so small a model is measured unquantised, where rounding cannot pass for an effect
BETTER_FORMAT = 0.8  # of the loss
AS_GOOD = 0.03  # nats of loss

Opener = Callable[[str | None], Model]  # loads the model in a quantisation


def check(open_model: Opener, examples: Sequence[Example] = (), prompt: str | None = None) -> Report:
    with open_model(None) as model:
        is_adapter = model.adapters.main.source.is_adapter
        answers = _answer_probes(model, examples, prompt)
        report = _describe(model, answers)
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
        _compare_quantisations(open_model, examples, report)
    return report


def _probe(finetune: Finetune, text: str) -> Input:
    required = finetune.recipe.required_fields
    return dict.fromkeys(required, text) if required else finetune.as_input(text, [])


def _probe_tokens(model: Model) -> int:
    return min(PROBE_TOKENS, model.context // 2)


def _answer_probes(model: Model, examples: Sequence[Example], prompt: str | None) -> list[Result]:
    main = model.adapters.main
    questions = [example for example in examples if example.answer is not None][: len(PROBES)]
    inputs = [example.as_input(main) for example in questions] or [_probe(main, text) for text in PROBES]
    if prompt:
        inputs.insert(0, _probe(main, prompt))
    return model.generate_many(inputs, max_new_tokens=_probe_tokens(model), do_sample=False, num_return_sequences=1)


def _describe(model: Model, answers: list[Result]) -> Report:
    main = model.adapters.main
    base = model.base
    first = answers[0]
    return Report(
        model=main.name,
        base=base.finetune.name,
        path="fast" if base.is_fast_path else "transformers",
        quantize=model.quantize,
        tensors={one.name: len(Tensors(one.source).stored_names) for one in (base.finetune, main)},
        memory=Memory(
            weights=dict(base.sizes),
            adapter=main.adapter.nbytes,
            kv_per_token=base.kv_bytes_per_token,
            context=model.context,
        ),
        prompt=ShownPrompt(
            text=first.prompt,
            tokens=[Token(token, main.codec.token_text(token)) for token in first.prompt_token_ids],
            answer=first.text,
        ),
        stopping=Stopping(
            end_tokens=[main.codec.token_text(token) for token in sorted(main.end_ids)],
            stopped=sum(answer.finish_reason == "stop" for answer in answers),
            tried=len(answers),
        ),
    )


def _check_stopping(model: Model, answers: list[Result], report: Report) -> None:
    if report.stopping.stopped:
        return
    main = model.adapters.main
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


def _check_loss(model: Model, examples: Sequence[Example], report: Report) -> None:
    main = model.adapters.main
    own = score_examples(model, main, examples)
    base_loss = None
    if main.source.is_adapter:
        base_loss = score_examples(model, replace(model.base.finetune, recipe=main.recipe), examples).loss
        if own.loss >= base_loss:
            report.faults.append("The adapter does no better than its base on this data. Check the prompt format.")
    others = _losses_in_other_formats(model, examples)
    if others:
        best = min(others, key=others.__getitem__)
        if others[best] < BETTER_FORMAT * own.loss - AS_GOOD:
            report.faults.append(f"The prompt format looks wrong: with {best}, the loss falls to {others[best]:.3f}.")
    report.data = Losses(len(examples), own.loss, own.end_probability, base_loss, others)


def _other_formats() -> Iterator[tuple[str, Recipe]]:
    yield "the plain chat template", Recipe()
    yield "raw text", Recipe(prompt=PromptRules(raw=True))
    for name in built_in_names():
        recipe = read_recipe(find_recipe(name))
        if recipe.fields:
            yield f"--recipe {name}", recipe


def _losses_in_other_formats(model: Model, examples: Sequence[Example]) -> dict[str, float]:
    main = model.adapters.main
    losses = {}
    tried = [examples[0].encode(model, main)]
    for name, recipe in _other_formats():
        other = replace(main, recipe=recipe)
        with suppress(RequestError):  # the examples do not fit this format
            encoded = examples[0].encode(model, other)
            if encoded not in tried:
                tried.append(encoded)
                losses[name] = score_examples(model, other, examples).loss
    return losses


def _compare_quantisations(open_model: Opener, examples: Sequence[Example], report: Report) -> None:
    """KL is from the first, and finest, that fits in memory."""
    sizes = report.memory.weights
    rows = {}
    reference = None
    for kind in sizes:
        try:
            model = open_model(kind)
        except LoadError as error:
            report.warnings.append(f"{kind} was not measured: {error}")
            continue
        with model:
            scored = score_examples(model, model.adapters.main, examples)
            if reference is None:
                reference = scored.logprobs
            rows[kind] = Quantisation(scored.loss, divergence(reference, scored.logprobs), _tokens_per_second(model))
    best_loss = min(row.loss for row in rows.values())
    good = [kind for kind, row in rows.items() if row.loss <= best_loss + AS_GOOD]
    report.quantisations = rows
    report.recommended = min(good, key=lambda kind: (sizes[kind], rows[kind].loss))


def _tokens_per_second(model: Model) -> float:
    bare = model.adapters.main.bare()
    result = model.generate(
        PROBES[0], adapter=bare, max_new_tokens=TIMED_TOKENS, ignore_eos=True, temperature=1, seed=0
    )
    return (len(result.token_ids) - 1) / (result.seconds - result.first_token_seconds)
