"""A handler for Inference Endpoints, in this process. The `handler.py` that `init` writes runs it in another."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from budwood.api import divided
from budwood.endpoints.body import EndpointBody
from budwood.environment import load_options
from budwood.loading.load import load
from budwood.options import Name

log = logging.getLogger("budwood")

HOSTED_FOLDER = "/repository"


class EndpointHandler:
    def __init__(self, path: Name = "", **options: Any) -> None:
        """`options` are those of `budwood.load`. They override the environment's."""
        self.model = load(path or HOSTED_FOLDER, **load_options() | options)

    def __call__(self, data: Mapping[str, Any]) -> Any:
        body = EndpointBody(data)
        finetune = self.model.adapters.get(body.adapter)
        requests = body.requests(self.model, finetune, body.options(finetune), tenant=divided("", body.anywhere))
        items = []
        with ExitStack() as stack:
            for stream in [stack.enter_context(self.model.submit(request)) for request in requests]:
                items += [body.reply_item(stream, completion) for completion in stream.result().sequences]
        if trimmed_tokens := sum(request.prompt.trimmed_tokens for request in requests):
            log.warning("The prompt was too long: %d tokens were trimmed.", trimmed_tokens)
        return items if body.replies_with_array(requests[0], by_default=True) else items[0]
