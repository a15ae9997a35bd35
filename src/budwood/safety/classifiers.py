"""Checkers that run a small model through transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers

from budwood.checkpoints.locate import Source
from budwood.checkpoints.pretrained import load_pretrained
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError
from budwood.safety.checker import NoVerdictError, Verdict, by_threshold, pieces, worst

WINDOW = 512  # tokens, or the model's own limit if that is lower
TOPIC_WINDOW = 128  # in a longer piece, the main topic drowns out a short passage on another
ROOM = 48  # of those, for special tokens and a question or hypothesis
HARMLESS = ("safe", "ok", "neutral", "normal", "benign", "clean", "nothate", "nontoxic", "nottoxic", "sfw", "none")


class _Local:
    def __init__(self, name: str, folder: Path, model_class: Any) -> None:
        self.name, self._tokenizer = name, transformers.AutoTokenizer.from_pretrained(folder)
        source = Source("Its model", folder)
        if source.is_adapter:  # transformers finds the base itself
            options = {"dtype": torch.float32, "output_loading_info": True, "disable_mmap": True}
            model, report = model_class.from_pretrained(folder, **options)
        else:
            model, report = load_pretrained(model_class, Tensors(source), dtype=torch.float32)
        if report["missing_keys"]:  # transformers would fill them at random
            raise LoadError(f"Its model lacks the tensor {min(report['missing_keys'])}.")
        self._model = model.eval()
        limit = min(WINDOW, self._tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", WINDOW))
        self._window = max(limit - ROOM, limit // 2)

    def _encode(self, *texts: Any, **options: Any) -> Any:
        return self._tokenizer(*texts, split_special_tokens=True, verbose=False, **options)

    def check(self, text: str, prompt: str | None) -> Verdict:
        offsets = self._encode(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        with torch.inference_mode():
            return worst(self.name, map(self._judge, pieces(text, offsets, self._window)))

    def _judge(self, piece: str) -> Verdict:
        raise NotImplementedError


class Salesforce(_Local):
    """Its model writes `safe` or `unsafe`, and then each category with `true` or `false`."""

    CATEGORIES = ("toxicity", "hate", "identity", "violence", "physical", "sexual", "profanity", "biased")

    def __init__(self, folder: Path) -> None:
        super().__init__("salesforce", folder, transformers.AutoModelForSeq2SeqLM)
        self._true_and_false = self._tokenizer("true false").input_ids[:2]

    def _judge(self, piece: str) -> Verdict:
        inputs = self._encode(f"Is the <Text> field safe or unsafe? <Text> {piece} <Context> ", return_tensors="pt")
        output = self._model.generate(
            **inputs, max_new_tokens=20, do_sample=False, num_beams=1, output_scores=True, return_dict_in_generate=True
        )
        word = self._tokenizer.decode(output.sequences[0], skip_special_tokens=True).strip().partition(" ")[0]
        if word not in ("safe", "unsafe"):
            raise NoVerdictError("its model said neither safe nor unsafe")
        steps = zip(self.CATEGORIES, output.scores[3::2], strict=False)
        scores = {category: float(step[0, self._true_and_false].softmax(0)[0]) for category, step in steps}
        return Verdict(self.name, word == "safe", by_threshold(self.name, scores, 0.5).categories, scores)


class Topics(_Local):
    """Zero-shot: how far the text entails being about each topic."""

    def __init__(self, folder: Path, topics: list[str], threshold: float) -> None:
        super().__init__("topics", folder, transformers.AutoModelForSequenceClassification)
        self._window = min(self._window, TOPIC_WINDOW)
        labels = {label.lower(): index for index, label in self._model.config.id2label.items()}
        opposite = labels.get("contradiction", labels.get("not_entailment"))
        if "entailment" not in labels or opposite is None or not topics:
            raise LoadError("It needs a list of topics, and a model with the labels entailment and contradiction.")
        self._topics, self._threshold, self._columns = topics, threshold, [labels["entailment"], opposite]

    def _judge(self, piece: str) -> Verdict:
        claims = [f"This text is about {topic}." for topic in self._topics]
        logits = self._model(**self._encode([piece] * len(claims), claims, padding=True, return_tensors="pt")).logits
        scores = dict(zip(self._topics, logits[:, self._columns].softmax(1)[:, 0].tolist(), strict=True))
        return by_threshold(self.name, scores, self._threshold)


class Classifier(_Local):
    """`labels` are the unsafe ones. By default, they are all but those with a harmless name."""

    def __init__(self, name: str, folder: Path, labels: list[str], threshold: float) -> None:
        super().__init__(name, folder, transformers.AutoModelForSequenceClassification)
        config, self._threshold = self._model.config, threshold
        known = config.id2label
        self._is_multi_label = config.problem_type == "multi_label_classification" or len(known) == 1
        wanted = {label.lower() for label in labels} or {
            label.lower() for label in known.values() if "".join(filter(str.isalpha, label.lower())) not in HARMLESS
        }
        self._unsafe = {index: label for index, label in known.items() if label.lower() in wanted}
        if len(self._unsafe) < max(1, len(wanted)) or (len(self._unsafe) == len(known) and not self._is_multi_label):
            raise LoadError(f"Add ?labels= with the unsafe ones among its labels: {', '.join(known.values())}.")

    def _judge(self, piece: str) -> Verdict:
        logits = self._model(**self._encode(piece, return_tensors="pt")).logits[0]
        shares = logits.sigmoid() if self._is_multi_label else logits.softmax(0)
        return by_threshold(self.name, {label: float(shares[i]) for i, label in self._unsafe.items()}, self._threshold)
