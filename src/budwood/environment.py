"""Options from variables, under our names and those that hosts set."""

import os
from typing import Any

from budwood.errors import BudwoodError
from budwood.options import OPTIONS, SERVE_OPTIONS, Option
from budwood.settings import SWITCH, Rule, read_value

MODEL_VARIABLES = ("BUDWOOD_MODEL", "MODEL_ID", "HF_MODEL_ID", "HF_MODEL_DIR")
QUANTIZING_SWITCHES = {"LOAD_IN_4BIT": "nf4", "LOAD_IN_8BIT": "int8"}


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _read(variable: str, rule: Rule) -> Any:
    return read_value(variable, _text(variable), rule) if _text(variable) else None


def model_name() -> str | None:
    """HF_REVISION goes with HF_MODEL_ID alone, since the other names may be folders."""
    variable = next(filter(_text, MODEL_VARIABLES), None)
    if variable == "HF_MODEL_ID" and _text("HF_REVISION"):
        return f"{_text(variable)}@{_text('HF_REVISION')}"
    return _text(variable) if variable else None


def api_keys() -> list[str]:
    """BUDWOOD_API_KEY is one key, which may hold spaces. BUDWOOD_API_KEYS has spaces between its keys."""
    keys = _text("BUDWOOD_API_KEYS").split()
    one = os.environ.get("BUDWOOD_API_KEY")
    return [one, *keys] if one else keys


def load_options() -> dict[str, Any]:
    """For `budwood.load`."""
    switched_on = [kind for variable, kind in QUANTIZING_SWITCHES.items() if _read(variable, SWITCH)]
    if len(switched_on) > 1:
        raise BudwoodError("LOAD_IN_4BIT and LOAD_IN_8BIT are both set. Choose one.")
    return ({"quantize": switched_on[0]} if switched_on else {}) | _options(OPTIONS)


def serve_options() -> dict[str, Any]:
    """For `ServeOptions`."""
    keys = api_keys()
    return _options(SERVE_OPTIONS) | ({"api_key": keys} if keys else {})


def _options(declared: dict[str, Option]) -> dict[str, Any]:
    values = {name: _read(f"BUDWOOD_{name.upper()}", option.kind.in_environment) for name, option in declared.items()}
    return {name: value for name, value in values.items() if value is not None}
