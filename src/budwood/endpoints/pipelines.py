"""Inference Endpoints' text-classification and feature-extraction tasks. They take the same body as generation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from budwood.api import Classification, Finetune, Kind, Model, Request, Stream, pooled_options
from budwood.endpoints.body import EndpointBody
from budwood.errors import RequestError
from budwood.probabilities import sigmoid, softmax
from budwood.settings import POSITIVE, read_switch, read_value, refuse_unsupported

NEUTRAL = {"truncation_direction": "right", "add_special_tokens": True, "stream": False}
FUNCTIONS = ("default", "none", "sigmoid", "softmax")


class PipelineBody:
    def __init__(self, body: EndpointBody, finetune: Finetune) -> None:
        given = body.anywhere
        direction = given.get("truncation_direction")
        refuse_unsupported(given | {"truncation_direction": direction and str(direction).lower()}, NEUTRAL)
        self._body = body
        self._finetune = finetune
        self._options = {name: given.get(name) for name in pooled_options(finetune)}
        if given.get("truncation"):  # transformers' own name
            self._options["truncate"] = given.get("max_length") or True
        self._top_k = None if given.get("top_k") is None else read_value("top_k", given["top_k"], POSITIVE)
        default_function = "none" if read_switch(given, "raw_scores") else "default"
        self._function = str(given.get("function_to_apply") or default_function).lower()
        if self._function not in FUNCTIONS:
            raise RequestError(f"function_to_apply must be one of {', '.join(FUNCTIONS)}.", "function_to_apply")

    def requests(self, model: Model, tenant: str) -> list[Request]:
        maker = model.pooled_request_maker(self._finetune.kind, self._finetune, self._options, tenant)
        return [maker.make(item) for item in self._body.inputs(self._finetune)]

    def reply(self, streams: Sequence[Stream], always_lists_labels: bool = False) -> list[Any]:
        """One input's answer, or a list of answers. huggingface_hub's client needs a list even for one's labels."""
        has_list = self._body.has_list_of_inputs(self._finetune)
        if self._finetune.kind is Kind.EMBEDDER:
            answers = [stream.embedding().tolist() for stream in streams]
        else:
            answers = [self._ranked(stream.classification()) for stream in streams]
            has_list = has_list or always_lists_labels
        return answers if has_list else answers[0]

    def _ranked(self, found: Classification) -> list[dict[str, Any]]:
        logits = np.array(found.logits)
        scores = {
            "default": list(found.scores.values()),
            "none": found.logits,
            "sigmoid": sigmoid(logits).tolist(),
            "softmax": softmax(logits).tolist(),
        }[self._function]
        ranked = sorted(zip(found.scores, scores, strict=True), key=lambda pair: -pair[1])
        return [{"label": label, "score": score} for label, score in ranked[: self._top_k]]
