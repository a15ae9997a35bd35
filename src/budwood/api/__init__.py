"""The facade. Every protocol, page and command is a translation onto `Model`, and uses only these names."""

from budwood.api.model import IN_FLIGHT, Input, Model
from budwood.api.pieces import PartMaker
from budwood.api.pooled_request import pooled_options
from budwood.api.request import Request, divided
from budwood.api.results import Classification, Completion, Piece, Result, Score
from budwood.api.stream import Stream
from budwood.checkpoints.kinds import Kind
from budwood.finetunes.finetune import Finetune
from budwood.recipes.inputs import is_list_of_inputs
from budwood.safety.checker import Verdict
from budwood.text.replies.parts import ArgumentsPart, CallStart, TextPart
from budwood.text.tools import ToolCall

__all__ = [
    "IN_FLIGHT", "ArgumentsPart", "CallStart", "Classification", "Completion", "Finetune", "Input", "Kind", "Model",
    "PartMaker", "Piece", "Request", "Result", "Score", "Stream", "TextPart", "ToolCall", "Verdict", "divided",
    "is_list_of_inputs", "pooled_options",
]  # fmt: skip
