"""adapter_config.json, with PEFT's meaning. Every active field is understood or refused."""

import math
import re
from typing import Any

from budwood.checkpoints.kinds import PEFT_TASKS, Kind, stated_kind
from budwood.checkpoints.locate import Source
from budwood.errors import LoadError

_NAMES = (list, str, type(None))
APPLIED: dict[str, tuple[Any, type | tuple[type, ...]]] = {  # default and types
    "base_model_name_or_path": (None, (str, type(None))),
    "revision": (None, (str, type(None))),
    "r": (8, int),
    "lora_alpha": (8, (int, float)),
    "rank_pattern": ({}, dict),
    "alpha_pattern": ({}, dict),
    "use_rslora": (False, bool),
    "use_dora": (False, bool),
    "lora_bias": (False, bool),
    "target_modules": (None, _NAMES),
    "target_parameters": ([], list),
    "exclude_modules": (None, _NAMES),
    "layers_to_transform": (None, (list, int, type(None))),
    "layers_pattern": (None, _NAMES),
    "modules_to_save": ([], list),
    "trainable_token_indices": (None, (list, dict, type(None))),
    "ensure_weight_tying": (False, bool),
    "init_lora_weights": (True, (bool, str)),
}
# These matter only in training, or only through the tensors that they leave.
INERT = {
    "peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "lora_dropout", "bias",
    "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "merge_weights", "eva_config",
    "loftq_config", "corda_config", "astra_config", "lora_ga_config",
}  # fmt: skip
# What trainers note about a run. Each is named, since Unsloth has other fields that say how to read the tensors.
TRAINERS_NOTES = {
    "unsloth_training_method", "unsloth_load_in_4bit", "unsloth_fixed", "unsloth_version",
    "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr",  # ms-swift's
}  # fmt: skip
UNSLOTH_REVISION = "unsloth"  # older versions wrote this for every base, and no repository has it
HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
MERGE = "Merge it into its base with PEFT's merge_and_unload(), and name the merged model."
WAYS_OUT = {
    "alora_invocation_tokens": "An activated LoRA cannot be merged: train a plain LoRA, or run this one with PEFT.",
    "layer_replication": "Merging cannot keep its copied layers apart: run it with PEFT.",
}


class LoraConfig:
    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.stored = stored = source.read_json("adapter_config.json")
        self._refuse_other_kinds(stored)
        self.may_change_head = stated_kind(source) in (Kind.WRITER, None)  # the others' models had none
        self.applied = {
            key: default if stored.get(key) is None else stored[key] for key, (default, _) in APPLIED.items()
        }
        for key, (_, types) in APPLIED.items():
            if not isinstance(self[key], types):
                raise self._bad(key)
        if self["init_lora_weights"] not in HARMLESS_STARTS:
            raise LoadError(
                f"{self.name} has init_lora_weights={self['init_lora_weights']!r}, which changed the base that it was"
                " trained on. Convert it with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...),"
                " or merge it with merge_and_unload()."
            )
        for key, value in stored.items():
            if value and key not in {*APPLIED, *INERT, *TRAINERS_NOTES}:
                raise LoadError(f"{self.name} sets {key}, which budwood does not apply. {WAYS_OUT.get(key, MERGE)}")

    def _refuse_other_kinds(self, stored: dict[str, Any]) -> None:
        kind = str(stored.get("peft_type")).upper()
        if "lora_parameters" in stored or "fine_tune_type" in stored:
            raise LoadError(f"{self.name} is an MLX adapter. Fuse it with mlx_lm.fuse, and name the fused model.")
        if "peft_type" not in stored:
            raise LoadError(f"The adapter_config.json of {self.name} has no peft_type, so PEFT did not write it.")
        if kind != "LORA":
            prompts = any(word in kind for word in ("PROMPT", "PREFIX", "P_TUNING"))
            way_out = "Learned prompts cannot be merged: train a LoRA, or run this one with PEFT." if prompts else MERGE
            raise LoadError(f"{self.name} is a {kind} adapter, and budwood runs LoRA. {way_out}")
        if stored.get("task_type") not in (None, *PEFT_TASKS):
            known = ", ".join(PEFT_TASKS)
            raise LoadError(f"{self.name} has the task_type {stored['task_type']}, and budwood runs {known}.")

    @property
    def content(self) -> list[tuple[str, Any]]:
        """What identifies it, with its tensors. Batch ids hold this, so a field that is not set must not change it.

        The tensors' names and shapes tell `target_parameters`, but not always which of their sides is which.
        """
        changed = {key: value for key, value in self.applied.items() if value != APPLIED[key][0]}
        if changed.pop("target_parameters", None) and self.swaps_sides_of_stacks:
            changed["swaps_sides_of_stacks"] = True
        return sorted(changed.items())

    @property
    def base_name(self) -> str | None:
        return self["base_model_name_or_path"]

    @property
    def base_revision(self) -> str | None:
        return None if self["revision"] == UNSLOTH_REVISION else self["revision"]

    def __getitem__(self, key: str) -> Any:
        return self.applied[key]

    def _bad(self, key: str) -> LoadError:
        return LoadError(f"The adapter_config.json of {self.name} has a bad {key}: {self[key]!r:.80}.")

    def _match(self, key: str, pattern: str, text: str) -> re.Match[str] | None:
        try:
            return re.fullmatch(pattern, text)
        except (re.error, OverflowError) as error:
            raise self._bad(key) from error

    def _names(self, key: str, module: str) -> bool:
        if isinstance(self[key], str):
            return bool(self._match(key, self[key], module))
        return any(f".{module}".endswith(f".{name}") for name in self[key] or ())

    def saves(self, module: str) -> bool:
        """Whether the module is trained whole, as a copy. `module` is a full name, as in all that follows."""
        return any(f".{name}." in f".{module}." for name in self["modules_to_save"])

    def targets(self, module: str, is_inner_linear: bool) -> bool:
        if self._names("exclude_modules", module) or self.saves(module):
            return False
        if self["target_modules"] == "all-linear":
            return is_inner_linear
        if not self._names("target_modules", module):
            return False
        layers = self["layers_to_transform"]
        is_named_exactly = isinstance(self["target_modules"], str) or module in self["target_modules"]
        if layers in (None, []) or is_named_exactly:
            return True
        return self._layer_of(module) in (layers if isinstance(layers, list) else [layers])

    def _layer_of(self, module: str) -> int | None:
        patterns = self["layers_pattern"] or ["[^.]*"]
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if match := self._match("layers_pattern", rf"(?:.*?\.)?{pattern}\.(?P<layer>\d+)\..*", module):
                return int(match["layer"])
        return None

    def targets_parameter(self, parameter: str) -> bool:
        return self._names("target_parameters", parameter)

    @property
    def swaps_sides_of_stacks(self) -> bool:
        """Whether PEFT was older than 0.19, which learnt that a stack of experts is [experts, outputs, inputs]."""
        release = re.match(r"(\d+)\.(\d+)", str(self.stored.get("peft_version")))
        return release is None or (int(release[1]), int(release[2])) < (0, 19)

    def _for_module(self, default: str, patterns: str, module: str) -> float:
        found = (value for key, value in self[patterns].items() if self._match(patterns, rf"(.*\.)?({key})", module))
        value = next(found, self[default])
        if not isinstance(value, int | float) or not abs(value) < 1e30 or (default == "r" and value < 1):
            raise self._bad(default if value is self[default] else patterns)
        return value

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._for_module("r", "rank_pattern", module)
        alpha = self._for_module("lora_alpha", "alpha_pattern", module)
        return int(rank), alpha / (math.sqrt(rank) if self["use_rslora"] else rank)

    def token_indices(self, module: str, is_embedding: bool) -> list[int] | None:
        indices = self["trainable_token_indices"]
        if isinstance(indices, dict):
            indices = next((found for name, found in indices.items() if module.endswith(name)), None)
        elif not is_embedding:
            return None
        if indices is not None and not (isinstance(indices, list) and all(type(i) is int and i >= 0 for i in indices)):
            raise self._bad("trainable_token_indices")
        return indices
