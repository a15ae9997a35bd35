"""The user's own score: a function of an answer, its reference and, if it wants that, the row."""

import importlib.util
import inspect
import math
import numbers
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from budwood.errors import BudwoodError, RequestError, first_line

MODULE_NAME = "budwood_scorer"


class Scorer:
    def __init__(self, given: str | Callable[..., Any]) -> None:
        """`given` is the function, or `FILE.py:FUNCTION`."""
        self._function = _import_function(given) if isinstance(given, str) else given
        name = getattr(self._function, "__name__", "")
        self.name = name if name.isidentifier() else "score"
        self._takes_row = _accepts(self._function, argument_count=3)
        if not self._takes_row and not _accepts(self._function, argument_count=2):
            raise BudwoodError(f"The scorer {self.name} must take (answer, reference) or (answer, reference, row).")

    def score(self, answer: str, reference: str | None, row: dict[str, Any]) -> float:
        arguments = (answer, reference, dict(row)) if self._takes_row else (answer, reference)
        try:
            value = self._function(*arguments)
        except Exception as error:
            raise RequestError(f"The scorer raised {type(error).__name__}: {first_line(error)}") from error
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise RequestError(f"The scorer must give a number, True or False, not {value!a:.60}.")
        return float(value)


def _accepts(function: Callable[..., Any], argument_count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * argument_count)
    except (TypeError, ValueError):
        return False
    return True


def _import_function(given: str) -> Callable[..., Any]:
    file, _, name = given.rpartition(":")
    if not file.lower().endswith(".py") or not name:
        raise BudwoodError(f"--scorer takes FILE.py:FUNCTION, not {given!r}.")
    spec = importlib.util.spec_from_file_location(MODULE_NAME, Path(file).expanduser())
    if not spec or not spec.loader:
        raise BudwoodError(f"Cannot import {file}.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[MODULE_NAME] = module  # dataclasses look their module up there
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise BudwoodError(f"Cannot import {file}: {type(error).__name__}: {first_line(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise BudwoodError(f"{file} has no function {name!r}.")
    return function
