"""Loading and serving options, declared once for Python, the command line, the environment and config files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from budwood.errors import LoadError
from budwood.settings import MAX_QUEUE, PORT, POSITIVE, SWITCH, Rule, read_value

if TYPE_CHECKING:
    from budwood.safety.checker import Checker

Name = str | os.PathLike[str]  # a folder, a file or a Hub id

MAX_THREADS = 1024
LOG_FORMATS = ("text", "json")


class Kind(NamedTuple):
    on_command_line: object  # a type
    in_environment: Rule


TEXT = Kind(str, Rule("text", str))
NAMES = Kind(list[str], Rule("names", str.split))
NUMBER = Kind(int, POSITIVE)
PORT_NUMBER = Kind(int, PORT)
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

    served_name: str | None = _option(
        None, Option(TEXT, "MODEL's name in replies. Its own still selects it.", "NAME", is_for_more_adapters=True)
    )
    hide_paths: bool = False  # a model or base that is an absolute path goes by its last part, as on a server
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


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    host: str = _option("127.0.0.1", Option(TEXT, "The address to listen on. By default 127.0.0.1.", "ADDRESS"))
    port: int = _option(8080, Option(PORT_NUMBER, "By default 8080. 0 takes a free one.", "N"))
    api_key: Sequence[str] = _option(
        (), Option(NAMES, "Clients must send this key. Repeat it to give each tenant its own.", "KEY")
    )
    admin_key: str | None = _option(None, Option(TEXT, "Lets its holder load and unload adapters.", "KEY"))
    no_auth: bool = _option(False, Option(YES_OR_NO, "Listen beyond loopback with no key."))
    allow_origin: Sequence[str] = _option((), Option(NAMES, "Let this site's pages call. Repeatable.", "URL"))
    max_queue: int = _option(
        MAX_QUEUE, Option(NUMBER, f"Sequences in flight before a 429. By default {MAX_QUEUE}.", "N")
    )
    log_format: str = _option("text", Option(TEXT, "text (the default) or json.", "NAME"))
    playground: bool = _option(False, Option(YES_OR_NO, "Also serve the playground, at /playground."))
    replicas: int | None = _option(None, Option(NUMBER, "Run this many copies, on Ray.", "N"))
    ray_address: str | None = _option(None, Option(TEXT, "Run them on this Ray cluster.", "HOST:PORT"))

    def __post_init__(self) -> None:
        for name, option in SERVE_OPTIONS.items():
            if option.kind.on_command_line is int and getattr(self, name) is not None:
                read_value(name, getattr(self, name), option.kind.in_environment)
        if self.log_format not in LOG_FORMATS:
            raise LoadError(f"log_format must be {' or '.join(LOG_FORMATS)}, not {self.log_format!r:.40}.")


def _declared(options: type) -> dict[str, Option]:
    return {one.name: one.metadata["option"] for one in fields(options) if one.metadata}


OPTIONS = _declared(LoadOptions)
SERVE_OPTIONS = _declared(ServeOptions)


def as_list(one_or_several: object) -> list[object]:
    return list(one_or_several) if isinstance(one_or_several, list | tuple) else [one_or_several]
