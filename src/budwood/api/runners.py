"""Puts a base on a runner: our own decoder where it can, and transformers otherwise."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from budwood.api.base import Base
from budwood.api.devices import CPU_KV_TOKENS, on_card, on_cpu
from budwood.api.finetune import Finetune, read_defaults
from budwood.api.identity import Identity
from budwood.backends.interface import PAGE_TOKENS
from budwood.checkpoints.description import describe
from budwood.checkpoints.locate import Source
from budwood.checkpoints.quantize import QUANTIZATIONS
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.architecture import Architecture
from budwood.decoder.decoder import Decoder
from budwood.decoder.weights import Checkpoint
from budwood.engine.pages import PagedRunner, pages_for
from budwood.errors import BudwoodError, LoadError, UnsupportedError, needs_extra
from budwood.machine import available_memory, format_size
from budwood.recipes.recipe import Recipe
from budwood.text.language import Language

if TYPE_CHECKING:
    from budwood.backends.cuda.card import Card

log = logging.getLogger("budwood")


class Hardware(NamedTuple):
    card: "Card | None"
    threads: int
    kv_bytes: int | None


def load_base(
    source: Source, recipe: Recipe, quantize: str, hardware: Hardware, remote_code: bool, same_base: Sequence[str] = ()
) -> Base:
    """`same_base` are the names that the user has said are this model's."""
    description = describe(source, remote_code)
    if description.tokenizer is None:
        raise LoadError(f"{source.name} has no tokenizer. Save one into it with tokenizer.save_pretrained().")
    config, defaults = description.config, read_defaults(source, description.config)

    def finetune(adapter: Any) -> Finetune:
        return Finetune(source.name, source, adapter, Language.of(description), defaults, recipe)

    try:
        if remote_code and "AutoModelForCausalLM" in (config.get("auto_map") or {}):
            raise UnsupportedError("code of its own")
        checkpoint = Checkpoint(source, Architecture(config, source.name))
        card = hardware.card
        placed = on_card(checkpoint, quantize, card) if card else on_cpu(checkpoint, quantize, hardware.threads)
    except UnsupportedError as lack:
        with needs_extra("torch", f"{source.name} has {lack}, so it runs through transformers. That"):
            from budwood.fallback.model import TorchModel
            from budwood.fallback.runner import TorchRunner
        log.warning("%s has %s, so it runs through transformers, which is the slower path.", source.name, lack)
        tensors = Tensors(source)
        model = TorchModel(tensors, quantize, hardware.card is not None, hardware.threads, remote_code)
        page_bytes, tokens = model.kv_bytes_per_token * PAGE_TOKENS, max(model.context, CPU_KV_TOKENS)
        pages = _page_count(page_bytes, model.context, tokens, available_memory(), hardware.kv_bytes)
        return Base(
            finetune(model.base), TorchRunner(model.context, pages * PAGE_TOKENS), model, model.digest, model.quantize,
            model.device_name, model.nbytes, model.sizes, model.kv_bytes_per_token, False, remote_code,
            Identity(tensors, same_base),
        )  # fmt: skip

    weights, kinds = placed.weights, ("none", checkpoint.stored_kind) if checkpoint.stored_kind else QUANTIZATIONS[1:]
    decoder = Decoder(weights, placed.max_rows)
    page_bytes, context = decoder.program.page_bytes, weights.architecture.context
    try:
        pages = _page_count(page_bytes, context, placed.kv_tokens, placed.free_memory(), hardware.kv_bytes)
        return Base(
            finetune(decoder.base), PagedRunner(decoder, pages), decoder, checkpoint.tensors.digest, weights.quantize,
            weights.backend.name, weights.nbytes, {kind: checkpoint.size(kind) for kind in kinds},
            page_bytes // PAGE_TOKENS, True, remote_code, Identity(checkpoint.tensors, same_base),
        )  # fmt: skip
    except BaseException:
        decoder.program.close()
        raise


def _page_count(page_bytes: int, context: int, wanted_tokens: int, free: int, kv_bytes: int | None) -> int:
    if kv_bytes is None:
        kv_bytes = min(pages_for(wanted_tokens) * page_bytes, max(free // 2, page_bytes))
    elif kv_bytes > free:
        raise BudwoodError(f"The KV memory is {format_size(kv_bytes)}, but {format_size(max(free, 0))} is free.")
    if not (count := kv_bytes // page_bytes):
        raise BudwoodError(f"The KV memory must hold one page, which takes {format_size(page_bytes)}.")
    if count * PAGE_TOKENS < context:
        log.info("The KV memory holds %d tokens, of the model's context of %d.", count * PAGE_TOKENS, context)
    return count
