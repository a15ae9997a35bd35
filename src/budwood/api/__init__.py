"""The facade. Every protocol, page and command is a translation onto `Model`, and uses only these names."""

from budwood.api.model import IN_FLIGHT, Input, Model
from budwood.api.pieces import PartMaker
from budwood.api.request import Request, divided
from budwood.api.results import Completion, Piece, Result, Score
from budwood.api.stream import Stream
from budwood.finetunes.finetune import Finetune
from budwood.safety.checker import Verdict
from budwood.text.replies.parts import ArgumentsPart, CallStart, TextPart
from budwood.text.tools import ToolCall

__all__ = [
    "IN_FLIGHT", "ArgumentsPart", "CallStart", "Completion", "Finetune", "Input", "Model", "PartMaker", "Piece",
    "Request", "Result", "Score", "Stream", "TextPart", "ToolCall", "Verdict", "divided",
]  # fmt: skip
