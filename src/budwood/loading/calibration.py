"""Calibrates int4 with no data. The base, at nf4, writes a text, and its linears' inputs are measured as it does.

Every step's batch is fixed, so the result is the same on every run and with any number of threads.
"""

from contextlib import closing, suppress
from functools import partial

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
from budwood.errors import RequestError
from budwood.loading.sensitivity import find_sensitive
from budwood.text.language import Language

VERSION = 2  # of the method, and of int4's levels
OPENINGS = ("The", "In", "def", "When", "import", "She", "Question", "1.", "Der", "We", "This", "#include")
REQUESTS = (
    "Tell me a story.", "Write a Python function, and explain it.", "Explain something from science.",
    "Invent a maths problem, and solve it.",
)  # fmt: skip
NEW_TOKENS = 176  # of each text
STEP_ROWS = 256
PRIOR_ROWS = 32  # an expert counts as having seen this many of its layer's average rows, besides its own
LEAST_ENERGY_SHARE = 0.01  # of the median. An input that this text never used may still matter.
SENSITIVE = "sensitive"  # in the cache's entry, beside the modules


def calibrate(checkpoint: Checkpoint, language: Language, threads: int) -> Calibration:
    prompts = _prompts(language)
    architecture = checkpoint.architecture
    key = cache.digest(VERSION, checkpoint.tensors.digest, architecture.config_digest, prompts, choose_isa().name)
    found = cache.entry("weights", key, partial(_measure, checkpoint, prompts, threads))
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
    pages = sum(pages_for(len(prompt) + NEW_TOKENS) for prompt in prompts)
    kv_bytes = pages * sum(decoder.program.state.page_bytes.values())
    with closing(PagedRunner(decoder, kv_bytes)) as runner:
        texts = _write(runner, [prompt[: longest // 2] for prompt in prompts], longest, backend.squares)
        energies: dict[str, np.ndarray] = {}
        for name, parts in checkpoint.architecture.modules.linears.items():
            by_expert = _mean_squares(backend.squares[name])
            for part in parts:
                energies |= dict(zip(part.modules, by_expert, strict=True))
        sensitive = find_sensitive(runner, texts, energies)
    return [*energies.items(), (SENSITIVE, " ".join(["", *sorted(sensitive)]).encode())]


def _write(runner: PagedRunner, prompts: list[list[int]], longest: int, squares: dict[str, Squares]) -> list[list[int]]:
    """Samples at temperature 1. It goes on past an end token, as if a new document began."""
    random = np.random.default_rng(0)
    texts = [prompt.copy() for prompt in prompts]
    caches = [runner.open(runner.decoder.base, tenant=str(place)) for place in range(len(texts))]
    most_rows = STEP_ROWS // len(texts)
    title = f"Calibrating {runner.decoder.weights.checkpoint.name}"
    for step in tqdm(range(min(NEW_TOKENS, longest // 2)), title, **progress_options()):
        chunks = []
        for text, own in zip(texts, caches, strict=True):
            start = len(own.tokens)
            end = min(len(text), start + (most_rows if step else 1))
            has_room = own.reserve(end)
            assert has_room
            chunks.append(Chunk(own, text[start:end], start, scored_rows=int(end == len(text))))
        for text, logits in zip(texts, runner.forward(chunks), strict=True):
            assert not isinstance(logits, Exception)
            for scores in logits.scores:
                text.append(int(np.argmax(scores + random.gumbel(size=len(scores)))))
        if not step:  # the first position has huge values, which would hide all others
            for sums, counts in squares.values():
                sums[:] = counts[:] = 0
    for own in caches:
        own.free()
    return texts


def _mean_squares(squares: Squares) -> np.ndarray:
    """float32 [experts, inputs]"""
    sums, counts = squares
    average_row = sums.sum(axis=0) / max(1, counts.sum())
    means = (sums + PRIOR_ROWS * average_row) / (counts[:, None] + PRIOR_ROWS)
    least = LEAST_ENERGY_SHARE * np.median(average_row) or 1
    return (means + least).astype(np.float32)
