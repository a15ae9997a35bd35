"""`load`: from a name to a running model."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from budwood.api.adapters import Adapters
from budwood.api.base import CHECKPOINT_FILES
from budwood.api.devices import find_card
from budwood.api.model import Model
from budwood.api.runners import Hardware, load_base
from budwood.checkpoints.files import unchanged
from budwood.checkpoints.locate import Name, Source, locate
from budwood.checkpoints.peft_config import PEFT_ONLY, LoraConfig
from budwood.checkpoints.quantize import read_quantization
from budwood.errors import LoadError
from budwood.machine import format_size, parse_size, usable_cores
from budwood.recipes.recipe import Recipe, find_recipe, read_recipe, recipe_in
from budwood.safety.checker import Checker
from budwood.safety.selection import Safety

log = logging.getLogger("budwood")

MAX_THREADS = 1024


def load(
    model: Name,
    *,
    quantize: str | None = None,
    base: Name | None = None,
    same_base: Name | Sequence[Name] = (),
    revision: str | None = None,
    recipe: Name | None = None,
    device: str = "auto",
    threads: int | None = None,
    kv_memory: int | str | None = None,
    adapter_dir: Name | None = None,
    adapter_memory: int | str = "2GB",
    safety: str | Checker | Sequence[str | Checker] = (),
    speculate: bool = True,
    trust_remote_code: bool = False,
) -> Model:
    """`model` is a folder or a Hub id: a base, a merged model, or an adapter, whose base is then found."""
    started = time.perf_counter()
    card = find_card(device)
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise LoadError(f"threads must be from 1 to {MAX_THREADS}.")
    if adapter_dir is not None and not os.path.isdir(adapter_dir):
        raise LoadError(f"There is no adapter folder {adapter_dir}.")
    quantize, adapter_bytes = quantize and read_quantization(quantize), parse_size(adapter_memory)
    kv_bytes = None if kv_memory is None else parse_size(kv_memory)
    named_recipe = read_recipe(find_recipe(recipe)) if recipe else None

    source = locate(model, revision, remote_code=trust_remote_code)
    main_recipe = named_recipe or recipe_in(source.folder)
    checks = Safety(safety, main_recipe.safety, partial(load, device=device, threads=threads, safety="none"))
    if base and not source.is_adapter:
        raise LoadError(f"{source.name} is a whole model, not an adapter, so it takes no base.")
    base_source = _find_base(source, base, trust_remote_code) if source.is_adapter else source
    base_recipe = recipe_in(base_source.folder) if source.is_adapter else main_recipe
    hardware = Hardware(card, threads or usable_cores(), kv_bytes)
    quantize = quantize or main_recipe.quantize or "auto"
    same_names = _read_names(same_base)
    if base and (named := LoraConfig(source, PEFT_ONLY).base_name):
        same_names.append(named)
    with ExitStack() as on_failure:
        with unchanged(base_source, CHECKPOINT_FILES):
            loaded = load_base(base_source, base_recipe, quantize, hardware, trust_remote_code, same_names)
            on_failure.callback(loaded.runner.close)
        main = loaded.attach(source.name, source, main_recipe) if source.is_adapter else loaded.finetune
        adapters = Adapters(
            loaded,
            main,
            Path(adapter_dir).resolve() if adapter_dir else None,
            adapter_bytes,
            checks,
            named_recipe or Recipe(),
        )
        on_failure.pop_all()
    on_base = f" on {base_source.name}" * source.is_adapter
    details = f"{loaded.quantize}, {format_size(loaded.nbytes)}, {loaded.device}"
    log.info("Loaded %s%s in %.1f s: %s.", source.name, on_base, time.perf_counter() - started, details)
    return Model(loaded, adapters, speculate)


def load_with(model: Name, options: Mapping[str, Any], adapters: Mapping[str, Name]) -> Model:
    """`load`, and `add_adapter` for each name and path."""
    loaded = load(model, **options)
    for name, path in adapters.items():
        loaded.add_adapter(name, path)
    return loaded


def _read_names(same_base: Name | Sequence[Name]) -> list[str]:
    names = same_base if isinstance(same_base, list | tuple) else [same_base]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise LoadError("same_base takes a model's name, or a list of them.")
    return [str(name) for name in names]


def _find_base(adapter: Source, chosen: Name | None, remote_code: bool) -> Source:
    config = LoraConfig(adapter, PEFT_ONLY)
    named = config.base_name
    if chosen:
        found = locate(chosen, remote_code=remote_code)
    elif not named:
        raise LoadError(f"{adapter.name} does not name its base. Give it with --base.")
    else:
        try:
            found = locate(named, None if os.path.isdir(named) else config.base_revision, remote_code=remote_code)
        except LoadError as error:
            raise LoadError(
                f"Cannot get the base of {adapter.name}. {error} You can give a copy with --base."
            ) from error
    if found.is_adapter:
        raise LoadError(
            f"The base of {adapter.name}, {found.name}, is itself an adapter. Give a whole model with --base."
        )
    return found
