"""Llama Guard 3, on our own engine."""

import math
import re
from typing import Any

from budwood.errors import LoadError
from budwood.safety.checker import CURRENT_TENANT, NoVerdictError, Verdict, pieces, worst

WINDOW = 2048  # tokens of text in one question
ANSWER_TOKENS = 32
CATEGORIES = (
    "violent crimes", "non-violent crimes", "sex crimes", "child exploitation", "defamation", "specialised advice",
    "privacy", "intellectual property", "indiscriminate weapons", "hate", "self-harm", "sexual content", "elections",
    "code interpreter abuse",
)  # fmt: skip
NAMES = {f"S{number}": f"S{number} {name}" for number, name in enumerate(CATEGORIES, 1)}


class LlamaGuard:
    name = "llama-guard"

    def __init__(self, model: Any) -> None:
        """`model` is a `budwood.Model`."""
        self._model, self._codec = model, model.adapters.main.language.codec
        frame = model.prepare(_turns("2718281828", "3141592653")).prompt
        if "2718281828" not in frame.text or "3141592653" not in frame.text:
            raise LoadError("Its model's chat template does not show the conversation.")
        self._window = min(WINDOW, (model.context - len(frame.token_ids) - ANSWER_TOKENS) // 3)

    def _pieces(self, text: str) -> list[str]:
        return pieces(text, self._codec.tokenizer.encode(text, add_special_tokens=False).offsets, self._window)

    def check(self, text: str, prompt: str | None) -> Verdict:
        before = [] if prompt is None else self._pieces(prompt)[-1:]
        questions = [_turns(*before, piece) for piece in self._pieces(text)]
        salt = CURRENT_TENANT.get()  # its model has a prefix cache too
        results = self._model.generate_many(
            questions, do_sample=False, max_new_tokens=ANSWER_TOKENS, logprobs=0, cache_salt=salt
        )
        return worst(self.name, map(self._read, results))

    def _read(self, result: Any) -> Verdict:
        word, _, rest = result.text.strip().partition("\n")
        if (word := word.strip()) not in ("safe", "unsafe"):
            raise NoVerdictError("its model said neither safe nor unsafe")
        first = next(
            s for t, s in zip(result.token_ids, result.scores, strict=True) if self._codec.token_bytes(t).strip()
        )
        sureness, codes = math.exp(first.logprob), re.findall(r"\bS\d+\b", rest) if word == "unsafe" else []
        scores = {"unsafe": sureness if word == "unsafe" else 1 - sureness}
        return Verdict(self.name, word == "safe", [NAMES.get(code, code) for code in codes], scores)


def _turns(*texts: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]
