"""Finds a draft model, checks that it fits the model that it is to guess for, and loads it."""

import logging
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from budwood.backends.interface import PageKind
from budwood.checkpoints.description import describe
from budwood.checkpoints.files import unchanged
from budwood.checkpoints.locate import Source, locate
from budwood.decoder.architecture import Architecture
from budwood.decoder.checkpoint import Checkpoint
from budwood.decoder.decoder import Decoder
from budwood.decoder.weights import Weights
from budwood.engine.excerpts import Draft
from budwood.engine.paged_runner import PagedRunner
from budwood.errors import LoadError, UnsupportedError
from budwood.finetunes.base import CHECKPOINT_FILES
from budwood.loading.devices import Placement, on_gpu
from budwood.machine import format_size
from budwood.options import LoadOptions
from budwood.recipes.recipe import Recipe
from budwood.text.codec import Codec

if TYPE_CHECKING:
    from budwood.backends.cuda.gpu import Gpu

log = logging.getLogger("budwood")

NO_DRAFT = "none"
WITHOUT_IT = "--draft none runs without it."


def choose_draft(options: LoadOptions, recipe: Recipe) -> Source | None:
    name = recipe.draft if options.draft is None else options.draft
    if name is None or str(name).lower() == NO_DRAFT:
        return None
    if not options.speculate:
        log.info("Speculation is off, so the draft %s is not loaded.", name)
        return None
    try:
        source = locate(name)
    except LoadError as error:
        raise LoadError(f"Cannot get the draft. {error} {WITHOUT_IT}") from error
    if source.is_adapter:
        raise LoadError(f"The draft {source.name} is an adapter. Give a whole model: it guesses for every adapter.")
    return source


class DraftCheckpoint:
    """A draft that has the model's tokenizer. Its own code never runs."""

    def __init__(self, source: Source, model_name: str, codec: Codec) -> None:
        self.name = source.name
        self._source = source
        self._description = describe(source)
        definition = self._description.tokenizer
        if definition is None:
            raise LoadError(f"The draft {self.name} has no tokenizer, so it cannot be compared with {model_name}'s.")
        tokenizer = codec.tokenizer
        if definition != codec.definition:
            tokenizer = Tokenizer.from_str(definition)
            if difference := _difference(tokenizer, codec.tokenizer):
                raise LoadError(f"The draft {self.name} has another tokenizer than {model_name}: {difference}.")
        self._shared_tokens = min(codec.size, tokenizer.get_vocab_size())
        self._stand_in = codec.encode(".")[-1]  # any plain token will do, where a control token could end the text

    def place_beside(self, model: Placement, gpu: "Gpu | None") -> Decoder:
        """On a CPU it takes 4 bits, since a quicker pass gains more than a few more right guesses."""
        try:
            with unchanged(self._source, CHECKPOINT_FILES):
                checkpoint = Checkpoint(self._source, Architecture(self._description.config, self.name))
                if gpu:
                    weights = on_gpu(checkpoint, "auto", gpu).weights
                else:
                    quantize = checkpoint.choose("auto", preferred=(), memory=model.free_memory())
                    weights = Weights(checkpoint, quantize, model.weights.backend)
        except UnsupportedError as lack:
            raise LoadError(
                f"The draft {self.name} has {lack}, and a draft needs the fast path. {WITHOUT_IT}"
            ) from lack
        return Decoder(weights, model.max_rows)

    def run(self, decoder: Decoder, kv_bytes: int) -> Draft:
        weights = decoder.weights
        sizes = f"{format_size(weights.nbytes)}, and up to {format_size(kv_bytes)} of the KV memory"
        log.info("The draft is %s: %s, %s.", self.name, weights.quantize, sizes)
        return Draft(
            runner=PagedRunner(decoder, kv_bytes),
            adapter=decoder.base,
            shared_tokens=min(self._shared_tokens, decoder.base.vocabulary),
            stand_in=self._stand_in,
            can_rewind=decoder.program.state.page_bytes.keys() == {PageKind.FULL},
        )


def _difference(draft: Tokenizer, model: Tokenizer) -> str | None:
    """The first in their ordinary tokens. Added ones may differ, as where a fine-tune renamed a reserved token."""
    added = draft.get_added_tokens_decoder().keys() | model.get_added_tokens_decoder().keys()
    for token in range(max(draft.get_vocab_size(), model.get_vocab_size())):
        in_draft = draft.id_to_token(token)
        in_model = model.id_to_token(token)
        if in_draft != in_model and token not in added:
            return f"the id {token} is {_shown(in_draft)} in the draft, and {_shown(in_model)} in the model"
    return None


def _shown(text: str | None) -> str:
    return "no token" if text is None else repr(text)
