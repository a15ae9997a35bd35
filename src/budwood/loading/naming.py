"""The names under which a model and its base are served."""

import os
from collections.abc import Callable
from pathlib import Path

from budwood.checkpoints.locate import Source
from budwood.errors import LoadError
from budwood.finetunes.adapters import BASE_NAME, LONGEST_NAME, adapter_in
from budwood.options import LoadOptions


def served_names(main: Source, base: Source, options: LoadOptions, adapter_folder: Path | None) -> tuple[str, str]:
    """The model's, and its base's. Neither takes a name from another adapter."""

    def is_free(name: str, source: Source) -> bool:
        if name == BASE_NAME or (name == base.name and source is not base):
            return source is base
        return name not in options.adapters and adapter_in(adapter_folder, name) in (None, source.folder)

    name = options.served_name
    if name is None:
        name = _short_name(main, lambda one: is_free(one, main)) if options.hide_paths else main.name
    elif not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise LoadError(f"served_name must be 1 to {LONGEST_NAME} printable characters.")
    elif not is_free(name, main):
        raise LoadError(f"served_name is {name!r}, which already names the base or another adapter.")
    if main is base:
        return name, name
    if not options.hide_paths:
        return name, base.name
    return name, _short_name(base, lambda one: one not in (name, main.name) and is_free(one, base))


def _short_name(source: Source, is_free: Callable[[str], bool]) -> str:
    """As few of an absolute path's last parts as tell it from the others."""
    if not os.path.isabs(source.name):
        return source.name
    _root, *parts = Path(source.name).parts
    endings = ("/".join(parts[first:]) for first in reversed(range(len(parts))))
    return next(filter(is_free, endings), source.name)
