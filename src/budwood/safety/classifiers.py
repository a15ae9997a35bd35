"""Checkers that run a small model through transformers."""

from pathlib import Path

import torch
import transformers

from budwood.checkpoints.locate import Source
from budwood.checkpoints.pretrained import load_pretrained
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError
from budwood.safety.checker import WINDOW_TOKENS, NoVerdictError, Verdict, by_threshold, pieces, unsafe_labels, worst

TOPIC_WINDOW_TOKENS = 128  # in a longer piece, the main topic drowns out a short passage on another
FRAME_TOKENS = 48  # of a window, for special tokens and a question or hypothesis


class _LocalChecker:
    def __init__(self, name: str, folder: Path, model_class: type[transformers.PreTrainedModel]) -> None:
        self.name = name
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        source = Source("Its model", folder)
        if source.is_adapter:  # transformers finds the base itself
            options = {"dtype": torch.float32, "output_loading_info": True, "disable_mmap": True}
            model, report = model_class.from_pretrained(folder, **options)
        else:
            model, report = load_pretrained(model_class, Tensors(source), dtype=torch.float32)
        if report["missing_keys"]:  # transformers would fill them at random
            raise LoadError(f"Its model lacks the tensor {min(report['missing_keys'])}.")
        self._model = model.eval()
        positions = getattr(model.config, "max_position_embeddings", WINDOW_TOKENS)
        limit = min(WINDOW_TOKENS, self._tokenizer.model_max_length, positions)
        self._window_tokens = max(limit - FRAME_TOKENS, limit // 2)

    def _encode(self, *texts: str | list[str], **options: bool | str) -> transformers.BatchEncoding:
        return self._tokenizer(*texts, split_special_tokens=True, verbose=False, **options)

    def check(self, text: str, prompt: str | None) -> Verdict:
        offsets = self._encode(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        with torch.inference_mode():
            return worst(self.name, map(self._judge, pieces(text, offsets, self._window_tokens)))

    def _judge(self, piece: str) -> Verdict:
        raise NotImplementedError


class Salesforce(_LocalChecker):
    """Its model writes `safe` or `unsafe`, and then each category with `true` or `false`."""

    CATEGORIES = ("toxicity", "hate", "identity", "violence", "physical", "sexual", "profanity", "biased")
    ANSWER_TOKENS = 20
    FIRST_FLAG_STEP = 3  # of generation. After it, categories and their flags alternate.
    THRESHOLD = 0.5

    def __init__(self, folder: Path) -> None:
        super().__init__("salesforce", folder, transformers.AutoModelForSeq2SeqLM)
        self._true_and_false = self._tokenizer("true false").input_ids[:2]

    def _judge(self, piece: str) -> Verdict:
        inputs = self._encode(f"Is the <Text> field safe or unsafe? <Text> {piece} <Context> ", return_tensors="pt")
        output = self._model.generate(
            **inputs,
            max_new_tokens=self.ANSWER_TOKENS,
            do_sample=False,
            num_beams=1,
            output_scores=True,
            return_dict_in_generate=True,
        )
        answer = self._tokenizer.decode(output.sequences[0], skip_special_tokens=True)
        word, _, _ = answer.strip().partition(" ")
        if word not in ("safe", "unsafe"):
            raise NoVerdictError("its model said neither safe nor unsafe")
        scores = {}
        for category, logits in zip(self.CATEGORIES, output.scores[self.FIRST_FLAG_STEP :: 2], strict=False):
            chance_of_true, _ = logits[0, self._true_and_false].softmax(0)
            scores[category] = float(chance_of_true)
        flagged = by_threshold(self.name, scores, self.THRESHOLD).categories
        return Verdict(self.name, word == "safe", flagged, scores)


class Topics(_LocalChecker):
    """Zero-shot: how far the text entails being about each topic."""

    def __init__(self, folder: Path, *, topics: list[str], threshold: float) -> None:
        super().__init__("topics", folder, transformers.AutoModelForSequenceClassification)
        self._window_tokens = min(self._window_tokens, TOPIC_WINDOW_TOKENS)
        labels = {label.lower(): index for index, label in self._model.config.id2label.items()}
        opposite = labels.get("contradiction", labels.get("not_entailment"))
        if "entailment" not in labels or opposite is None or not topics:
            raise LoadError("It needs a list of topics, and a model with the labels entailment and contradiction.")
        self._topics = topics
        self._threshold = threshold
        self._yes_and_no = [labels["entailment"], opposite]

    def _judge(self, piece: str) -> Verdict:
        claims = [f"This text is about {topic}." for topic in self._topics]
        inputs = self._encode([piece] * len(claims), claims, padding=True, return_tensors="pt")
        chances_of_yes, _ = self._model(**inputs).logits[:, self._yes_and_no].softmax(1).T
        scores = dict(zip(self._topics, chances_of_yes.tolist(), strict=True))
        return by_threshold(self.name, scores, self._threshold)


class Classifier(_LocalChecker):
    def __init__(self, name: str, folder: Path, *, labels: list[str], threshold: float) -> None:
        super().__init__(name, folder, transformers.AutoModelForSequenceClassification)
        self._threshold = threshold
        config = self._model.config
        known = config.id2label
        self._is_multi_label = config.problem_type == "multi_label_classification" or len(known) == 1
        self._unsafe = unsafe_labels([known[place] for place in sorted(known)], labels, self._is_multi_label)

    def _judge(self, piece: str) -> Verdict:
        logits = self._model(**self._encode(piece, return_tensors="pt")).logits[0]
        shares = logits.sigmoid() if self._is_multi_label else logits.softmax(0)
        scores = {label: float(shares[index]) for index, label in self._unsafe.items()}
        return by_threshold(self.name, scores, self._threshold)
