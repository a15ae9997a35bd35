"""The only way in: every protocol and command is a translation onto `Model`."""

from budwood.api.handler import EndpointHandler
from budwood.api.loading import load
from budwood.api.model import Model
from budwood.api.results import Completion, Piece, Result
from budwood.api.stream import Stream
from budwood.safety.checker import Verdict

__all__ = ["Completion", "EndpointHandler", "Model", "Piece", "Result", "Stream", "Verdict", "load"]
