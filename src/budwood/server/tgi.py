"""Text Generation Inference's protocol, which is also that of Inference Endpoints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from budwood.api import Completion, Finetune, Model, Piece, Request, Score, Stream
from budwood.endpoints.body import EndpointBody
from budwood.errors import RequestError, UnsafeError
from budwood.server.bodies import validate
from budwood.server.call import NEGLIGIBLE_LOGPROB, Call, Json, array, encode, event
from budwood.server.pooled import PipelineCall
from budwood.settings import GRAMMARS, RULES, read_settings, read_switch, read_value

FINISH_REASONS = {"eos": "eos_token", "stop": "stop_sequence", "length": "length", "time": "length"}
SAMPLING_SETTINGS = ("do_sample", "temperature", "top_k", "top_p", "typical_p", "min_p")
SEARCH_SETTINGS = ("num_beams", "num_return_sequences")
MAX_TOKENIZED = 2**18  # tokens in a reply of /tokenize


class GenerateBody(BaseModel):
    model_config = ConfigDict(extra="allow")
    inputs: Any = Field(None, description="A string, chat messages, the recipe's fields, or a list of inputs.")
    parameters: dict[str, Any] = Field(
        {},
        description="Also adapter_id, details, decoder_input_details, top_n_tokens, return_full_text and grammar.",
    )
    stream: bool = False


class TokenizeBody(BaseModel):
    inputs: str
    parameters: dict[str, Any] | None = None


class GenerateCall(Call):
    """/generate"""

    is_root: ClassVar[bool] = False  # there the reply is an array, and begins with a raw prompt

    def __init__(self, body: Json) -> None:
        self._body = EndpointBody(body)
        parameters = self._body.parameters
        self.adapter = self._body.adapter
        self.has_grammar = any(parameters.get(name) for name in (*GRAMMARS, "grammar"))
        self.fields = self._body.anywhere
        if self.is_root:
            self.is_streamed = bool(read_switch(body, "stream"))
        self._with_prefill = bool(read_switch(parameters, "decoder_input_details"))
        self._with_details = self._with_prefill or bool(read_switch(parameters, "details"))
        self._top_count = read_value("top_n_tokens", parameters.get("top_n_tokens") or 0, RULES["logprobs"])
        self._event_count = 0

    def prepare(self, model: Model, finetune: Finetune, tenant: str) -> list[Request]:
        options = {name: value for name, value in self._body.options(finetune).items() if value is not None}
        options = _tgi_defaults(options, finetune.recipe.generation) | options
        if self._with_details or self.is_streamed:
            options |= {"logprobs": self._top_count, "prompt_logprobs": self._with_prefill}
        requests = self._body.requests(model, finetune, options, tenant)
        has_one_sequence = len(requests) == 1 and requests[0].settings.num_return_sequences == 1
        if self.is_streamed and (self._with_prefill or not has_one_sequence):
            raise RequestError("A stream takes one input and one sequence, and no decoder_input_details.", "stream")
        return requests

    def reply(self, streams: Sequence[Stream], refusals: Mapping[Stream, UnsafeError]) -> Iterator[str]:
        for refusal in refusals.values():
            raise refusal
        items = (
            self._item(stream, stream.completion(sequence))
            for stream in streams
            for sequence in range(stream.request.settings.num_return_sequences)
        )
        if self._body.replies_with_array(streams[0].request, by_default=self.is_root):
            return array(items)
        return map(encode, items)

    def _item(self, stream: Stream, completion: Completion) -> Json:
        item = self._body.reply_item(stream, completion, with_raw_prompt=self.is_root)
        if not self._with_details:
            return item
        request = stream.request
        scores = completion.scores or []
        prompt_scores = stream.prompt_scores
        prefill = [] if prompt_scores is None else _tokens(request, request.prompt.token_ids, [None, *prompt_scores])
        details = _summary(request, completion)
        details |= {"prefill": prefill, "tokens": _tokens(request, completion.token_ids, scores)}
        if self._top_count:
            details["top_tokens"] = [_top_tokens(request, score) for score in scores]
        return item | {"details": details}

    def events(self, stream: Stream, place: int, pieces: list[Piece]) -> Iterator[str]:
        """A token's text is what it made ready, so that the texts add up to the reply."""
        request = stream.request
        for piece in pieces:
            self._event_count += 1
            token = _token(request, piece.token_id or 0, piece.score.logprob if piece.score else 0)
            token |= {"text": piece.text, "special": token["special"] and not piece.text}
            data = {"index": self._event_count, "token": token, "generated_text": None, "details": None}
            if piece.score and piece.score.top:
                data["top_tokens"] = _top_tokens(request, piece.score)
            if piece.ended_by:
                completion = stream.completion(0)
                data["generated_text"] = self._body.reply_text(request, completion)
                if self._with_details:
                    data["details"] = _summary(request, completion) | {"input_length": len(request.prompt.token_ids)}
            yield event(data)


class GenerateStreamCall(GenerateCall):
    is_streamed = True


class RootCall(GenerateCall):
    is_root = True
    always_lists_labels: ClassVar[bool] = True

    def meant_for(self, finetune: Finetune) -> Call:
        return PipelineCall(self._body, finetune, self.always_lists_labels) if finetune.readout else self


class PredictCall(RootCall):
    always_lists_labels = False


def _tgi_defaults(options: Mapping[str, Any], recipe: Mapping[str, Any]) -> Json:
    """TGI reads no generation_config.json: the request decides whether to sample. Here a recipe may, too."""
    asked = read_settings({name: options.get(name) for name in (*SAMPLING_SETTINGS, *SEARCH_SETTINGS)})
    defaults: Json = {name: 1 for name in SEARCH_SETTINGS if name not in recipe}
    if "do_sample" in recipe:
        return defaults
    search = defaults | dict(recipe) | asked
    asks_to_sample = (
        asked.get("temperature", 0) > 0
        or asked.get("top_k", 0) > 0
        or asked.get("top_p", 1) < 1
        or asked.get("typical_p", 1) < 1
        or (search["num_return_sequences"] > 1 and search["num_beams"] == 1)
    )
    if asks_to_sample or recipe.keys().isdisjoint(SAMPLING_SETTINGS):
        defaults["do_sample"] = asks_to_sample
    return defaults


def _token(request: Request, token: int, logprob: float | None) -> Json:
    codec = request.finetune.codec
    return {
        "id": token,
        "text": codec.token_text(token),
        "logprob": None if logprob is None else max(logprob, NEGLIGIBLE_LOGPROB),
        "special": token in codec.controls,
    }


def _tokens(request: Request, ids: Sequence[int], scores: Sequence[Score | None]) -> list[Json]:
    return [_token(request, token, score.logprob if score else None) for token, score in zip(ids, scores, strict=True)]


def _top_tokens(request: Request, score: Score) -> list[Json]:
    return [_token(request, token, logprob) for token, logprob in score.top]


def _summary(request: Request, completion: Completion) -> Json:
    return {
        "finish_reason": FINISH_REASONS[completion.ended_by],
        "generated_tokens": len(completion.token_ids),
        "seed": request.settings.seed,
    }


class TokenizeCall(Call):
    def __init__(self, body: Json) -> None:
        self._body = validate(TokenizeBody, body)
        self.adapter = (self._body.parameters or {}).get("adapter_id")

    def prepare(self, model: Model, finetune: Finetune, tenant: str) -> list[Request]:
        self._tokens = finetune.language.locate_tokens(self._body.inputs, MAX_TOKENIZED)
        return []

    def reply(self, streams: Sequence[Stream], refusals: Mapping[Stream, UnsafeError]) -> Iterator[str]:
        text = self._body.inputs
        places = (row.tolist() for row in self._tokens)
        return array(
            {"id": token, "text": text[start:stop], "start": start, "stop": stop} for token, start, stop in places
        )
