"""An engine and server for fine-tuned language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from budwood.errors import (
    BudwoodError,
    BusyError,
    EngineError,
    LoadError,
    RequestError,
    UnknownAdapterError,
    UnsafeError,
)

if TYPE_CHECKING:
    from budwood.api import Classification, Completion, Model, Piece, Result, Stream, Verdict
    from budwood.endpoints.handler import EndpointHandler
    from budwood.evaluation.evaluate import evaluate
    from budwood.evaluation.results import Evaluation
    from budwood.loading.load import load

__version__ = "0.1.0"
__all__ = [
    "BudwoodError", "BusyError", "Classification", "Completion", "EndpointHandler", "EngineError", "Evaluation",
    "LoadError", "Model", "Piece", "RequestError", "Result", "Stream", "UnknownAdapterError", "UnsafeError", "Verdict",
    "evaluate", "load",
]  # fmt: skip
_OUTSIDE_THE_FACADE = {
    "load": "budwood.loading.load",
    "evaluate": "budwood.evaluation.evaluate",
    "Evaluation": "budwood.evaluation.results",
    "EndpointHandler": "budwood.endpoints.handler",
}


def __getattr__(name: str) -> object:
    """The engine is imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'budwood' has no attribute {name!r}")
    return getattr(import_module(_OUTSIDE_THE_FACADE.get(name, "budwood.api")), name)
