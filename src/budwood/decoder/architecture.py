"""A config and its family, worked out into the layers and modules of one model."""

import json
from functools import partial
from typing import Any

from budwood import cache
from budwood.backends.operations import Linear, Norm
from budwood.checkpoints.experts import split_stacks
from budwood.checkpoints.kinds import SCORE, Kind, stated_kind
from budwood.checkpoints.locate import Source
from budwood.checkpoints.packing import read_packing
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.families import FAMILIES, WRAPPERS
from budwood.decoder.family import short_name
from budwood.decoder.feed_forwards import feed_forward
from budwood.decoder.fields import Fields
from budwood.decoder.layers import Layer, OwnInput
from budwood.decoder.mixers import Mixers
from budwood.decoder.modules import HEAD, EmbeddingTable, Modules, Projection, VectorSource
from budwood.errors import LoadError, UnsupportedError, first_line

MAX_LAYERS = 1024  # far beyond any real model, so that a damaged config cannot use up the memory

LAYER_EMBEDDING = "embed_tokens_per_layer"
LAYER_PROJECTION = "per_layer_model_projection"
LAYER_PROJECTION_NORM = "per_layer_projection_norm"
MEAN_OF_TWO = 0.5**0.5  # of that embedding and that projection, so that their sum keeps their size


class Architecture:
    def __init__(self, config: dict[str, Any], name: str, has_head: bool = True) -> None:
        """Classifiers and embedding models are saved without the output head."""
        text = config["text_config"] if config.get("model_type") in WRAPPERS else config
        if str(text.get("model_type")) not in FAMILIES:
            raise UnsupportedError(f"the architecture {config.get('model_type')!r}")
        if False in (config.get("is_causal"), text.get("is_causal")):
            raise UnsupportedError("attention that is not causal")
        quantization = config.get("quantization_config") or text.get("quantization_config") or {}
        self.family = FAMILIES[text["model_type"]]
        self.tied = bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings")))
        self.modules = Modules()
        self.config_digest = cache.digest(json.dumps(config, sort_keys=True))
        try:
            self.packing = read_packing(quantization)
            self._work_out(Fields(text, self.family))
        except (KeyError, IndexError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            raise LoadError(f"The config.json of {name} has a missing or bad value: {first_line(error)}.") from error
        self.head = self.modules.whole(HEAD, Projection(self.vocabulary, self.hidden)) if has_head else None

    def open_tensors(self, source: Source) -> Tensors:
        """A checkpoint's or an adapter's, under the names that `modules` has."""
        is_classifier = stated_kind(source) is Kind.CLASSIFIER  # whose own head is no part of the decoder
        idle = (*self.modules.idle, *([SCORE] if is_classifier else []), *([] if self.head else [HEAD]))
        tensors = Tensors(source, partial(self._own_name, idle_prefixes=tuple(f"{module}." for module in idle)))
        for experts in self.modules.expert_sets:
            split_stacks(tensors, experts)
        return tensors

    def _own_name(self, stored: str, idle_prefixes: tuple[str, ...]) -> str | None:
        name = short_name(stored)
        if name is None or name.startswith(idle_prefixes):
            return None
        for spelling, ours in self.family.renames.items():
            name = name.replace(spelling, ours)
        return name

    def _work_out(self, fields: Fields) -> None:
        family = self.family
        if fields.get("use_bidirectional_attention", False) not in (False, "vision"):
            raise UnsupportedError("use_bidirectional_attention")
        if fields.is_on("add_cross_attention"):
            raise UnsupportedError("add_cross_attention")
        self.hidden = fields.hidden
        self.vocabulary = fields.size("vocab_size")
        self.update_factor = fields.number("residual_multiplier", default=1)  # of what is added to the residual stream
        self.logit_factor = 1 / fields.number("logits_scaling", default=1)
        self.logit_cap = fields.number("final_logit_softcapping", default=0)  # 0 for none
        layer_count = fields.size("num_hidden_layers", most=MAX_LAYERS)
        trained_context = fields.size("max_position_embeddings")

        embedding_factor = self.hidden**0.5 if family.scales_embedding else fields.number("embedding_multiplier", 1)
        self.modules.embeddings[family.embedding] = EmbeddingTable(self.vocabulary, self.hidden, embedding_factor)
        if family.positions:
            self.modules.embeddings[family.positions] = EmbeddingTable(trained_context, self.hidden)
        # With a part for each layer, which is added to that layer's own embedding of the token
        self.layer_inputs = (
            self._layer_inputs(fields, layer_count) if fields.get("hidden_size_per_layer_input") else None
        )
        mixers = Mixers(self.modules, trained_context)
        self.layers = [self._layer(index, fields.of_layer(index), mixers) for index in range(layer_count)]
        self.context = mixers.context  # in tokens
        self.final_norm = self.modules.norm(family.final_norm, fields)

    def _layer(self, index: int, fields: Fields, mixers: Mixers) -> Layer:
        family = self.family
        modules = self.modules
        layer = f"{family.layers}.{index}"
        mixer = mixers.of_layer(layer, index, fields)
        dense, routed = feed_forward(modules, layer, index, fields)
        scale = None
        if family.layer_scale:
            tensor = f"{layer}.{family.layer_scale}"
            scale = modules.vector(tensor, VectorSource(tensor, shape=(1,), repeats=self.hidden))
        return Layer(
            mixer_norm=modules.optional_norm(layer, family.mixer_norm, fields),
            mixer=mixer,
            after_mixer_norm=modules.optional_norm(layer, family.after_mixer_norm, fields),
            feed_forward_norm=modules.optional_norm(layer, family.mlp_norm, fields),
            dense=dense,
            routed=routed,
            after_feed_forward_norm=modules.optional_norm(layer, family.after_mlp_norm, fields),
            own_input=self._own_input(layer, fields) if self.layer_inputs else None,
            scale=scale,
        )

    def _layer_inputs(self, fields: Fields, layer_count: int) -> Linear:
        modules = self.modules
        width = fields.size("hidden_size_per_layer_input")
        if fields.size("vocab_size_per_layer_input") < self.vocabulary:
            raise UnsupportedError("embeddings for each layer that lack some tokens")
        modules.embeddings[LAYER_EMBEDDING] = EmbeddingTable(
            rows=fields.size("vocab_size_per_layer_input"), width=layer_count * width, factor=width**0.5 * MEAN_OF_TWO
        )
        norm = VectorSource(f"{LAYER_PROJECTION_NORM}.weight", shape=(width,), factor=MEAN_OF_TWO)
        modules.vector(LAYER_PROJECTION_NORM, norm)
        parts = modules.parts(LAYER_PROJECTION, [width] * layer_count, Projection(0, self.hidden))
        return modules.linear(LAYER_PROJECTION, parts)

    def _own_input(self, layer: str, fields: Fields) -> OwnInput:
        modules = self.modules
        width = fields.size("hidden_size_per_layer_input")
        return OwnInput(
            # Gemma divides the projection by the root of the hidden size first. Only the norm's epsilon notices.
            norm=Norm(LAYER_PROJECTION_NORM, epsilon=fields.epsilon * self.hidden),
            gate=modules.whole(f"{layer}.per_layer_input_gate", Projection(width, self.hidden)),
            activation=fields.activation,
            output=modules.whole(f"{layer}.per_layer_projection", Projection(self.hidden, width)),
            after_norm=modules.norm(f"{layer}.post_per_layer_input_norm", fields),
        )
