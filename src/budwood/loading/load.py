"""`load`: from a name to a running model."""

import logging
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from budwood.api import Model
from budwood.checkpoints.files import unchanged
from budwood.checkpoints.locate import Source, locate
from budwood.checkpoints.peft_config import LoraConfig
from budwood.checkpoints.quantize import read_quantization
from budwood.engine.loop import Engine
from budwood.errors import LoadError
from budwood.finetunes.adapters import Adapters
from budwood.finetunes.base import CHECKPOINT_FILES, Base
from budwood.loading.devices import find_gpu, start_on_either
from budwood.loading.drafts import choose_draft
from budwood.loading.naming import served_names
from budwood.loading.runners import Hardware, run_base
from budwood.loading.served_base import ServedBase
from budwood.machine import format_size, parse_size, usable_cores
from budwood.options import LoadOptions, Name, as_list
from budwood.recipes.recipe import Recipe, find_recipe, read_recipe, recipe_in
from budwood.safety.selection import Safety

log = logging.getLogger("budwood")


def load(model: Name, **options: Any) -> Model:
    """`model` is a folder or a Hub id: a base, a merged model, or an adapter, whose base is then found.

    The options are the fields of `LoadOptions`.
    """
    started = time.perf_counter()
    chosen = LoadOptions(**options)
    # What is quick to check comes before any download.
    hardware = Hardware(
        gpu=find_gpu(chosen.device),
        threads=chosen.threads or usable_cores(),
        kv_bytes=None if chosen.kv_memory is None else parse_size(chosen.kv_memory),
    )
    quantize = read_quantization(chosen.quantize) if chosen.quantize else None
    adapter_bytes = parse_size(chosen.adapter_memory)
    operators_recipe = read_recipe(find_recipe(chosen.recipe)) if chosen.recipe else None

    source = locate(model, chosen.revision, remote_code=chosen.trust_remote_code)
    recipe = operators_recipe or recipe_in(source.folder)
    load_checker = partial(load, device=chosen.device, threads=chosen.threads, safety="none")
    adapter_folder = Path(chosen.adapter_dir).resolve() if chosen.adapter_dir else None
    served = ServedBase(chosen.adapters, adapter_folder)
    safety = Safety(as_list(chosen.safety), recipe.safety, load_checker, served)
    base_source = _find_base(source, chosen)
    name, base_name = served_names(source, base_source, chosen, adapter_folder)
    draft_source = choose_draft(chosen, recipe)

    with ExitStack() as on_failure:
        with unchanged(base_source, CHECKPOINT_FILES):
            run = partial(
                run_base,
                base_source,
                recipe=recipe_in(base_source.folder) if source.is_adapter else recipe,
                quantize=quantize or recipe.quantize or "auto",
                remote_code=chosen.trust_remote_code,
                same_names=_names_of_base(source, chosen),
                draft_source=draft_source,
            )
            base = start_on_either(chosen.device, hardware.gpu, lambda gpu: run(hardware=hardware._replace(gpu=gpu)))
            on_failure.callback(base.close)
        base = replace(base, finetune=replace(base.finetune, name=base_name))
        engine = Engine(base.runner, chosen.speculate, base.draft)
        on_failure.callback(engine.close)
        served.start(base, engine)
        adapters = Adapters(
            base,
            main=base.attach(name, source, recipe) if source.is_adapter else base.finetune,
            folder=adapter_folder,
            memory=adapter_bytes,
            safety=safety,
            operator=operators_recipe or Recipe(),
        )
        loaded = Model(base, adapters, engine, chosen)
        for adapter_name, path in chosen.adapters.items():
            loaded.add_adapter(adapter_name, path)
        on_failure.pop_all()
    _announce(source, base, time.perf_counter() - started)
    return loaded


def _announce(source: Source, base: Base, seconds: float) -> None:
    name = f"{source.name} on {base.finetune.source.name}" if source.is_adapter else source.name
    log.info("Loaded %s in %.1f s: %s, %s, %s.", name, seconds, base.quantize, format_size(base.nbytes), base.device)


def _names_of_base(source: Source, chosen: LoadOptions) -> list[str]:
    """Those that the user has said are the served base's. Giving a base says so of the one that the adapter names."""
    names = [str(name) for name in as_list(chosen.same_base)]
    named = LoraConfig(source).base_name if chosen.base else None
    return [*names, named] if named else names


def _find_base(source: Source, chosen: LoadOptions) -> Source:
    """A whole model is its own."""
    if not source.is_adapter:
        if chosen.base:
            raise LoadError(f"{source.name} is a whole model, not an adapter, so it takes no base.")
        return source
    config = LoraConfig(source)
    if chosen.base:
        found = locate(chosen.base, remote_code=chosen.trust_remote_code)
    elif not config.base_name:
        raise LoadError(f"{source.name} does not name its base. Give it with --base.")
    else:
        revision = None if os.path.isdir(config.base_name) else config.base_revision
        try:
            found = locate(config.base_name, revision, remote_code=chosen.trust_remote_code)
        except LoadError as error:
            message = f"Cannot get the base of {source.name}. {error} You can give a copy with --base."
            raise LoadError(message) from error
    if found.is_adapter:
        message = f"The base of {source.name}, {found.name}, is itself an adapter. Give a whole model with --base."
        raise LoadError(message)
    return found
