"""An adapter's tensors, matched to the modules of a base. What does not match is refused."""

import re
from dataclasses import dataclass

import numpy as np

from budwood.checkpoints.peft_config import LoraConfig
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.architecture import HEAD, Architecture
from budwood.errors import LoadError

WRAPPED = ("base_layer.weight", "token_adapter.base_layer.weight", "original_module.weight")
_ROLE = re.compile(r"\.(lora_.*|(?:(?:token_adapter|base_layer|original_module|modules_to_save)\.)*[^.]*)$")


@dataclass
class Change:
    """To one module. An embedding counts as a matrix [tokens, hidden]."""

    down: np.ndarray | None = None  # [rank, columns]
    up: np.ndarray | None = None  # [rows, rank], times LoRA's scale
    magnitude: np.ndarray | None = None  # DoRA's
    bias: np.ndarray | None = None  # replaces the base's
    added_bias: np.ndarray | None = None
    weight: np.ndarray | None = None  # replaces the base's
    token_ids: np.ndarray | None = None
    token_rows: np.ndarray | None = None  # replace those rows


class Changes(dict[str, Change]):
    """By module. `vocabulary` is the adapter's, which may differ from the base's."""

    def __init__(self, tensors: Tensors, config: LoraConfig, architecture: Architecture, base: str) -> None:
        self._tensors, self._config, self._shapes, self._base = tensors, config, architecture, base
        self._unused, self._embedding = dict(tensors.stored_names), architecture.family.embedding
        self._full_names = self._find_full_names()
        whole = [f"{module}.{role}" for module in (self._embedding, HEAD) for role in ("weight", *WRAPPED)]
        sizes = [tensors.shape(name)[0] for name in whole if name in tensors and tensors.shape(name)]
        self.vocabulary = sizes[0] if sizes else architecture.vocabulary
        self._shared: np.ndarray | None = None
        for module, full_name in self._full_names.items():
            change = self._read(module, full_name)
            if any(value is not None for value in vars(change).values()):
                self[module] = change
        if self._unused:
            unused = next(iter(self._unused.values()))
            raise LoadError(f"{config.name} holds {unused}, which matches nothing that it targets in {base}.")
        if not self:
            raise LoadError(f"{config.name} holds no tensors for the text model.")
        if architecture.tied:
            self._tie()
        for module in (self._embedding, HEAD):
            if self.vocabulary != architecture.vocabulary and self.get(module, Change()).weight is None:
                sizes_differ = f"has {self.vocabulary} tokens and {base} has {architecture.vocabulary}"
                raise LoadError(f"{config.name} {sizes_differ}, but it holds no weights for {module}.")

    def _find_full_names(self) -> dict[str, str]:
        """Each module's name in the model that PEFT wrapped, which is what the config's patterns were written for."""
        stored = {name: full.removeprefix("base_model.model.") for name, full in self._unused.items()}
        prefix = next((full.removesuffix(name) for name, full in stored.items() if not name.startswith(HEAD)), "model.")
        known = {_ROLE.sub("", name): _ROLE.sub("", full) for name, full in stored.items()}
        modules = (*self._shapes.embeddings, *self._shapes.projections, *self._shapes.norms)
        return {module: known.get(module, module if module == HEAD else prefix + module) for module in modules}

    def _take(self, module: str, role: str, *shape: int, needed: bool = False) -> np.ndarray | None:
        name = f"{module}.{role}"
        if name not in self._tensors:
            if needed:
                raise LoadError(f"{self._config.name} targets {module} of {self._base}, but holds no {role} for it.")
            return None
        if (found := self._tensors.shape(name)) != shape:
            raise LoadError(
                f"{self._config.name} does not fit {self._base}: its {name} has the shape {list(found)}, where"
                f" {list(shape)} is needed. It names the base {self._config['base_model_name_or_path']}."
            )
        del self._unused[name]
        return self._tensors.floats(name)

    def _first(self, module: str, roles: tuple[str, ...], *shape: int) -> np.ndarray | None:
        found = [self._take(module, role, *shape) for role in roles]
        return next((values for values in found if values is not None), None)

    def _read(self, module: str, full_name: str) -> Change:
        shapes, config, change = self._shapes, self._config, Change()
        saved, projection = config.saves(full_name), shapes.projections.get(module)
        if module in shapes.norms:
            change.weight = self._take(module, "weight", shapes.norms[module], needed=saved)
            change.bias = self._take(module, "bias", shapes.norms[module]) if shapes.family.centred_norms else None
            return change
        over_tokens = module in (self._embedding, HEAD)
        rows = self.vocabulary if over_tokens else projection.outputs if projection else shapes.embeddings[module]
        columns, transposed = (projection.inputs, projection.transposed) if projection else (shapes.hidden, False)
        shape = (columns, rows) if transposed else (rows, columns)
        wrapped = self._first(module, WRAPPED, *shape)
        own = self._take(module, "weight", *shape, needed=saved)
        self._take(module, "modules_to_save.weight", *shape)  # a second copy of `own`
        if (weight := wrapped if own is None else own) is not None:
            change.weight = weight.T if transposed else weight
            if over_tokens and self._shared is None:
                self._shared = wrapped if saved else weight
        if projection and projection.biased:
            change.bias = self._first(module, ("bias", "base_layer.bias"), rows)
        if self._has_lora(module, full_name):
            self._read_lora(change, module, full_name, rows, columns)
        if over_tokens:
            self._read_tokens(change, module, full_name)
        return change

    def _has_lora(self, module: str, full_name: str) -> bool:
        config, stored = self._config, f"{module}.lora_A.weight" in self._tensors
        if config["target_modules"] is None or (stored and module == HEAD and config["ensure_weight_tying"]):
            return stored  # PEFT chose the targets itself
        return config.targets(full_name, module in self._shapes.projections and module != HEAD)

    def _read_lora(self, change: Change, module: str, full_name: str, rows: int, columns: int) -> None:
        rank, scale = self._config.rank_and_scale(full_name)

        def take(role: str, *shape: int) -> np.ndarray:
            return np.asarray(self._take(module, role, *shape, needed=True), np.float32)

        if is_embedding := module in self._shapes.embeddings:
            change.down, up = take("lora_embedding_B", columns, rank).T, take("lora_embedding_A", rank, rows).T
        else:
            change.down, up = take("lora_A.weight", rank, columns), take("lora_B.weight", rows, rank)
        change.up = up * np.float32(scale)
        if self._config["use_dora"]:
            change.magnitude = take("lora_magnitude_vector", columns if is_embedding else rows)
        if self._config["lora_bias"] and not is_embedding:
            change.added_bias = take("lora_B.bias", rows) * np.float32(scale)

    def _read_tokens(self, change: Change, module: str, full_name: str) -> None:
        role, ids = "token_adapter.trainable_tokens_delta", self._config.token_indices(full_name, module != HEAD)
        tied = self._shapes.tied and module == HEAD
        embedded = self._config.token_indices(self._full_names[self._embedding], True) if tied else None
        if tied and ids in (None, embedded) and (ids := embedded) and f"{module}.{role}" not in self._tensors:
            change.token_ids, change.token_rows = self[self._embedding].token_ids, self[self._embedding].token_rows
        elif ids:
            if max(ids) >= self.vocabulary:
                raise LoadError(f"{self._config.name} trains token {max(ids)}, but holds {self.vocabulary} tokens.")
            change.token_ids = np.array(ids)
            change.token_rows = self._take(module, role, len(ids), self._shapes.hidden, needed=True)

    def _tie(self) -> None:
        """A weight saved for the embedding or the head, unless as a trained copy, is also the other's."""
        for module in (self._embedding, HEAD) if self._shared is not None else ():
            change = self.setdefault(module, Change())
            change.weight = self._shared if change.weight is None else change.weight
