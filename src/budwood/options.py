"""Loading options, declared once for Python, the command line, the environment and a cluster's config file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from budwood.errors import LoadError
from budwood.settings import POSITIVE, SWITCH, Rule

if TYPE_CHECKING:
    from budwood.safety.checker import Checker

Name = str | os.PathLike[str]  # a folder, a file or a Hub id

MAX_THREADS = 1024


class Kind(NamedTuple):
    on_command_line: object  # a type
    in_environment: Rule


TEXT = Kind(str, Rule("text", str))
NAMES = Kind(list[str], Rule("names", str.split))
NUMBER = Kind(int, POSITIVE)
YES_OR_NO = Kind(bool, SWITCH)


class Option(NamedTuple):
    kind: Kind
    meaning: str
    placeholder: str | None = None  # for its value, in --help
    is_for_more_adapters: bool = False  # so commands that run one model lack it


def _option(default: object, option: Option) -> Any:
    return field(default=default, metadata={"option": option})


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    quantize: str | None = _option(None, Option(TEXT, "auto (the default), none, int8, int4, nf4 or fp4.", "KIND"))
    base: Name | None = _option(None, Option(TEXT, "The adapter's base, in place of the one that it names.", "MODEL"))
    same_base: Name | Sequence[Name] = _option(
        (), Option(NAMES, "Adapters that name this base were trained on the one served. Repeatable.", "NAME")
    )
    revision: str | None = _option(None, Option(TEXT, "MODEL's branch, tag or commit on the Hub.", "NAME"))
    recipe: Name | None = _option(
        None, Option(TEXT, "A built-in recipe or a file, in place of MODEL's budwood.toml.", "NAME|FILE")
    )
    device: str = _option("auto", Option(TEXT, "auto (the default), cpu or cuda.", "NAME"))
    threads: int | None = _option(None, Option(NUMBER, "By default, one for each physical core.", "N"))
    kv_memory: int | str | None = _option(None, Option(TEXT, "The most memory for KV, such as 2GB.", "SIZE"))
    safety: "str | Checker | Sequence[str | Checker]" = _option(
        (), Option(NAMES, "A safety checker. Repeatable. `none` turns the recipes' off.", "NAME")
    )
    speculate: bool = _option(
        True, Option(YES_OR_NO, "Guess tokens ahead, which changes only the speed. On by default.")
    )
    draft: Name | None = _option(
        None, Option(TEXT, "A small model with the same tokenizer, to guess with. `none` drops the recipe's.", "MODEL")
    )
    trust_remote_code: bool = _option(False, Option(YES_OR_NO, "Let the model run its own Python code."))
    adapter_dir: Name | None = _option(
        None, Option(TEXT, "Each subfolder is an adapter, loaded on first use.", "DIR", is_for_more_adapters=True)
    )
    adapter_memory: int | str = _option(
        "2GB", Option(TEXT, "The most memory for those. By default 2GB.", "SIZE", is_for_more_adapters=True)
    )

    adapters: Mapping[str, Name] = field(default_factory=dict)  # by name. The command line gives them one by one.

    def __post_init__(self) -> None:
        if not isinstance(self.adapters, Mapping):
            raise LoadError("adapters takes a name for each, with its folder or Hub id.")
        if self.threads is not None and not (isinstance(self.threads, int) and 1 <= self.threads <= MAX_THREADS):
            raise LoadError(f"threads must be from 1 to {MAX_THREADS}.")
        if self.adapter_dir is not None and not os.path.isdir(self.adapter_dir):
            raise LoadError(f"There is no adapter folder {self.adapter_dir}.")
        if not isinstance(self.draft, str | os.PathLike | None):
            raise LoadError("draft takes a folder or a Hub id.")
        if not all(isinstance(name, str | os.PathLike) for name in as_list(self.same_base)):
            raise LoadError("same_base takes a model's name, or a list of them.")


OPTIONS: dict[str, Option] = {one.name: one.metadata["option"] for one in fields(LoadOptions) if one.metadata}


def as_list(one_or_several: object) -> list[object]:
    return list(one_or_several) if isinstance(one_or_several, list | tuple) else [one_or_several]
