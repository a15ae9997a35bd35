"""Puts a base on a runner: our own decoder where it can, and transformers otherwise."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from budwood.backends.interface import PAGE_TOKENS, PageKind
from budwood.checkpoints.description import describe
from budwood.checkpoints.kinds import Kind, stated_kind
from budwood.checkpoints.locate import Source
from budwood.checkpoints.quantize import INT4, INT8
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.architecture import Architecture
from budwood.decoder.checkpoint import Checkpoint
from budwood.decoder.decoder import Decoder
from budwood.engine.excerpts import MAX_EXCERPT_TOKENS, Draft
from budwood.engine.memory import pages_for
from budwood.engine.paged_runner import PagedRunner
from budwood.engine.runner import Adapter, Runner
from budwood.errors import BudwoodError, LoadError, UnsupportedError, needs_extra
from budwood.finetunes.base import Base
from budwood.finetunes.finetune import Finetune, read_defaults
from budwood.finetunes.identity import Identity
from budwood.finetunes.readouts import kind_of, read_readout
from budwood.loading.calibration import calibrate
from budwood.loading.devices import CPU_KV_TOKENS, Placement, on_cpu, on_gpu
from budwood.loading.drafts import DraftCheckpoint
from budwood.machine import available_memory, format_size
from budwood.recipes.recipe import Recipe
from budwood.text.language import Language

if TYPE_CHECKING:
    from budwood.backends.cuda.gpu import Gpu

log = logging.getLogger("budwood")

DEFAULT_KV_SHARE = 0.5  # of the free memory, at most
DEFAULT_RECURRENT_STATES = 64  # for 16 streams and their snapshots
MOST_DRAFT_KV_TOKENS = 16 * MAX_EXCERPT_TOKENS  # a draft seldom pays for more streams


class Hardware(NamedTuple):
    gpu: "Gpu | None"
    threads: int
    kv_bytes: int | None  # as the user asked


class _KvNeed(NamedTuple):
    least_bytes: int
    wanted_bytes: int


class _Common(NamedTuple):
    """What a base has on either runner."""

    finetune_of: Callable[[Adapter, int], Finetune]  # takes the width of the states too
    remote_code: bool
    same_names: Sequence[str]


def run_base(
    source: Source,
    *,
    recipe: Recipe,
    quantize: str,
    hardware: Hardware,
    remote_code: bool,
    same_names: Sequence[str],
    draft_source: Source | None,
) -> Base:
    """`same_names` are those that the user has said are this model's."""
    description = describe(source, remote_code)
    if description.tokenizer is None:
        raise LoadError(f"{source.name} has no tokenizer. Save one into it with tokenizer.save_pretrained().")
    defaults = read_defaults(source, description.config)

    language = Language.of(description)
    draft = DraftCheckpoint(draft_source, source.name, language.codec) if draft_source else None

    def finetune_of(adapter: Adapter, hidden: int) -> Finetune:
        readout = read_readout(source, recipe, language, hidden=hidden)
        return Finetune(source.name, source, adapter, language, defaults, recipe, readout=readout)

    common = _Common(finetune_of, remote_code, same_names)
    try:
        placement = _place(source, language, quantize, hardware, remote_code, _has_head(source, recipe))
    except UnsupportedError as lack:
        if (kind := kind_of(source, recipe)) is not Kind.WRITER:
            raise LoadError(f"{source.name} has {lack}, and only the fast path's decoders can {kind.value}.") from lack
        base = _on_transformers(source, str(lack), quantize, hardware, common)
        if draft:
            log.warning("That path has no speculation, so the draft %s is not used.", draft.name)
        return base
    with ExitStack() as on_failure:
        decoder = Decoder(placement.weights, placement.max_rows)
        on_failure.callback(decoder.program.close)
        if draft:
            draft_decoder = draft.place_beside(placement, hardware.gpu)
            on_failure.callback(draft_decoder.program.close)
            kv_bytes, draft_kv_bytes = _share_kv(decoder, draft_decoder, placement, hardware)
            base = _on_decoder(decoder, kv_bytes, common, draft.run(draft_decoder, draft_kv_bytes))
        else:
            need = _kv_need(decoder, placement.kv_tokens)
            kv_bytes = _kv_bytes(need, free_bytes=placement.free_memory(), asked_bytes=hardware.kv_bytes)
            base = _on_decoder(decoder, kv_bytes, common, draft=None)
        on_failure.pop_all()
    return base


def _has_head(source: Source, recipe: Recipe) -> bool:
    """A model that only its recipe makes an embedder keeps any that it has, for adapters that write."""
    if stated_kind(source):
        return False
    classes = source.read_json("config.json").get("architectures")
    is_bare = isinstance(classes, list) and any(re.fullmatch(r"(?!.*(LM|For))\w+Model", str(one)) for one in classes)
    return not (is_bare and recipe.pooling)


def _place(
    source: Source, language: Language, quantize: str, hardware: Hardware, remote_code: bool, has_head: bool
) -> Placement:
    config = language.description.config
    if remote_code and "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise UnsupportedError("code of its own")
    checkpoint = Checkpoint(source, Architecture(config, source.name, has_head))
    if not hardware.gpu or quantize == INT4.name:  # calibration is on the CPU in either case
        quantize = checkpoint.choose(quantize, preferred=(INT8.name, INT4.name))
    if quantize == INT4.name:
        checkpoint.calibrate(calibrate(checkpoint, language, hardware.threads))
    if hardware.gpu:
        return on_gpu(checkpoint, quantize, hardware.gpu)
    return on_cpu(checkpoint, quantize, hardware.threads)


def _kv_need(decoder: Decoder, kv_tokens: int) -> _KvNeed:
    state = decoder.program.state
    wanted_pages = {
        PageKind.FULL: pages_for(kv_tokens),
        PageKind.WINDOW: pages_for(CPU_KV_TOKENS + state.window_tokens),
        PageKind.RECURRENT: DEFAULT_RECURRENT_STATES,
    }
    return _KvNeed(
        least_bytes=sum(state.page_bytes.values()),
        wanted_bytes=sum(wanted_pages[kind] * size for kind, size in state.page_bytes.items()),
    )


def _share_kv(decoder: Decoder, draft: Decoder, placement: Placement, hardware: Hardware) -> tuple[int, int]:
    """The bytes of the model's KV and of its draft's. They share one budget, in proportion to what each wants."""
    own = _kv_need(decoder, placement.kv_tokens)
    drafts = _kv_need(draft, min(placement.kv_tokens // 2, MOST_DRAFT_KV_TOKENS))
    both = _KvNeed(own.least_bytes + drafts.least_bytes, own.wanted_bytes + drafts.wanted_bytes)
    free_bytes = placement.free_memory() - (0 if hardware.gpu else draft.weights.nbytes)  # a CPU's are only mapped
    total_bytes = _kv_bytes(both, free_bytes=free_bytes, asked_bytes=hardware.kv_bytes)
    share = min(drafts.wanted_bytes, total_bytes * drafts.wanted_bytes // both.wanted_bytes)
    draft_bytes = min(max(share, drafts.least_bytes), total_bytes - own.least_bytes)
    return total_bytes - draft_bytes, draft_bytes


def _on_decoder(decoder: Decoder, kv_bytes: int, common: _Common, draft: Draft | None) -> Base:
    weights = decoder.weights
    page_bytes = decoder.program.state.page_bytes
    runner = PagedRunner(decoder, kv_bytes)
    _tell_of_short_context(runner, weights.architecture.context)
    token_page_bytes = sum(size for kind, size in page_bytes.items() if kind is not PageKind.RECURRENT)
    return Base(
        finetune=common.finetune_of(decoder.base, weights.architecture.hidden),
        runner=runner,
        load_adapter=decoder.load_adapter,
        load_blend=decoder.load_blend,
        identity=Identity(weights.checkpoint.tensors, common.same_names),
        digest=weights.checkpoint.tensors.digest,
        quantize=weights.quantize,
        device=weights.backend.name,
        arithmetic=f"{weights.backend.arithmetic} {weights.key}",
        nbytes=weights.nbytes,
        sizes=weights.checkpoint.sizes(),
        kv_bytes_per_token=token_page_bytes // PAGE_TOKENS,
        hidden=weights.architecture.hidden,
        has_head=weights.architecture.head is not None,
        remote_code=common.remote_code,
        draft=draft,
    )


def _on_transformers(source: Source, lack: str, quantize: str, hardware: Hardware, common: _Common) -> Base:
    """`lack` is what the model has that our decoder does not."""
    with needs_extra("torch", f"{source.name} has {lack}, so it runs through transformers. That"):
        from budwood.fallback.model import TorchModel
        from budwood.fallback.runner import TorchRunner
    log.warning("%s has %s, so it runs through transformers, which is the slower path.", source.name, lack)
    tensors = Tensors(source)
    model = TorchModel(tensors, quantize, hardware.gpu is not None, hardware.threads, common.remote_code)
    page_bytes = model.kv_bytes_per_token * PAGE_TOKENS
    wanted_pages = pages_for(max(model.context, CPU_KV_TOKENS) + model.state_tokens)
    need = _KvNeed(least_bytes=page_bytes, wanted_bytes=wanted_pages * page_bytes)
    kv_bytes = _kv_bytes(need, free_bytes=available_memory(), asked_bytes=hardware.kv_bytes)
    runner = TorchRunner(model.context, kv_bytes // page_bytes * PAGE_TOKENS, model.state_tokens)
    _tell_of_short_context(runner, model.context)
    return Base(
        finetune=common.finetune_of(model.base, 0),
        runner=runner,
        load_adapter=model.load_adapter,
        load_blend=model.load_blend,
        identity=Identity(tensors, common.same_names),
        digest=model.digest,
        quantize=model.quantize,
        device=model.device_name,
        arithmetic=model.arithmetic,
        nbytes=model.nbytes,
        sizes=model.sizes,
        kv_bytes_per_token=model.kv_bytes_per_token,
        hidden=None,
        has_head=True,
        remote_code=common.remote_code,
    )


def _kv_bytes(need: _KvNeed, *, free_bytes: int, asked_bytes: int | None) -> int:
    if asked_bytes is None:
        return max(need.least_bytes, min(need.wanted_bytes, int(free_bytes * DEFAULT_KV_SHARE)))
    if asked_bytes > free_bytes:
        free = format_size(max(free_bytes, 0))
        raise BudwoodError(f"The KV memory is {format_size(asked_bytes)}, but {free} is free.")
    if asked_bytes < need.least_bytes:
        raise BudwoodError(f"The KV memory must hold one page, which takes {format_size(need.least_bytes)}.")
    return asked_bytes


def _tell_of_short_context(runner: Runner, model_context: int) -> None:
    if runner.context < model_context:
        log.info("The KV memory holds %d tokens, of the model's context of %d.", runner.context, model_context)
