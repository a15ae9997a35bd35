"""An adapter's tensors, matched to the modules of a base. What does not match is refused.

PEFT names a tensor `MODULE.ROLE`, such as `layers.0.mlp.up_proj.lora_A.weight`.
"""

import re
from dataclasses import dataclass

import numpy as np

from budwood.checkpoints.peft_config import LoraConfig
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.architecture import HEAD, Architecture
from budwood.errors import LoadError

# The roles of the base's own weight, where PEFT saved it from inside one of its wrappers
WRAPPED_WEIGHT_ROLES = ("base_layer.weight", "token_adapter.base_layer.weight", "original_module.weight")
TOKEN_ROWS_ROLE = "token_adapter.trainable_tokens_delta"  # whole rows, despite its name
_ROLE = re.compile(r"\.(lora_.*|(?:(?:token_adapter|base_layer|original_module|modules_to_save)\.)*[^.]*)$")


@dataclass
class Change:
    """To one module, whose weight is [rows, columns]. An embedding counts as a matrix [tokens, hidden]."""

    down: np.ndarray | None = None  # [rank, columns]
    up: np.ndarray | None = None  # [rows, rank], times LoRA's scale
    magnitude: np.ndarray | None = None  # DoRA's: [rows], but [columns] for an embedding
    bias: np.ndarray | None = None  # [rows]; replaces the base's
    added_bias: np.ndarray | None = None  # [rows], times LoRA's scale
    weight: np.ndarray | None = None  # [rows, columns], or [width] for a norm; replaces the base's
    token_ids: np.ndarray | None = None  # [trained tokens]
    token_rows: np.ndarray | None = None  # [trained tokens, hidden]; replace those rows

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in vars(self).values())


class AdapterChanges(dict[str, Change]):
    """By module. `vocabulary` is the adapter's, which may differ from the base's."""

    def __init__(self, tensors: Tensors, config: LoraConfig, architecture: Architecture, base: str) -> None:
        reader = _Reader(tensors, config, architecture, base)
        super().__init__(reader.read_all())
        self.vocabulary = reader.vocabulary
        if reader.unused:
            stored_name = next(iter(reader.unused.values()))
            raise LoadError(f"{config.name} holds {stored_name}, which matches nothing that it targets in {base}.")
        if not self:
            raise LoadError(f"{config.name} holds no tensors for the text model.")
        for module in reader.token_modules:
            if architecture.tied and reader.tied_weight is not None:
                change = self.setdefault(module, Change())
                if change.weight is None:
                    change.weight = reader.tied_weight
            has_weight = module in self and self[module].weight is not None
            if self.vocabulary != architecture.vocabulary and not has_weight:
                raise LoadError(
                    f"{config.name} has {self.vocabulary} tokens and {base} has {architecture.vocabulary},"
                    f" but it holds no weights for {module}."
                )


class _Reader:
    """Takes the tensors that the config promises for each module, and keeps track of those that are left."""

    def __init__(self, tensors: Tensors, config: LoraConfig, architecture: Architecture, base_name: str) -> None:
        self._tensors = tensors
        self._config = config
        self._architecture = architecture
        self._base_name = base_name
        self._embedding = architecture.family.embedding
        self._full_names = self._find_full_names()
        self._changes: dict[str, Change] = {}
        self.token_modules = (self._embedding, HEAD)  # those with a row for each token
        self.vocabulary = self._find_vocabulary()
        self.unused = dict(tensors.stored_names)  # from each short name to the name in the file
        # In a tied model, a weight saved for the embedding or the head, unless as a trained copy, is also the other's.
        self.tied_weight: np.ndarray | None = None

    def _find_full_names(self) -> dict[str, str]:
        """Each module's name in the model that PEFT wrapped, which is what the config's patterns were written for."""
        stored = {short: name.removeprefix("base_model.model.") for short, name in self._tensors.stored_names.items()}
        known = {_ROLE.sub("", short): _ROLE.sub("", full) for short, full in stored.items()}
        # A module with no tensor is taken to lie under the same wrappers as the others. The head lies outside them.
        prefixes = (full.removesuffix(short) for short, full in stored.items() if not short.startswith(HEAD))
        prefix = next(prefixes, "model.")
        known.setdefault(HEAD, HEAD)
        modules = (*self._architecture.embeddings, *self._architecture.projections, *self._architecture.norms)
        return {module: known.get(module, prefix + module) for module in modules}

    def _find_vocabulary(self) -> int:
        """The rows of the first whole embedding or head that was saved, or else the base's."""
        for module in self.token_modules:
            for role in ("weight", *WRAPPED_WEIGHT_ROLES):
                if self._holds(module, role) and (shape := self._tensors.shape(f"{module}.{role}")):
                    return shape[0]
        return self._architecture.vocabulary

    def _holds(self, module: str, role: str) -> bool:
        return f"{module}.{role}" in self._tensors

    def _take(self, module: str, role: str, shape: tuple[int, ...], needed: bool = False) -> np.ndarray | None:
        adapter_name = self._config.name
        if not self._holds(module, role):
            if needed:
                raise LoadError(f"{adapter_name} targets {module} of {self._base_name}, but holds no {role} for it.")
            return None
        name = f"{module}.{role}"
        found_shape = self._tensors.shape(name)
        if found_shape != shape:
            raise LoadError(
                f"{adapter_name} does not fit {self._base_name}: its {name} has the shape {list(found_shape)}, where"
                f" {list(shape)} is needed. It names the base {self._config['base_model_name_or_path']}."
            )
        del self.unused[name]
        return self._tensors.floats(name)

    def _take_first(self, module: str, roles: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray | None:
        """The others are copies of it, and count as used too."""
        found = [self._take(module, role, shape) for role in roles]
        return next((values for values in found if values is not None), None)

    def read_all(self) -> dict[str, Change]:
        """The embedding is read before the head, which may share its trained tokens."""
        for module in self._full_names:
            change = self._read_norm(module) if module in self._architecture.norms else self._read_matrix(module)
            if not change.is_empty:
                self._changes[module] = change
        return self._changes

    def _read_norm(self, module: str) -> Change:
        shape = (self._architecture.norms[module],)
        is_trained_whole = self._config.saves(self._full_names[module])
        change = Change(weight=self._take(module, "weight", shape, needed=is_trained_whole))
        if self._architecture.family.centred_norms:
            change.bias = self._take(module, "bias", shape)
        return change

    def _read_matrix(self, module: str) -> Change:
        """A projection or an embedding."""
        projection = self._architecture.projections.get(module)
        if projection:
            rows, columns = projection.outputs, projection.inputs
        else:
            rows, columns = self._architecture.embeddings[module], self._architecture.hidden
        if module in self.token_modules:
            rows = self.vocabulary
        transposed = projection is not None and projection.transposed
        change = Change(weight=self._read_weight(module, rows, columns, transposed))
        if projection and projection.biased:
            change.bias = self._take_first(module, ("bias", "base_layer.bias"), (rows,))
        if self._has_lora(module):
            self._read_lora(change, module, rows, columns)
        if module in self.token_modules:
            self._read_tokens(change, module)
        return change

    def _read_weight(self, module: str, rows: int, columns: int, transposed: bool) -> np.ndarray | None:
        stored_shape = (columns, rows) if transposed else (rows, columns)
        is_trained_whole = self._config.saves(self._full_names[module])
        wrapped = self._take_first(module, WRAPPED_WEIGHT_ROLES, stored_shape)
        own = self._take(module, "weight", stored_shape, needed=is_trained_whole)
        self._take(module, "modules_to_save.weight", stored_shape)  # a second copy of `own`
        weight = wrapped if own is None else own
        if weight is None:
            return None
        if module in self.token_modules and self.tied_weight is None:
            self.tied_weight = wrapped if is_trained_whole else weight
        return weight.T if transposed else weight

    def _has_lora(self, module: str) -> bool:
        is_stored = self._holds(module, "lora_A.weight")
        if self._config["target_modules"] is None:  # PEFT chose the targets itself
            return is_stored
        if is_stored and module == HEAD and self._config["ensure_weight_tying"]:  # PEFT added the head to them
            return True
        is_inner_linear = module in self._architecture.projections and module != HEAD
        return self._config.targets(self._full_names[module], is_inner_linear)

    def _read_lora(self, change: Change, module: str, rows: int, columns: int) -> None:
        rank, scale = self._config.rank_and_scale(self._full_names[module])
        is_embedding = module in self._architecture.embeddings

        def take(role: str, *shape: int) -> np.ndarray:
            return np.asarray(self._take(module, role, shape, needed=True), np.float32)

        if is_embedding:  # PEFT sees its matrix as [hidden, tokens], so A and B change places
            change.down = take("lora_embedding_B", columns, rank).T
            up = take("lora_embedding_A", rank, rows).T
        else:
            change.down = take("lora_A.weight", rank, columns)
            up = take("lora_B.weight", rows, rank)
        change.up = up * np.float32(scale)
        if self._config["use_dora"]:
            change.magnitude = take("lora_magnitude_vector", columns if is_embedding else rows)
        if self._config["lora_bias"] and not is_embedding:
            change.added_bias = take("lora_B.bias", rows) * np.float32(scale)

    def _trained_token_ids(self, module: str) -> list[int] | None:
        return self._config.token_indices(self._full_names[module], module == self._embedding)

    def _read_tokens(self, change: Change, module: str) -> None:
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
        if follows_embedding and not self._holds(module, TOKEN_ROWS_ROLE):
            embedding = self._changes[self._embedding]
            change.token_ids = embedding.token_ids
            change.token_rows = embedding.token_rows
            return
        if max(ids) >= self.vocabulary:
            raise LoadError(f"{self._config.name} trains token {max(ids)}, but holds {self.vocabulary} tokens.")
        change.token_ids = np.array(ids)
        change.token_rows = self._take(module, TOKEN_ROWS_ROLE, (len(ids), self._architecture.hidden), needed=True)
