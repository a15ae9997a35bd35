"""One choice of an OpenAI reply. It takes pieces, all at once or as they come, so streamed and whole replies agree."""

import codecs
import secrets
from dataclasses import asdict
from typing import ClassVar

from budwood.api import ArgumentsPart, CallStart, PartMaker, Piece, Score, Stream, TextPart
from budwood.errors import UnsafeError
from budwood.server.call import NEGLIGIBLE_LOGPROB, Json

CALL_ID_LENGTH = 9  # Mistral's templates take no other
MESSAGE_KEYS = {"reasoning": "reasoning_content", "content": "content"}


class Choice:
    kind: ClassVar[str]  # the reply's `object`
    streamed_kind: ClassVar[str]
    id_prefix: ClassVar[str]

    def take(self, pieces: list[Piece]) -> Json:
        raise NotImplementedError

    def refuse(self, refusal: UnsafeError) -> Json:
        verdicts = [asdict(verdict) for verdict in refusal.verdicts]
        return {"logprobs": None, "finish_reason": "content_filter", "verdicts": verdicts}


class TextChoice(Choice):
    kind = streamed_kind = "text_completion"
    id_prefix = "cmpl"

    def __init__(self, stream: Stream, echo: bool) -> None:
        self._stream = stream
        self._codec = stream.request.finetune.codec
        self._owes_prompt = echo
        self._echoed = stream.request.prompt.text if echo else ""
        self._offset = 0  # in characters
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, pieces: list[Piece]) -> Json:
        request = self._stream.request
        text = "".join(piece.text for piece in pieces)
        tokens = [(piece.token_id, piece.score) for piece in pieces if piece.token_id is not None]
        if self._owes_prompt:
            self._owes_prompt = False
            scores = [None, *(self._stream.prompt_scores or ())]
            text = request.prompt.text + text
            tokens = [*zip(request.prompt.token_ids, scores, strict=False), *tokens]
        logprobs = None if request.settings.logprobs is None else self._logprobs(tokens)
        return {"text": text, "logprobs": logprobs, "finish_reason": pieces[-1].finish_reason}

    def refuse(self, refusal: UnsafeError) -> Json:
        return {"text": ""} | super().refuse(refusal)

    def _logprobs(self, tokens: list[tuple[int, Score | None]]) -> Json:
        return {
            "tokens": [self._codec.token_text(token) for token, _ in tokens],
            "token_logprobs": [max(score.logprob, NEGLIGIBLE_LOGPROB) if score else None for _, score in tokens],
            "top_logprobs": [self._top(token, score) if score else None for token, score in tokens],
            "text_offset": [self._advance(token) for token, _ in tokens],
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        top: dict[str, float] = {}
        for other, logprob in sorted([*score.top, (token, score.logprob)], key=lambda pair: -pair[1]):
            top.setdefault(self._codec.token_text(other), max(logprob, NEGLIGIBLE_LOGPROB))  # spellings can repeat
        return top

    def _advance(self, token: int) -> int:
        """Gives where the token starts in the text."""
        start = self._offset
        control = self._codec.controls.get(token, "")
        if start < len(self._echoed):
            is_shown = self._echoed.startswith(control, start)  # the prompt's own are, but not an added BOS
        else:
            is_shown = not self._stream.request.settings.skip_special_tokens
        self._offset += (
            len(control) if control and is_shown else len(self._decoder.decode(self._codec.token_bytes(token)))
        )
        return start


class ChatChoice(Choice):
    kind = "chat.completion"
    streamed_kind = "chat.completion.chunk"
    id_prefix = "chatcmpl"

    def __init__(self, stream: Stream, is_streamed: bool, shows_reasoning: bool) -> None:
        self._request = stream.request
        self._part_maker = PartMaker(stream.request)
        self._is_streamed = is_streamed
        self._key = "delta" if is_streamed else "message"
        self._shows_reasoning = shows_reasoning
        self._has_begun = False
        self._call_count = 0

    def take(self, pieces: list[Piece]) -> Json:
        reason = pieces[-1].finish_reason
        message: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        for part in self._part_maker.parts(pieces):
            if isinstance(part, TextPart) and (part.kind == "content" or self._shows_reasoning):
                key = MESSAGE_KEYS[part.kind]
                message[key] = message.get(key, "") + part.text
            elif isinstance(part, CallStart):
                message.setdefault("tool_calls", []).append(self._new_call(part.name))
            elif isinstance(part, ArgumentsPart):
                more = {"index": self._call_count - 1, "function": {"arguments": ""}}
                message.setdefault("tool_calls", [more])[-1]["function"]["arguments"] += part.text
        if self._call_count and not self._is_streamed:
            message["content"] = message["content"] or None
        return {
            self._key: message,
            "logprobs": None if self._request.settings.logprobs is None else self._logprobs(pieces),
            "finish_reason": "tool_calls" if self._call_count and reason == "stop" else reason,
        }

    def refuse(self, refusal: UnsafeError) -> Json:
        return {self._key: {"role": "assistant", "content": None, "refusal": str(refusal)}} | super().refuse(refusal)

    def _new_call(self, name: str) -> Json:
        function = {"name": name, "arguments": ""}
        described = {"id": secrets.token_hex()[:CALL_ID_LENGTH], "type": "function", "function": function}
        index = self._call_count
        self._call_count += 1
        return described | {"index": index} if self._is_streamed else described

    def _logprobs(self, pieces: list[Piece]) -> Json:
        content = []
        for piece in pieces:
            if piece.token_id is not None and piece.score:
                top = [self._token(other, logprob) for other, logprob in piece.score.top]
                content.append(self._token(piece.token_id, piece.score.logprob) | {"top_logprobs": top})
        return {"content": content}

    def _token(self, token: int, logprob: float) -> Json:
        codec = self._request.finetune.codec
        return {
            "token": codec.token_text(token),
            "bytes": list(codec.token_bytes(token)),
            "logprob": max(logprob, NEGLIGIBLE_LOGPROB),
        }
