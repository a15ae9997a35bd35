"""What an adapter holds for each module of a base.

PEFT names a tensor `MODULE.ROLE`, such as `layers.0.mlp.up_proj.lora_A.weight`.
"""

import re
from dataclasses import dataclass
from functools import partial

import numpy as np

from budwood.checkpoints.peft_config import LoraConfig
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.architecture import LAYER_EMBEDDING, Architecture
from budwood.decoder.modules import HEAD
from budwood.errors import LoadError

# The roles of the base's own weight, where PEFT saved it from inside one of its wrappers
WRAPPED_WEIGHT_ROLES = ("base_layer.weight", "token_adapter.base_layer.weight", "original_module.weight")
TOKEN_ROWS_ROLE = "token_adapter.trainable_tokens_delta"  # whole rows, despite its name
_ROLE = re.compile(
    r"\.((?:base_layer\.)*lora_.*|(?:(?:token_adapter|base_layer|original_module|modules_to_save)\.)*[^.]*)$"
)


@dataclass
class Change:
    """To one module, whose weight is [rows, columns]. An embedding counts as a matrix [tokens, hidden]."""

    down: np.ndarray | None = None  # [rank, columns]
    up: np.ndarray | None = None  # [rows, rank], times LoRA's scale
    magnitude: np.ndarray | None = None  # DoRA's: [rows], but [columns] for an embedding
    bias: np.ndarray | None = None  # [rows]; replaces the base's
    added_bias: np.ndarray | None = None  # [rows], times LoRA's scale
    weight: np.ndarray | None = None  # [rows, columns], or as a norm or vector has it; replaces the base's
    token_ids: np.ndarray | None = None  # [trained tokens]
    token_rows: np.ndarray | None = None  # [trained tokens, hidden]; replace those rows

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in vars(self).values())


class ModuleReader:
    """Takes the tensors that the config promises for each module, and keeps track of those that are left."""

    def __init__(self, tensors: Tensors, config: LoraConfig, architecture: Architecture, base_name: str) -> None:
        self.tensors = tensors
        self.config = config
        self._architecture = architecture
        self._modules = architecture.modules
        self._base_name = base_name
        self._embedding = architecture.family.embedding
        self.full_names = self._find_full_names()
        self._changes: dict[str, Change] = {}
        # Those with a row for each token
        heads = [HEAD] if architecture.head and config.may_change_head else []
        self.token_modules = (self._embedding, *heads, *self._modules.embeddings.keys() & {LAYER_EMBEDDING})
        # Whether an expert's modules exist depends on the release of transformers that trained the adapter.
        experts = (module for module, projection in self._modules.projections.items() if projection.role == "expert")
        self._has_modules_for_experts = any(self.holds(module, "lora_A.weight") for module in experts)
        self.vocabulary = self._find_vocabulary()
        self.unused = dict(tensors.stored_names)  # from each short name to the name in the file
        # In a tied model, a weight saved for the embedding or the head, unless as a trained copy, is also the other's.
        self.tied_weight: np.ndarray | None = None

    def _find_full_names(self) -> dict[str, str]:
        """Each module's name in the model that PEFT wrapped, which is what the config's patterns were written for."""
        stored = {short: name.removeprefix("base_model.model.") for short, name in self.tensors.stored_names.items()}
        known = {_ROLE.sub("", short): _ROLE.sub("", full) for short, full in stored.items()}
        # A module with no tensor is taken to lie under the same wrappers as the others. The head lies outside them.
        prefixes = (full.removesuffix(short) for short, full in stored.items() if not short.startswith(HEAD))
        prefix = next(prefixes, "model.")
        known.setdefault(HEAD, HEAD)
        expert_sets = (experts.module for experts in self._modules.expert_sets)
        modules = (*self._modules.embeddings, *self._modules.projections, *self._modules.vectors, *expert_sets)
        return {module: prefix + module for module in modules} | known

    def _find_vocabulary(self) -> int:
        """The rows of the first whole embedding or head that was saved, or else the base's."""
        for module in self.token_modules:
            for role in ("weight", *WRAPPED_WEIGHT_ROLES):
                if self.holds(module, role) and (shape := self.tensors.shape(f"{module}.{role}")):
                    return shape[0]
        return self._architecture.vocabulary

    def holds(self, module: str, role: str) -> bool:
        return f"{module}.{role}" in self.tensors

    def _take(self, module: str, role: str, shape: tuple[int, ...], needed: bool = False) -> np.ndarray | None:
        if needed and not self.holds(module, role):
            raise LoadError(f"{self.config.name} targets {module} of {self._base_name}, but holds no {role} for it.")
        return self._take_tensor(f"{module}.{role}", shape)

    def take_lora(self, module: str, role: str, *shape: int) -> np.ndarray:
        return np.asarray(self._take(module, role, shape, needed=True), np.float32)

    def _take_tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        if name not in self.tensors:
            return None
        adapter_name = self.config.name
        found_shape = self.tensors.shape(name)
        if found_shape != shape:
            raise LoadError(
                f"{adapter_name} does not fit {self._base_name}: its {name} has the shape {list(found_shape)}, where"
                f" {list(shape)} is needed. It names the base {self.config['base_model_name_or_path']}."
            )
        del self.unused[name]
        return self.tensors.floats(name)

    def _take_first(self, module: str, roles: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray | None:
        """The others are copies of it, and count as used too."""
        found = [self._take(module, role, shape) for role in roles]
        return next((values for values in found if values is not None), None)

    def read_all(self) -> dict[str, Change]:
        """Also the empty ones. The embedding is read before the head, which may share its trained tokens."""
        for module in (*self._modules.embeddings, *self._modules.projections):
            if module != HEAD or HEAD in self.token_modules:
                self._changes[module] = self._read_matrix(module)
        for name in self._modules.vectors:
            self._changes[name] = self._read_vector(name)
        return self._changes

    def _read_vector(self, name: str) -> Change:
        source = self._modules.vectors[name]
        if source.weight == f"{name}.weight":
            is_trained_whole = self.config.saves(self.full_names[name])
            weight = self._take(name, "weight", source.shape, needed=is_trained_whole)
        else:
            weight = self._take_tensor(source.weight, source.shape)
        return Change(weight=weight, bias=self._take_tensor(source.bias, source.shape[:1]) if source.bias else None)

    def _read_matrix(self, module: str) -> Change:
        """A projection or an embedding."""
        projection = self._modules.projections.get(module)
        if projection:
            rows, columns = projection.outputs, projection.inputs
        else:
            rows, columns, _ = self._modules.embeddings[module]
        if module in self.token_modules and self.vocabulary != self._architecture.vocabulary:
            rows = self.vocabulary
        transposed = projection is not None and projection.transposed
        change = Change(weight=self._read_weight(module, rows, columns, transposed))
        if projection and projection.biased:
            change.bias = self._take_first(module, ("bias", "base_layer.bias"), (rows,))
        if self._has_lora(module):
            self.read_lora(change, module, rows, columns)
        if module in self.token_modules:
            self._read_tokens(change, module, columns)
        return change

    def _read_weight(self, module: str, rows: int, columns: int, transposed: bool) -> np.ndarray | None:
        stored_shape = (columns, rows) if transposed else (rows, columns)
        is_trained_whole = self._exists(module) and self.config.saves(self.full_names[module])
        wrapped = self._take_first(module, WRAPPED_WEIGHT_ROLES, stored_shape)
        own = self._take(module, "weight", stored_shape, needed=is_trained_whole)
        self._take(module, "modules_to_save.weight", stored_shape)  # a second copy of `own`
        weight = wrapped if own is None else own
        if weight is None:
            return None
        if module in (self._embedding, HEAD) and self.tied_weight is None:
            self.tied_weight = wrapped if is_trained_whole else weight
        return weight.T if transposed else weight

    def _exists(self, module: str) -> bool:
        """Whether the model that PEFT wrapped had it as a module. In some releases, routers and experts are none."""
        projection = self._modules.projections.get(module)
        if projection is None or projection.role == "plain":
            return True
        if projection.role == "expert":
            return self._has_modules_for_experts
        return self.holds(module, "lora_A.weight")

    def _has_lora(self, module: str) -> bool:
        is_stored = self.holds(module, "lora_A.weight")
        if self.config.targets_parameter(f"{self.full_names[module]}.weight"):
            return True
        if self.config["target_modules"] is None:  # PEFT chose the targets itself
            return is_stored
        if is_stored and module == HEAD and self.config["ensure_weight_tying"]:  # PEFT added the head to them
            return True
        is_inner_linear = module in self._modules.projections and module != HEAD
        return self._exists(module) and self.config.targets(self.full_names[module], is_inner_linear)

    def read_lora(self, change: Change, module: str, rows: int, columns: int) -> None:
        target = self.full_names[module]
        if self.config.targets_parameter(f"{target}.weight"):
            target += ".weight"
        rank, scale = self.config.rank_and_scale(target)
        is_embedding = module in self._modules.embeddings
        take = partial(self.take_lora, module)
        if is_embedding:  # PEFT sees its matrix as [hidden, tokens], so A and B change places
            change.down = take("lora_embedding_B", columns, rank).T
            up = take("lora_embedding_A", rank, rows).T
        else:
            change.down = take("lora_A.weight", rank, columns)
            up = take("lora_B.weight", rows, rank)
        change.up = up * np.float32(scale)
        if self.config["use_dora"]:
            change.magnitude = take("lora_magnitude_vector", columns if is_embedding else rows)
        if self.config["lora_bias"] and not is_embedding:
            change.added_bias = take("lora_B.bias", rows) * np.float32(scale)

    def _trained_token_ids(self, module: str) -> list[int] | None:
        return self.config.token_indices(self.full_names[module], module == self._embedding)

    def _read_tokens(self, change: Change, module: str, width: int) -> None:
        """The rows that `trainable_token_indices` names. A tied head that names no others has the embedding's."""
        ids = self._trained_token_ids(module)
        follows_embedding = False
        if module == HEAD and self._architecture.tied:
            embedding_ids = self._trained_token_ids(self._embedding)
            follows_embedding = ids is None or ids == embedding_ids
            if follows_embedding:
                ids = embedding_ids
        if not ids:
            return
        if follows_embedding and not self.holds(module, TOKEN_ROWS_ROLE):
            embedding = self._changes[self._embedding]
            change.token_ids = embedding.token_ids
            change.token_rows = embedding.token_rows
            return
        if max(ids) >= self.vocabulary:
            raise LoadError(f"{self.config.name} trains token {max(ids)}, but holds {self.vocabulary} tokens.")
        change.token_ids = np.array(ids)
        change.token_rows = self._take(module, TOKEN_ROWS_ROLE, (len(ids), width), needed=True)
