"""Classifying and embedding: vLLM's /classify, OpenAI's /v1/embeddings, and the pipelines of Inference Endpoints."""

import base64
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from budwood.api import Finetune, Kind, Model, Request, Stream, is_list_of_inputs, pooled_options
from budwood.endpoints.body import EndpointBody
from budwood.endpoints.pipelines import PipelineBody
from budwood.errors import RequestError, UnsafeError
from budwood.server.bodies import naming_fields, validate
from budwood.server.call import Call, Json, array, encode, new_id
from budwood.server.capacity import MAX_SEQUENCES_A_REQUEST
from budwood.server.dialects import Dialect
from budwood.settings import refuse_unsupported

MAX_INPUTS = 2048  # OpenAI's own limit
AS_MANY_AS_FIT = -1  # for vLLM's truncate_prompt_tokens
NEUTRAL = {
    "stream": False, "truncation_side": "right", "embed_dtype": "float32", "endianness": "native",
    "add_generation_prompt": False, "continue_final_message": False, "chat_template": None,
}  # fmt: skip


class PooledBody(BaseModel):
    model_config = ConfigDict(extra="allow")
    model: str | None = Field(None, description="The adapter. Without it, the served model.")
    input: Any = Field(None, description="A string, token ids, messages or the recipe's fields, or a list of inputs.")
    messages: list[dict[str, Any]] | None = Field(None, description="One chat, in place of input.")
    truncate_prompt_tokens: int | None = Field(
        None, description="Keep so many of the first tokens. -1 keeps all that fit."
    )
    use_activation: bool | None = Field(None, description="False gives logits, or vectors that are not normalised.")


class EmbeddingsBody(PooledBody):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = Field(None, description="One of the model's own prompts, such as query.")


class _PooledCall(Call):
    dialect = Dialect.OPENAI
    kind: ClassVar[Kind]
    id_prefix: ClassVar[str]

    def _read(self, body: PooledBody, given: Json) -> None:
        refuse_unsupported(given, NEUTRAL | {"add_special_tokens": body.messages is None})
        if (body.input is None) == (body.messages is None):
            raise RequestError("Give either input or messages.", "input")
        self.adapter = body.model
        self.fields = given
        self._uses_activation = body.use_activation
        self._truncate = True if body.truncate_prompt_tokens == AS_MANY_AS_FIT else body.truncate_prompt_tokens
        self._field = "messages" if body.input is None else "input"
        self._inputs = given[self._field] if is_list_of_inputs(body.input) else [given[self._field]]

    def _options(self, finetune: Finetune) -> Json:
        options = {name: self.fields.get(name) for name in pooled_options(finetune)}
        return options if self._truncate is None else options | {"truncate": self._truncate}

    def prepare(self, model: Model, finetune: Finetune, tenant: str) -> list[Request]:
        most = MAX_SEQUENCES_A_REQUEST if finetune.guards else MAX_INPUTS  # each check of an input has a thread
        if len(self._inputs) > most:
            raise RequestError(f"input may hold at most {most} inputs.", "input")
        self._name = finetune.name
        with naming_fields({"inputs": self._field, "adapter": "model"}):
            maker = model.pooled_request_maker(self.kind, finetune, self._options(finetune), tenant)
            return [maker.make(given) for given in self._inputs]

    def _item(self, stream: Stream) -> Json:
        raise NotImplementedError

    def reply(self, streams: Sequence[Stream], refusals: Mapping[Stream, UnsafeError]) -> Iterator[str]:
        for refusal in refusals.values():
            raise refusal
        head = {
            "id": f"{self.id_prefix}-{new_id()}",
            "object": "list",
            "created": int(time.time()),
            "model": self._name,
        }
        yield encode(head).removesuffix("}") + ',"data":'
        yield from array({"index": index} | self._item(stream) for index, stream in enumerate(streams))
        tokens = sum(len(stream.request.prompt.token_ids) for stream in streams)
        yield f',"usage":{encode({"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0})}}}'


class ClassifyCall(_PooledCall):
    kind = Kind.CLASSIFIER
    id_prefix = "classify"

    def __init__(self, body: Json) -> None:
        self._read(validate(PooledBody, body), body)

    def _item(self, stream: Stream) -> Json:
        found = stream.classification()
        probs = found.logits if self._uses_activation is False else list(found.scores.values())
        return {"label": found.label, "probs": probs, "num_classes": len(probs), "logits": found.logits}


class EmbeddingsCall(_PooledCall):
    kind = Kind.EMBEDDER
    id_prefix = "embd"

    def __init__(self, body: Json) -> None:
        checked = validate(EmbeddingsBody, body)
        self._read(checked, body)
        self._is_base64 = checked.encoding_format == "base64"

    def _options(self, finetune: Finetune) -> Json:
        options = super()._options(finetune)
        return options if self._uses_activation is None else options | {"normalize": self._uses_activation}

    def _item(self, stream: Stream) -> Json:
        vector = stream.embedding()
        values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._is_base64 else vector.tolist()
        return {"object": "embedding", "embedding": values}


class PipelineCall(Call):
    """What TGI's root routes become for a fine-tune that does not write."""

    def __init__(self, body: EndpointBody, finetune: Finetune, always_lists_labels: bool) -> None:
        self.fields = body.anywhere
        self._body = PipelineBody(body, finetune)
        self._always_lists_labels = always_lists_labels

    def prepare(self, model: Model, finetune: Finetune, tenant: str) -> list[Request]:
        return self._body.requests(model, tenant)

    def reply(self, streams: Sequence[Stream], refusals: Mapping[Stream, UnsafeError]) -> Iterator[str]:
        for refusal in refusals.values():
            raise refusal
        return array(self._body.reply(streams, self._always_lists_labels))
