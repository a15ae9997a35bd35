"""A process's surroundings: its log, and options from variables, under our names and those that hosts set."""

import logging
import os
from typing import Any

from budwood.errors import BudwoodError
from budwood.settings import POSITIVE, SWITCH, Rule, read_value

TEXT = Rule("text", str)
NAMES = Rule("names", str.split)
MODEL_VARIABLES = ("BUDWOOD_MODEL", "MODEL_ID", "HF_MODEL_ID", "HF_MODEL_DIR")
OPTIONS = {
    "quantize": TEXT, "base": TEXT, "recipe": TEXT, "device": TEXT, "threads": POSITIVE, "kv_memory": TEXT,
    "adapter_dir": TEXT, "adapter_memory": TEXT, "trust_remote_code": SWITCH, "revision": TEXT, "speculate": SWITCH,
    "safety": NAMES, "same_base": NAMES,
}  # fmt: skip


def _read(name: str, rule: Rule) -> Any:
    return read_value(name, value, rule) if (value := os.environ.get(name, "").strip()) else None


def model_name() -> str | None:
    """HF_REVISION goes with HF_MODEL_ID alone, since the other names may be folders."""
    variable = next((name for name in MODEL_VARIABLES if _read(name, TEXT)), None)
    revision = _read("HF_REVISION", TEXT) if variable == "HF_MODEL_ID" else None
    return variable and _read(variable, TEXT) + (f"@{revision}" if revision else "")


def api_keys() -> list[str]:
    """BUDWOOD_API_KEY is one key, which may hold spaces. BUDWOOD_API_KEYS has spaces between its keys."""
    one = os.environ.get("BUDWOOD_API_KEY")
    return [*([one] if one else []), *os.environ.get("BUDWOOD_API_KEYS", "").split()]


def load_options() -> dict[str, Any]:
    """For `budwood.load`."""
    four, eight = _read("LOAD_IN_4BIT", SWITCH), _read("LOAD_IN_8BIT", SWITCH)
    if four and eight:
        raise BudwoodError("LOAD_IN_4BIT and LOAD_IN_8BIT are both set. Choose one.")
    options = {name: _read(f"BUDWOOD_{name.upper()}", rule) for name, rule in OPTIONS.items()}
    options["quantize"] = options["quantize"] or ("nf4" if four else "int8" if eight else None)
    return {name: value for name, value in options.items() if value is not None}


def log_to_stderr() -> None:
    """For a process that is budwood's own."""
    log = logging.getLogger("budwood")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
