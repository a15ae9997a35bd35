"""Text Generation Inference's protocol, which is also that of Inference Endpoints."""

import asyncio
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from budwood import __version__
from budwood.api import Completion, Model, Result, Stream
from budwood.api.endpoint import Call, parameters_of, read_call, reply_text, shape_reply, switch
from budwood.api.finetune import Finetune
from budwood.engine.sampling import Score
from budwood.errors import RequestError
from budwood.server.service import Events, Exchange
from budwood.settings import MAX_SEQUENCES, MAX_STRINGS, RULES, read_value
from budwood.text.codec import Codec

FINISH_REASONS = {"eos": "eos_token", "stop": "stop_sequence", "length": "length", "time": "length"}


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


async def generate(exchange: Exchange, body: dict[str, Any], *, in_array: bool, streams: bool = False) -> Any:
    parameters, service = parameters_of(body), exchange.service
    streams = streams or (in_array and bool(switch(body, "stream")))
    prefill = bool(switch(parameters, "decoder_input_details"))
    details = prefill or bool(switch(parameters, "details"))
    top = read_value("top_n_tokens", parameters.get("top_n_tokens") or 0, RULES["logprobs"])
    scores = {"logprobs": top, "prompt_logprobs": prefill} if details or streams else {}
    finetune = await service.finetune(parameters.get("adapter_id"))
    call = await asyncio.to_thread(read_call, finetune, service.model.context, body, **scores)
    if streams:
        if len(call.requests) > 1 or call.requests[0].task.settings.num_return_sequences > 1 or prefill:
            raise RequestError("A stream takes one input and one sequence, and no decoder_input_details.", "stream")
        return _events(call, exchange.start(call.requests)[0], details)
    results = [await stream.aresult() for stream in exchange.start(call.requests)]
    if finetune.recipe.reply:
        items = shape_reply(call, results)
    else:
        items = [{"generated_text": reply_text(call, r, one, in_array)} for r in results for one in r.sequences]
        items = items if in_array or call.is_list or len(items) > 1 else items[0]
    pairs = [(result, completion) for result in results for completion in result.sequences] if details else []
    for item, pair in zip(items if isinstance(items, list) else [items], pairs, strict=False):
        item["details"] = _details(finetune.language.codec, *pair, top)
    return items


def _token(codec: Codec, token: int, logprob: float | None, text: str | None = None) -> dict[str, Any]:
    special = token in codec.controls
    text = codec.token_text(token) if text is None else text
    return {"id": token, "text": text, "logprob": logprob and max(logprob, -9999.0), "special": special}


def _top_tokens(codec: Codec, score: Score) -> list[dict[str, Any]]:
    return [_token(codec, *alternative) for alternative in score.top]


def _summary(result: Result, completion: Completion) -> dict[str, Any]:
    reason = FINISH_REASONS[completion.ended_by]
    return {"finish_reason": reason, "generated_tokens": len(completion.token_ids), "seed": result.seed}


def _details(codec: Codec, result: Result, completion: Completion, top: int) -> dict[str, Any]:
    def tokens(ids: Sequence[int], scores: Sequence[Score | None]) -> list[dict[str, Any]]:
        return [_token(codec, token, score and score.logprob) for token, score in zip(ids, scores, strict=True)]

    scores = completion.scores or []
    prefill = [] if result.prompt_scores is None else tokens(result.prompt_token_ids, [None, *result.prompt_scores])
    details = _summary(result, completion) | {"prefill": prefill, "tokens": tokens(completion.token_ids, scores)}
    return details | ({"top_tokens": [_top_tokens(codec, score) for score in scores]} if top else {})


async def _events(call: Call, stream: Stream, details: bool) -> Events:
    """A token's text is what it made ready, so that the texts add up to the reply."""
    codec, index = stream.request.finetune.language.codec, 0
    while pieces := await stream.next_pieces():
        events = []
        for piece in pieces:
            index += 1
            token = _token(codec, piece.token_id or 0, piece.score.logprob if piece.score else 0, piece.text)
            token["special"] &= not piece.text
            event = {"index": index, "token": token, "generated_text": None, "details": None}
            if piece.score and piece.score.top:
                event["top_tokens"] = _top_tokens(codec, piece.score)
            if piece.ended_by:
                result = await stream.aresult()
                event["generated_text"] = reply_text(call, result, result)
                if details:
                    event["details"] = _summary(result, result) | {"input_length": len(result.prompt_token_ids)}
            events.append(event)
        yield events


def tokenize(finetune: Finetune, text: str) -> list[dict[str, Any]]:
    encoding = finetune.language.codec.tokenizer.encode_batch([text])[0]
    places = zip(encoding.ids, encoding.offsets, strict=True)
    return [{"id": token, "text": text[start:stop], "start": start, "stop": stop} for token, (start, stop) in places]


def info(model: Model, max_queue: int) -> dict[str, Any]:
    return {
        "model_id": model.name,
        "model_sha": None,
        "model_pipeline_tag": "text-generation",
        "base_model_id": model.base.finetune.name,
        "quantize": model.quantize,
        "device": model.base.device,
        "max_concurrent_requests": max_queue,
        "max_best_of": 1,
        "max_stop_sequences": MAX_STRINGS,
        "max_input_tokens": model.context - 1,
        "max_total_tokens": model.context,
        "max_client_batch_size": MAX_SEQUENCES,
        "validation_workers": 1,
        "router": "budwood",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }
