"""Requests to classify or embed: an input and its options, checked and made into a task for the engine."""

from collections.abc import Mapping
from typing import Any

from budwood.api.constraints import check_ids
from budwood.api.request import Request, VectorShape, divided
from budwood.engine.penalties import Penalties
from budwood.engine.tasks import Pooling, Task
from budwood.errors import ContextError, RequestError, suggestion
from budwood.finetunes.classifier import Classifier
from budwood.finetunes.embedder import Embedder
from budwood.finetunes.finetune import Finetune
from budwood.recipes.prompts import Framing, Prompt
from budwood.recipes.whole_prompts import Reading, WholePrompter
from budwood.settings import POSITIVE, Settings, read_switch, read_value
from budwood.text.replies.plan import ReplyPlan

SHARED_OPTIONS = ("raw", "truncate", "chat_template_kwargs", "cache_salt")
EMBEDDING_OPTIONS = ("prompt_name", "dimensions", "normalize")
NO_NEW_TOKENS = Settings(max_new_tokens=0)
NO_PENALTIES = Penalties(NO_NEW_TOKENS, end_ids=frozenset())


def pooled_options(finetune: Finetune) -> tuple[str, ...]:
    """The names of those that a classifier or an embedding model takes."""
    return (*SHARED_OPTIONS, *EMBEDDING_OPTIONS) if isinstance(finetune.readout, Embedder) else SHARED_OPTIONS


class PooledRequestMaker:
    """Like `RequestMaker`, it reads options once, for any number of inputs."""

    def __init__(self, finetune: Finetune, context: int, options: Mapping[str, Any], tenant: str = "") -> None:
        options = {name: value for name, value in options.items() if value is not None}
        known = pooled_options(finetune)
        for name in options.keys() - known:
            hint = suggestion(name, known) or f" It takes {', '.join(known)}."
            raise RequestError(f"{finetune.kind.value} has no option {name!a:.60}.{hint}", name[:60])
        self._finetune = finetune
        self._tenant = divided(tenant, options)
        self._party = object()
        self.shape = VectorShape()

        variables = options.get("chat_template_kwargs", {})
        if not isinstance(variables, Mapping):
            raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")
        is_raw = bool(read_switch(options, "raw"))
        truncate = options.get("truncate", False)  # true stands for as many tokens as fit
        reading = Reading(keeps_start=truncate is not False)
        rules = finetune.recipe.prompt
        limits = [context, rules.max_tokens, rules.max_total_tokens]
        if not isinstance(truncate, bool):
            limits.append(read_value("truncate", truncate, POSITIVE))
        own_variables: Mapping[str, Any] = {}
        if isinstance(embedder := finetune.readout, Embedder):
            prefix = _prefix(embedder, options.get("prompt_name"), is_raw)
            reading = reading._replace(prefix=prefix, texts_are_chats=embedder.texts_are_chats)
            limits.append(embedder.max_tokens)
            own_variables = embedder.chat_variables
            self.shape = _read_shape(embedder, options)
        self._limit = min(filter(None, limits))
        framing = Framing(raw=is_raw, variables=variables, derived_variables=own_variables)
        self._prompter = WholePrompter(finetune.recipe, finetune.language, framing, reading)

    def make(self, given: Any) -> Request:
        finetune = self._finetune
        try:
            prompt = self._prompter.build(given, self._limit)
        except ContextError as error:
            raise ContextError(f"{error} Set truncate to keep its start.", error.field) from error
        token_ids, pooling = self._pooling(prompt)
        check_ids("inputs", token_ids, finetune.adapter.vocabulary)
        task = Task(
            prompt=token_ids,
            adapter=finetune.adapter,
            settings=NO_NEW_TOKENS,
            penalties=NO_PENALTIES,
            tenant=self._tenant,
            party=self._party,
            pooling=pooling,
        )
        plan = ReplyPlan(finetune.language.chat.markers, tools=None, prompt=prompt.text, thought=None)
        return Request(finetune, prompt, task, plan, shape=self.shape)

    def _pooling(self, prompt: Prompt) -> tuple[list[int], Pooling]:
        """With the tokens that it needs."""
        readout = self._finetune.readout
        token_ids = prompt.token_ids
        if isinstance(readout, Classifier):
            return token_ids[: readout.pooled_length(token_ids)], Pooling(("lasttoken",))
        assert readout
        skipped = 0 if readout.pools_prompt or prompt.messages else self._prompter.prefix_tokens()
        return token_ids, Pooling(readout.modes, first_position=min(skipped, len(token_ids) - 1))


def _prefix(embedder: Embedder, name: object, is_raw: bool) -> str:
    if name is None:
        return "" if is_raw else embedder.prompts.get(embedder.default_prompt_name or "", "")
    if not isinstance(name, str) or name not in embedder.prompts:
        known = ", ".join(embedder.prompts) or "none"
        raise RequestError(f"This model has no prompt named {name!a:.60}. It has: {known}.", "prompt_name")
    return embedder.prompts[name]


def _read_shape(embedder: Embedder, options: Mapping[str, Any]) -> VectorShape:
    dimensions = embedder.default_dimensions
    if "dimensions" in options:
        dimensions = read_value("dimensions", options["dimensions"], POSITIVE)
        if dimensions > embedder.dimensions:
            raise RequestError(f"dimensions is {dimensions}, but this model gives {embedder.dimensions}.", "dimensions")
    normalizes = read_switch(options, "normalize")
    return VectorShape(dimensions, embedder.normalizes if normalizes is None else normalizes)
