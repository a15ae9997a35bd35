"""Which quantisation to choose: the smallest in which the answers hold.

Training rows are learnt by heart, and survive rounding that changes the answer to a new prompt. So the formats are also
compared on prompts that were never trained on, each spliced from the halves of two examples.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from budwood.api import Model
from budwood.checkup.examples import (
    Choices,
    EncodedExample,
    Examples,
    ExampleScores,
    answer_logits,
    score_examples,
)
from budwood.checkup.report import Quantisation, Report
from budwood.engine.divergence import divergence
from budwood.errors import LoadError
from budwood.prefixes import shared_length

AS_GOOD = 0.03  # nats of loss
CLEAR_LEAD = 1.0  # nats. With less, the finest format is itself undecided, and even int8's rounding may tip it.
SPLICED_ANSWER_TOKENS = 24
TIMED_PROMPT = "Name one primary colour."
TIMED_TOKENS = 48

Opener = Callable[[str | None], Model]  # loads the model in a quantisation


class _Finest(NamedTuple):
    scores: ExampleScores
    spliced: list[EncodedExample]  # with its own answers
    choices: list[Choices]  # on the examples, and then on those


def compare_quantisations(open_model: Opener, examples: Examples, report: Report) -> None:
    """Each is held against the first, and finest, that fits in memory."""
    sizes = report.memory.weights
    rows = {}
    finest = None
    for kind in sizes:
        try:
            model = open_model(kind)
        except LoadError as error:
            report.warnings.append(f"{kind} was not measured: {error}")
            continue
        with model:
            main = model.adapters.main
            encoded = examples.encode(model, main)
            scores = score_examples(model, main, encoded)
            spliced = finest.spliced if finest else _answer_spliced_prompts(model, encoded)
            choices = scores.choices + [Choices.of(answer_logits(model, main, one)) for one in spliced]
            finest = finest or _Finest(scores, spliced, choices)
            rows[kind] = Quantisation(
                loss=scores.loss,
                kl=divergence(finest.scores.logprobs, scores.logprobs),
                changed_answers=sum(map(_has_changed, finest.choices, choices)),
                compared_answers=len(choices),
                tokens_per_second=_tokens_per_second(model),
            )
    holding = {kind: row for kind, row in rows.items() if not row.changed_answers}
    best_loss = min(row.loss for row in holding.values())
    good = [kind for kind, row in holding.items() if row.loss <= best_loss + AS_GOOD]
    report.quantisations = rows
    report.recommended = min(good, key=lambda kind: (sizes[kind], rows[kind].loss))


def _has_changed(finest: Choices, own: Choices) -> bool:
    return bool(((finest.likeliest != own.likeliest) & (finest.leads > CLEAR_LEAD)).any())


def _answer_spliced_prompts(model: Model, examples: Sequence[EncodedExample]) -> list[EncodedExample]:
    known = [example.token_ids[: example.prompt_tokens] for example in examples]
    far_apart = known[len(known) // 2 :] + known[: len(known) // 2]  # neighbours in a file are often alike
    prompts = [prompt for prompt in map(_splice, known, far_apart) if prompt not in known]
    prompts = [prompt for prompt in prompts if len(prompt) + SPLICED_ANSWER_TOKENS <= model.context]
    maker = model.request_maker(model.adapters.main.bare(), {"max_new_tokens": SPLICED_ANSWER_TOKENS})
    streams = [model.submit(maker.make(prompt)) for prompt in prompts]
    return [
        EncodedExample(prompt + stream.result().token_ids[:-1], len(prompt))
        for prompt, stream in zip(prompts, streams, strict=True)
    ]


def _splice(first: list[int], second: list[int]) -> list[int]:
    """Each is cut in the middle of its own part, between what both begin and end with."""
    opening = shared_length(first, second)
    closing = shared_length(first[::-1], second[::-1])
    first_middle = (opening + len(first) - closing) // 2
    second_middle = (opening + len(second) - closing) // 2
    return first[:first_middle] + second[second_middle:]


def _tokens_per_second(model: Model) -> float:
    bare = model.adapters.main.bare()
    result = model.generate(
        TIMED_PROMPT, adapter=bare, max_new_tokens=TIMED_TOKENS, ignore_eos=True, temperature=1, seed=0
    )
    return (len(result.token_ids) - 1) / (result.seconds - result.first_token_seconds)
