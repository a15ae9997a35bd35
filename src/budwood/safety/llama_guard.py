"""Llama Guard 3, on our own engine."""

import math
import re
from typing import TYPE_CHECKING

from budwood.errors import LoadError
from budwood.safety.checker import CURRENT_TENANT, NoVerdictError, Verdict, pieces, worst

if TYPE_CHECKING:
    from budwood.api import Model, Result

WINDOW_TOKENS = 2048  # of text, in one turn of a question
WINDOWS_IN_CONTEXT = 3  # the prompt's end, a piece of the output, and one to spare
PROMPT_PROBE = "2718281828"  # texts to look for in what the chat template renders
OUTPUT_PROBE = "3141592653"
ANSWER_TOKENS = 32
CATEGORIES = (
    "violent crimes", "non-violent crimes", "sex crimes", "child exploitation", "defamation", "specialised advice",
    "privacy", "intellectual property", "indiscriminate weapons", "hate", "self-harm", "sexual content", "elections",
    "code interpreter abuse",
)  # fmt: skip
NAMES = {f"S{number}": f"S{number} {name}" for number, name in enumerate(CATEGORIES, 1)}


class LlamaGuard:
    name = "llama-guard"

    def __init__(self, model: "Model") -> None:
        self._model = model
        self._codec = model.adapters.main.codec
        frame = model.prepare(_turns(PROMPT_PROBE, OUTPUT_PROBE)).prompt
        if PROMPT_PROBE not in frame.text or OUTPUT_PROBE not in frame.text:
            raise LoadError("Its model's chat template does not show the conversation.")
        room = model.context - len(frame.token_ids) - ANSWER_TOKENS
        self._window_tokens = min(WINDOW_TOKENS, room // WINDOWS_IN_CONTEXT)

    def _pieces(self, text: str) -> list[str]:
        offsets = self._codec.tokenizer.encode(text, add_special_tokens=False).offsets
        return pieces(text, offsets, self._window_tokens)

    def check(self, text: str, prompt: str | None) -> Verdict:
        prompt_end = [] if prompt is None else self._pieces(prompt)[-1:]
        questions = [_turns(*prompt_end, piece) for piece in self._pieces(text)]
        salt = CURRENT_TENANT.get()  # its model has a prefix cache too
        results = self._model.generate_many(
            questions, do_sample=False, max_new_tokens=ANSWER_TOKENS, logprobs=0, cache_salt=salt
        )
        return worst(self.name, map(self._read, results))

    def _read(self, result: "Result") -> Verdict:
        first_line, _, rest = result.text.strip().partition("\n")
        word = first_line.strip()
        if word == "safe":
            return Verdict(self.name, True, [], {"unsafe": 1 - self._chance_of_first_word(result)})
        if word == "unsafe":
            categories = [NAMES.get(code, code) for code in re.findall(r"\bS\d+\b", rest)]
            return Verdict(self.name, False, categories, {"unsafe": self._chance_of_first_word(result)})
        raise NoVerdictError("its model said neither safe nor unsafe")

    def _chance_of_first_word(self, result: "Result") -> float:
        scored = zip(result.token_ids, result.scores or (), strict=True)
        first = next(score for token, score in scored if self._codec.token_bytes(token).strip())
        return math.exp(first.logprob)


def _turns(*texts: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]
