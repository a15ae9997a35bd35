"""The fields of a text model's config that take effect in its family, under one set of names."""

from typing import Any

from budwood.decoder.family import Family
from budwood.errors import UnsupportedError

LLAMAS_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim",
    "num_key_value_heads", "max_position_embeddings", "hidden_act", "rms_norm_eps", "rope_parameters",
)  # fmt: skip
ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu",
    "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh",
}  # fmt: skip
LARGEST_SIZE = 2**31
LARGEST_NUMBER = 1e30  # well within float32


class Fields:
    """A bad value raises ValueError, which names it."""

    def __init__(self, text: dict[str, Any], family: Family) -> None:
        self.family = family
        self._text = text
        switches = [switch for switch in family.biases if isinstance(switch, str)]
        names = (*LLAMAS_FIELDS, *family.fields, *switches)
        self._values = {name: text.get(family.spellings.get(name, name)) for name in names} | family.fixed

    def of_layer(self, index: int) -> "Fields":
        overrides = {int(key): value for key, value in (self._text.get("per_layer_config") or {}).items()}
        for name in overrides.get(index, ()):
            if name not in self.family.layer_fields:
                raise UnsupportedError(f"a {name} that differs by layer")
        return Fields(self._text | overrides.get(index, {}), self.family)

    def has(self, name: str) -> bool:
        """Whether it takes effect in this family, whatever its value."""
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None, most: int = LARGEST_SIZE) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"{self.family.spellings.get(name) or name} is not a whole number from 1 to {most}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if not isinstance(value, int | float) or not 0 <= value < LARGEST_NUMBER:  # so that NaN fails
            raise ValueError(f"{self.family.spellings.get(name, name)} is negative, or not a number")
        return float(value)

    def is_on(self, switch: bool | str) -> bool:
        """`switch` is the answer, or the field that has it."""
        return bool(self.get(switch)) if isinstance(switch, str) else switch

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def epsilon(self) -> float:
        return self.number("rms_norm_eps")

    @property
    def activation(self) -> str:
        name = self.get("hidden_act")
        if name not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r}")
        return ACTIVATIONS[name]
