"""The `classifier` safety checker, as an adapter on the served base. It shares the batch, and needs no PyTorch."""

from contextlib import ExitStack

import numpy as np

from budwood.api.pooled_request import PooledRequestMaker
from budwood.api.stream import Stream
from budwood.checkpoints.kinds import Kind
from budwood.engine.loop import Engine
from budwood.finetunes.classifier import Classifier
from budwood.finetunes.finetune import Finetune
from budwood.probabilities import sigmoid, softmax
from budwood.safety.checker import CURRENT_TENANT, WINDOW_TOKENS, Verdict, by_threshold, pieces, unsafe_labels, worst


class ServedChecker:
    def __init__(self, name: str, finetune: Finetune, engine: Engine, *, labels: list[str], threshold: float) -> None:
        """The `finetune` is its own, with no checkers. So replacing a served adapter cannot lift the guard."""
        finetune.require(Kind.CLASSIFIER)
        assert isinstance(finetune.readout, Classifier)
        self.name = name
        self._finetune = finetune
        self._classifier = finetune.readout
        self._engine = engine
        self._threshold = threshold
        self._unsafe = unsafe_labels(self._classifier.labels, labels, is_multi_label=not self._classifier.chooses_one)
        rules = finetune.recipe.prompt
        limit = min(filter(None, (engine.runner.context, rules.max_tokens, rules.max_total_tokens)))
        frame_tokens = len(self._maker().make(self._as_input("a")).prompt.token_ids)
        self._window_tokens = max(1, min(WINDOW_TOKENS, (limit - frame_tokens) // 2))  # a piece may tokenise worse

    def _maker(self) -> PooledRequestMaker:
        return PooledRequestMaker(self._finetune, self._engine.runner.context, {}, CURRENT_TENANT.get())

    def _as_input(self, text: str) -> str | dict[str, str]:
        recipe = self._finetune.recipe
        if recipe.required_fields and not recipe.prompt.string:
            return dict.fromkeys(recipe.required_fields, text)
        return text if recipe.prompt.formats_strings else self._finetune.language.literal.protect(text)

    def check(self, text: str, prompt: str | None) -> Verdict:
        offsets = self._finetune.codec.tokenizer.encode(text, add_special_tokens=False).offsets
        maker = self._maker()
        requests = [maker.make(self._as_input(piece)) for piece in pieces(text, offsets, self._window_tokens)]
        with ExitStack() as stack:
            streams = [stack.enter_context(Stream(self._engine, request, owner=self)) for request in requests]
            return worst(self.name, (self._judge(np.array(stream.classification().logits)) for stream in streams))

    def _judge(self, logits: np.ndarray) -> Verdict:
        shares = softmax(logits) if self._classifier.chooses_one else sigmoid(logits)
        scores = {label: float(shares[place]) for place, label in self._unsafe.items()}
        return by_threshold(self.name, scores, self._threshold)
