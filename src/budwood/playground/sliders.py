"""The generation settings, which both sides share."""

import secrets
from typing import Any

import gradio as gr

from budwood.api import Finetune
from budwood.playground.parts import Values

MAX_TEMPERATURE = 2
MAX_TOP_K = 200
MAX_LENGTH = 2048
LONGEST_DEFAULT_LENGTH = 256
RANDOM_SEEDS = 1_000_000  # few enough to type again


class Sliders:
    def __init__(self, first: Finetune, context: int) -> None:
        """They start at the settings of the `first` fine-tune, which is also where their reset buttons lead."""
        self._max_length = min(MAX_LENGTH, context // 2)
        temperature, top_p, top_k, length = self.own_values(first)
        self._temperature = gr.Slider(
            0, MAX_TEMPERATURE, temperature, step=0.05, label="Temperature", info="0 is greedy"
        )
        self._top_p = gr.Slider(0, 1, top_p, step=0.01, label="Top-p")
        self._top_k = gr.Slider(0, MAX_TOP_K, top_k, step=1, label="Top-k", info="0 is all")
        self._length = gr.Slider(1, self._max_length, length, step=1, label="Length")
        self._seed = gr.Textbox("", label="Seed", placeholder="Random", max_lines=1)
        self.use_own = gr.Button("Use the model's settings", size="md")
        self.outputs = [self._temperature, self._top_p, self._top_k, self._length]
        self.inputs = [*self.outputs, self._seed]

    def own_values(self, finetune: Finetune) -> tuple[float, float, int, int]:
        """In the order of `outputs`."""
        own = finetune.settings({})
        temperature = min(own.temperature, MAX_TEMPERATURE) if own.do_sample else 0
        top_k = min(max(own.top_k, 0), MAX_TOP_K)
        length = max(min(own.max_new_tokens, LONGEST_DEFAULT_LENGTH, self._max_length), 1)
        return temperature, own.top_p, top_k, length

    def options(self, values: Values) -> dict[str, Any]:
        temperature = values[self._temperature]
        options = {"max_new_tokens": values[self._length], "do_sample": bool(temperature)}
        if not temperature:
            return options
        return options | {
            "temperature": temperature,
            "top_p": values[self._top_p],
            "top_k": values[self._top_k],
            "seed": _read_seed(values[self._seed].strip()),
        }


def _read_seed(typed: str) -> int | str:
    """Without one it is chosen here, so that both sides and the copied request share it."""
    if not typed:
        return secrets.randbelow(RANDOM_SEEDS)
    return int(typed) if typed.isdecimal() else typed  # the model reads or refuses any other text
