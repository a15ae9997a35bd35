"""A handler for Inference Endpoints, in this process. The `handler.py` that `init` writes runs it in another."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from budwood.api import Request, Stream, divided
from budwood.endpoints.body import EndpointBody
from budwood.endpoints.pipelines import PipelineBody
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
        tenant = divided("", body.anywhere)
        if finetune.readout:
            pipeline = PipelineBody(body, finetune)
            with self._running(pipeline.requests(self.model, tenant)) as streams:
                return pipeline.reply(streams)
        requests = body.requests(self.model, finetune, body.options(finetune), tenant)
        with self._running(requests) as streams:
            items = [body.reply_item(stream, one) for stream in streams for one in stream.result().sequences]
        return items if body.replies_with_array(requests[0], by_default=True) else items[0]

    @contextmanager
    def _running(self, requests: list[Request]) -> Iterator[list[Stream]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.model.submit(request)) for request in requests]
        if trimmed_tokens := sum(request.prompt.trimmed_tokens for request in requests):
            log.warning("The prompt was too long: %d tokens were trimmed.", trimmed_tokens)
