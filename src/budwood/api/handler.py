"""A handler for Inference Endpoints, in this process. The `handler.py` that `init` writes runs it in another."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from budwood.api.endpoint import parameters_of, read_call, shape_reply
from budwood.api.loading import load
from budwood.checkpoints.locate import Name
from budwood.environment import load_options

log = logging.getLogger("budwood")

HOSTED_FOLDER = "/repository"


class EndpointHandler:
    def __init__(self, path: Name = "", **options: Any) -> None:
        """`options` are those of `budwood.load`. They override the environment's."""
        self.model = load(path or HOSTED_FOLDER, **load_options() | options)

    def __call__(self, data: Mapping[str, Any]) -> Any:
        finetune = self.model.adapters.get(parameters_of(data).get("adapter_id"))
        call = read_call(finetune, self.model.context, data)
        with ExitStack() as stack:
            streams = [stack.enter_context(self.model.submit(request)) for request in call.requests]
            results = [stream.result() for stream in streams]
        if trimmed := sum(result.trimmed_tokens for result in results):
            log.warning("The prompt was too long: %d tokens were trimmed.", trimmed)
        return shape_reply(call, results)
