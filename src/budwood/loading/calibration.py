"""Calibrates int4 with no data. The base, at nf4, writes a text, and its linears' inputs are measured as it does.

Every step's batch is fixed, so the result is the same on every run and with any number of threads.
"""

import gc
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from budwood import cache
from budwood.backends.cpu.calibration import MeasuringBackend, Squares, search_int4
from budwood.backends.cpu.isa import choose_isa
from budwood.backends.interface import Chunk
from budwood.checkpoints.quantize import NF4
from budwood.decoder.calibrated import Calibration
from budwood.decoder.checkpoint import Checkpoint
from budwood.decoder.decoder import Decoder
from budwood.decoder.weights import Weights, progress_options
from budwood.engine.memory import pages_for
from budwood.engine.paged_runner import PagedRunner
from budwood.engine.runner import Cache
from budwood.errors import RequestError
from budwood.loading.sensitivity import find_sensitive
from budwood.text.language import Language

VERSION = 5  # of the method, and of int4's levels
OPENINGS = ("The", "In", "def", "When", "import", "She", "Question", "1.", "Der", "We", "This", "#include")
REQUESTS = (
    "Tell me a story.", "Write a Python function, and explain it.", "Explain something from science.",
    "Invent a maths problem, and solve it.",
)  # fmt: skip
NEW_TOKENS = 176  # of each text
TEXTS_AT_ONCE = 4  # more would be a little faster, but their KV would add to the load's peak memory
STEP_ROWS = 256
PROMPT_ROWS = STEP_ROWS // TEXTS_AT_ONCE  # of one text, in a step
PRIOR_ROWS = 32  # an expert counts as having seen this many of its layer's average rows, besides its own
LEAST_ENERGY_SHARE = 0.01  # of the median. An input that this text never used may still matter.
SENSITIVE = "sensitive"  # in the cache's entry, beside the modules


class _Text(NamedTuple):
    tokens: list[int]
    cache: Cache


def calibrate(checkpoint: Checkpoint, language: Language, threads: int) -> Calibration:
    prompts = _prompts(language)
    architecture = checkpoint.architecture
    key = cache.digest(VERSION, checkpoint.tensors.digest, architecture.config_digest, prompts, choose_isa().name)

    def measure() -> cache.Pieces:
        pieces = _measure(checkpoint, prompts, threads)
        gc.collect()  # a cycle holds the nf4 weights, which must go before the int4 ones come
        return pieces

    found = cache.entry("weights", key, measure)
    sensitive = frozenset(found.pop(SENSITIVE).tobytes().decode().split())
    energies = {module: values.view(np.float32) for module, values in found.items()}
    return Calibration(key, energies, sensitive, search_int4)


def _prompts(language: Language) -> list[list[int]]:
    codec = language.codec
    prompts = [codec.framed(codec.encode(opening)) for opening in OPENINGS]
    with suppress(RequestError):  # it may have no chat template
        for request in REQUESTS:
            # Today's date must not change the result, and a long system message would take up the time.
            variables = {"strftime_now": lambda _: "2025", "enable_thinking": False}
            messages = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": request}]
            prompts.append(codec.encode(language.chat.render(messages, None, variables)))
    return prompts


def _measure(checkpoint: Checkpoint, prompts: list[list[int]], threads: int) -> cache.Pieces:
    backend = MeasuringBackend(threads)
    decoder = Decoder(Weights(checkpoint, NF4.name, backend), STEP_ROWS)
    longest = min(max(map(len, prompts)) + NEW_TOKENS, checkpoint.architecture.context)
    # No more than the texts need, since the trials would fill any spare pages.
    waiting_texts = len(prompts) - TEXTS_AT_ONCE  # each holds its first page
    pages = waiting_texts + TEXTS_AT_ONCE * pages_for(longest)
    kv_bytes = pages * sum(decoder.program.state.page_bytes.values())
    with closing(PagedRunner(decoder, kv_bytes)) as runner:
        texts = [
            _Text(prompt[: longest // 2], runner.open(decoder.base, tenant=str(place)))
            for place, prompt in enumerate(prompts)
        ]
        random = np.random.default_rng(0)
        _step(runner, texts, random, most_rows=1)
        at_first_position = _take_sums(backend.squares)
        _write(runner, texts, random, steps=min(NEW_TOKENS, longest // 2) - 1)

        # Attention rests on the first position, where a few inputs are huge. One layer makes them, and another must
        # cancel them again. So that position counts as much as all the others.
        energies: dict[str, np.ndarray] = {}
        for name, parts in checkpoint.architecture.modules.linears.items():
            by_expert = _mean_squares(backend.squares[name]) + at_first_position[name] / len(texts)
            for part in parts:
                energies |= dict(zip(part.modules, by_expert, strict=True))
        sensitive = find_sensitive(runner, [text.tokens for text in texts], energies)
    return [*energies.items(), (SENSITIVE, " ".join(["", *sorted(sensitive)]).encode())]


def _take_sums(squares: dict[str, Squares]) -> dict[str, np.ndarray]:
    """The measuring then starts anew."""
    taken = {name: sums.copy() for name, (sums, _) in squares.items()}
    for sums, counts in squares.values():
        sums[:] = counts[:] = 0
    return taken


def _write(runner: PagedRunner, texts: list[_Text], random: np.random.Generator, steps: int) -> None:
    """Samples at temperature 1. It goes on past an end token, as if a new document began."""
    rounds = [texts[first : first + TEXTS_AT_ONCE] for first in range(0, len(texts), TEXTS_AT_ONCE)]
    title = f"Calibrating {runner.decoder.weights.checkpoint.name}"
    with tqdm(desc=title, total=len(rounds) * steps, **progress_options()) as progress:
        for running in rounds:
            for _ in range(steps):
                _step(runner, running, random, most_rows=PROMPT_ROWS)
                progress.update()
            for text in running:
                text.cache.free()


def _step(runner: PagedRunner, texts: list[_Text], random: np.random.Generator, most_rows: int) -> None:
    """Each text reads on in its prompt, or gets one more token."""
    chunks = []
    for tokens, own in texts:
        start = len(own.tokens)
        end = min(len(tokens), start + most_rows)
        has_room = own.reserve(end)
        assert has_room
        chunks.append(Chunk(own, tokens[start:end], start, scored_rows=int(end == len(tokens))))
    for text, logits in zip(texts, runner.forward(chunks), strict=True):
        assert not isinstance(logits, Exception)
        for scores in logits.scores:
            text.tokens.append(int(np.argmax(scores + random.gumbel(size=len(scores)))))


def _mean_squares(squares: Squares) -> np.ndarray:
    """float32 [experts, inputs]"""
    sums, counts = squares
    average_row = sums.sum(axis=0) / max(1, counts.sum())
    means = (sums + PRIOR_ROWS * average_row) / (counts[:, None] + PRIOR_ROWS)
    least = LEAST_ENERGY_SHARE * np.median(average_row) or 1
    return (means + least).astype(np.float32)
