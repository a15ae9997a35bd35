"""A classifier's own head and labels, as transformers and PEFT save them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import numpy as np

from budwood.checkpoints.kinds import SCORE, Kind
from budwood.checkpoints.locate import Source
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.family import short_name
from budwood.errors import LoadError
from budwood.probabilities import sigmoid, softmax
from budwood.recipes.recipe import Recipe
from budwood.recipes.tables import ProblemType

WEIGHT = f"{SCORE}.weight"
SPARE_COPIES = (f"{SCORE}.modules_to_save.weight", f"{SCORE}.original_module.weight")  # that PEFT may save too


@dataclass(frozen=True, eq=False)
class Classifier:
    kind: ClassVar[Kind] = Kind.CLASSIFIER

    weight: np.ndarray  # float32 [labels, hidden]
    labels: tuple[str, ...]
    problem_type: ProblemType | None
    pad_id: int | None  # the last token that is not this one is pooled

    @property
    def content(self) -> tuple[object, ...]:
        """What identifies it, with its checkpoint's tensors. Batch ids hold this."""
        return self.labels, self.problem_type, self.pad_id

    @property
    def dimensions(self) -> int:
        return len(self.labels)

    @property
    def has_named_labels(self) -> bool:
        return self.labels != _numbered(len(self.labels))

    @property
    def chooses_one(self) -> bool:
        return len(self.labels) > 1 and self.problem_type in (None, "single_label_classification")

    @property
    def gives_values(self) -> bool:
        """Whether it was trained on numbers or preferences, and not on labels."""
        return not self.chooses_one and self.problem_type != "multi_label_classification"

    def pooled_length(self, token_ids: list[int]) -> int:
        """Of the tokens up to the one that is pooled."""
        return next((end for end in range(len(token_ids), 0, -1) if token_ids[end - 1] != self.pad_id), 1)

    def logits(self, state: np.ndarray) -> np.ndarray:
        return np.einsum("lh,h->l", self.weight, state)

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """As transformers' pipeline gives them."""
        if self.problem_type == "regression":
            return logits
        return softmax(logits) if self.chooses_one else sigmoid(logits)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))


def read_classifier(
    source: Source, recipe: Recipe, config: Mapping[str, Any], *, hidden: int, pad_id: int | None
) -> Classifier:
    """`config` is the base's. `pad_id` is that of an adapter's own tokenizer, which counts if no config has one."""
    weight = _read_weight(source, hidden)
    configs = [source.read_json("config.json"), config]  # some trainers save one beside an adapter
    configs += [one.get("text_config") or {} for one in configs]

    def first(field: str) -> Any:
        return next((one[field] for one in configs if one.get(field) is not None), None)

    labels = recipe.labels or _stored_labels(first("id2label"), len(weight))
    if len(labels) != len(weight):
        raise LoadError(f"The recipe of {source.name} has {len(labels)} labels, but its head gives {len(weight)}.")
    if len(set(labels)) < len(labels):
        raise LoadError(f"Two labels of {source.name} have the same name. Give them others in its recipe's `labels`.")
    problem_type = recipe.problem_type or first("problem_type")
    if problem_type not in (None, *get_args(ProblemType)):
        raise LoadError(f"{source.name} has the unknown problem_type {problem_type!r:.60}.")
    stated_pad = first("pad_token_id")
    return Classifier(weight, labels, problem_type, pad_id=stated_pad if isinstance(stated_pad, int) else pad_id)


def _read_weight(source: Source, hidden: int) -> np.ndarray:
    tensors = Tensors(source, short_name)
    for name, stored_name in tensors.stored_names.items():
        if name.startswith(f"{SCORE}.") and name not in (WEIGHT, *SPARE_COPIES):
            raise LoadError(f"{source.name} holds {stored_name}, and a classifier's head is only {WEIGHT}.")
    if WEIGHT not in tensors:
        raise LoadError(f"{source.name} is a classifier, but its head, {WEIGHT}, was not saved.")
    labels, *_ = *tensors.shape(WEIGHT), 1
    tensors.expect(WEIGHT, max(1, labels), hidden)
    return tensors.floats(WEIGHT).astype(np.float32)


def _stored_labels(by_number: object, count: int) -> tuple[str, ...]:
    """A base's config has two labels by default, whatever an adapter's head gives."""
    numbers = [str(number) for number in range(count)]
    if isinstance(by_number, dict) and by_number.keys() == set(numbers):
        return tuple(str(by_number[number]) for number in numbers)
    return _numbered(count)
