"""How a model's states become an embedding, as a folder of sentence-transformers or a recipe declares it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, get_args

import numpy as np

from budwood.checkpoints.kinds import Kind
from budwood.checkpoints.locate import MODULES_FILE, Source
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError, first_line
from budwood.recipes.tables import PoolingMode

OLD_MODE_SWITCHES = {  # in the order of their results
    "pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max", "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}  # fmt: skip
SENTENCE = "sentence_embedding"  # the feature that the later modules work on
NOT_APPLIED = {  # fields of the modules' configs, each with the values at which it does nothing
    "do_lower_case": (False,), "transformer_task": ("feature-extraction",), "query_length": (), "document_length": (),
    "query_expansion": (), "use_residual": (False,), "module_input_name": (SENTENCE,),
    "module_output_name": (SENTENCE, "token_embeddings"),
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs"), ({},)),
    **dict.fromkeys(("tokenizer_args", "processor_kwargs"), ({},)),
}  # fmt: skip
LEAST_LENGTH = 1e-12  # of a vector that is normalised
UNLIMITED_TOKENS = 2**31


class Dense(NamedTuple):
    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray | float
    has_tanh: bool
    digest: str


@dataclass(frozen=True, eq=False)
class Embedder:
    kind: ClassVar[Kind] = Kind.EMBEDDER

    modes: tuple[str, ...]
    dimensions: int  # of what it gives
    normalizes: bool = False
    pools_prompt: bool = True
    layers: tuple[Dense, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    default_dimensions: int | None = None
    max_tokens: int = UNLIMITED_TOKENS
    texts_are_chats: bool = False
    chat_variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def content(self) -> tuple[object, ...]:
        """What identifies it. Batch ids hold this."""
        pooling = self.modes, self.normalizes, self.pools_prompt, [(one.digest, one.has_tanh) for one in self.layers]
        prompts = sorted(self.prompts.items()), self.default_prompt_name, self.texts_are_chats, self.chat_variables
        return *pooling, *prompts, self.default_dimensions, self.max_tokens

    def embedding(self, pooled: np.ndarray, dimensions: int | None, normalizes: bool) -> np.ndarray:
        """A vector that is cut short is normalised after that, as OpenAI's are."""
        vector = pooled
        for layer in self.layers:
            vector = np.einsum("oi,i->o", layer.weight, vector) + layer.bias
            vector = np.tanh(vector) if layer.has_tanh else vector
        vector = vector[:dimensions]
        if normalizes:
            vector = vector / max(np.sqrt(np.square(vector).sum()), LEAST_LENGTH)
        return vector.astype(np.float32)


def read_embedder(source: Source, hidden: int) -> Embedder | None:
    """None unless it is a folder of sentence-transformers."""
    if not (source.folder / MODULES_FILE).is_file():
        return None
    try:
        modules = json.loads((source.folder / MODULES_FILE).read_bytes())
        return _with_text_rules(_read_modules(source, modules, hidden), source)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = first_line(error)
        raise LoadError(f"The sentence-transformers files of {source.name} have a bad value: {cause}.") from error


def _read_modules(source: Source, modules: list[dict[str, Any]], hidden: int) -> Embedder:
    prefix = "sentence_transformers."
    kinds = [one["type"].rpartition(".")[2] if one["type"].startswith(prefix) else one["type"] for one in modules]
    normalizes = kinds[-1:] == ["Normalize"]
    dense_count = kinds.count("Dense")
    if kinds != ["Transformer", "Pooling", *["Dense"] * dense_count, *(["Normalize"] if normalizes else [])]:
        raise LoadError(
            f"{source.name} has the modules {', '.join(kinds)}. budwood runs Transformer, Pooling, any Dense ones, and"
            " Normalize, in that order."
        )
    pooling, *denses = (Source(source.name, source.folder / Path(one["path"]).name) for one in modules[1:])
    config = _applied_config(pooling, "config.json")
    if not config:
        raise LoadError(f"{source.name} lacks {pooling.folder.name}/config.json, which says how it pools.")
    modes = config.get("pooling_mode") or [mode for switch, mode in OLD_MODE_SWITCHES.items() if config.get(switch)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
    if not set(modes) <= set(get_args(PoolingMode)):
        raise LoadError(f"{source.name} has the unknown pooling_mode {modes!r:.60}.")

    width = len(modes) * hidden
    layers = []
    for dense in denses[:dense_count]:
        layers.append(_read_dense(dense, width))
        width = len(layers[-1].weight)
    return Embedder(modes, width, normalizes, bool(config.get("include_prompt", True)), tuple(layers))


def _applied_config(source: Source, file: str) -> dict[str, Any]:
    config = source.read_json(file)
    for name, neutral_values in NOT_APPLIED.items():
        if config.get(name) not in (None, *neutral_values):
            raise LoadError(f"{source.name} sets sentence-transformers' {name}, which budwood does not apply.")
    return config


def _read_dense(source: Source, inputs: int) -> Dense:
    config = _applied_config(source, "config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise LoadError(f"{source.name} has a Dense module with {activation}, and budwood applies Tanh or Identity.")
    tensors = Tensors(source)
    outputs = config["out_features"]
    tensors.expect("linear.weight", outputs, inputs)
    bias: np.ndarray | float = 0.0
    if config.get("bias", True):
        tensors.expect("linear.bias", outputs)
        bias = tensors.floats("linear.bias").astype(np.float32)
    return Dense(tensors.floats("linear.weight").astype(np.float32), bias, activation == "Tanh", tensors.digest)


def _with_text_rules(embedder: Embedder, source: Source) -> Embedder:
    transformer = _applied_config(source, "sentence_bert_config.json")
    model = source.read_json("config_sentence_transformers.json")
    processing = dict(transformer.get("processing_kwargs") or {})
    chat_variables = dict(processing.pop("chat_template", {}))
    if processing:
        raise LoadError(f"{source.name} sets processing_kwargs for {min(processing)}, which budwood does not apply.")
    prompts = {name: str(text or "") for name, text in (model.get("prompts") or {}).items()}
    default_name = model.get("default_prompt_name")
    if default_name not in (None, *prompts):
        raise LoadError(f"{source.name} has the default prompt {default_name!r:.60}, which is not among its prompts.")
    max_tokens = transformer.get("max_seq_length") or source.read_json("tokenizer_config.json").get("model_max_length")
    return replace(
        embedder,
        prompts=prompts,
        default_prompt_name=default_name,
        default_dimensions=model.get("truncate_dim") and max(1, int(model["truncate_dim"])),
        max_tokens=max(1, min(int(max_tokens or UNLIMITED_TOKENS), UNLIMITED_TOKENS)),
        texts_are_chats="message" in (transformer.get("modality_config") or ()),
        chat_variables=chat_variables,
    )
