"""A checkpoint's config and tokenizer as transformers understands them.

Importing transformers takes seconds, so it runs once for each content, in a process of its own, and is cached.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from budwood import cache
from budwood.checkpoints import tekken
from budwood.checkpoints.files import OpenFile, find_files
from budwood.checkpoints.locate import Source
from budwood.errors import LoadError, first_line

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
TOKENIZER_FILES = (
    "tokenizer*.json", "*.model", "*.model.v*", "*.spm", "*.tiktoken", "tekken*.json", "vocab*.json", "vocab*.txt",
    "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "processor_config.json",
)  # fmt: skip
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")  # where a wrapper may keep its chat template
CONFIG_FILES = ("config.json", "config.*.json")
LIBRARIES = ("transformers", "tokenizers", "sentencepiece")  # each has a part in the result

Files = Mapping[str, bytes]  # by their path within the folder


class Description(NamedTuple):
    key: str  # empty for an adapter with no tokenizer files
    config: dict[str, Any]  # with every default filled in; an adapter has its base's
    tokenizer: str | None  # in the tokenizers library's format; None where the folder has no vocabulary
    special_tokens: dict[str, str]
    chat_templates: dict[str, str]
    response_template: dict[str, Any] | None = None  # how transformers' parser reads a reply
    model_files: Files = MappingProxyType({})  # the config and any trusted code, as they were read


def describe(source: Source, remote_code: bool = False, base: Description | None = None) -> Description:
    """An adapter needs its `base`: the model's config decides how transformers reads a tokenizer's files."""
    files = _read_files(source, TOKENIZER_FILES)
    if base and not files:
        return Description("", base.config, None, {}, {})
    code = _read_files(source, ["*.py"]) if remote_code else {}
    model_files = {**(base.model_files if base else _read_files(source, CONFIG_FILES)), **code}
    files = {**files, **model_files}
    hashes = [(name, hashlib.sha256(files[name]).digest()) for name in sorted(files)]
    own_code = [Path(file).read_bytes() for file in (__file__, tekken.__file__)]
    key = cache.digest([version(name) for name in LIBRARIES], own_code, remote_code, hashes)
    if base and key == base.key:
        return base
    runs_code = remote_code and any(b"auto_map" in files[name] for name in files if name.endswith("config.json"))

    def build() -> bytes:
        return _describe_copy(source, files, runs_code)

    # A checkpoint's code can read any file and import any package, so no key could cover it.
    found = build() if runs_code else cache.blob("descriptions", key, build)
    return Description(key, **json.loads(found), model_files=model_files)


def _read_files(source: Source, patterns: Iterable[str]) -> Files:
    paths = find_files(source.folder, patterns)
    return {str(path.relative_to(source.folder)): OpenFile(path).content() for path in paths}


def _describe_copy(source: Source, files: Files, runs_code: bool) -> bytes:
    """transformers sees a private folder with just these bytes, so the result depends on nothing else."""
    try:
        with tempfile.TemporaryDirectory(prefix="budwood-") as temporary:
            copy = Source(source.name, Path(temporary, "checkpoint"))
            for name, content in files.items():
                (copy.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (copy.folder / name).write_bytes(content)
                if name.endswith("config.json"):
                    copy.read_json(name)
            for path in source.folder.iterdir() if runs_code else ():
                if not (copy.folder / path.name).exists():
                    (copy.folder / path.name).symlink_to(path)
            command = [sys.executable, "-P", "-m", __name__, str(copy.folder), *(["trust"] if runs_code else [])]
            done = subprocess.run(command, capture_output=True, check=False)
    except OSError as error:
        raise LoadError(f"Cannot copy {source.name} to a temporary folder: {error.strerror}. Set TMPDIR.") from error
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines() or ["transformers was killed."]
        raise LoadError(f"Cannot read {source.name}: {lines[-1].replace(str(copy.folder), source.name)}")
    return done.stdout.splitlines()[-1]


def _ask_transformers(source: Source, remote_code: bool) -> dict[str, Any]:
    """The fields of a `Description`."""
    has_tekken = (source.folder / tekken.TEKKEN_FILE).is_file()
    if not remote_code:
        _hide_package("torch")  # halves the time of the import
    if has_tekken or not remote_code:
        _hide_package("mistral_common")  # transformers would prefer its tokenizers, which have no tokenizer.json form
    from transformers import AutoTokenizer

    found: dict[str, Any] = {"config": _full_config(source, remote_code), "tokenizer": None, "special_tokens": {}}
    has_vocabulary = any((source.folder / name).is_file() for name in VOCABULARY_FILES)
    if has_vocabulary or has_tekken:
        settings = {} if has_vocabulary else tekken.prepare_tekken(source)
        tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=remote_code, **settings)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoadError("its tokenizer has no tokenizer.json form.")
        found["tokenizer"] = tokenizer.backend_tokenizer.to_str()
        found["special_tokens"] = tokenizer.special_tokens_map
        templates = tokenizer.chat_template
    elif (source.folder / "chat_template.jinja").is_file():
        templates = (source.folder / "chat_template.jinja").read_text("utf-8")
    else:
        templates = source.read_json("tokenizer_config.json").get("chat_template")
    for file in PROCESSOR_FILES:
        templates = templates or source.read_json(file).get("chat_template")
    return found | {"chat_templates": _by_name(templates or {}), "response_template": _response_template(source)}


def _response_template(source: Source) -> dict[str, Any] | None:
    """None too for one that this release of transformers cannot read. The chat template then tells the format."""
    from transformers.utils.chat_parsing import ResponseParser

    template = source.read_json("tokenizer_config.json").get("response_template")
    with suppress(ValueError):
        ResponseParser(template, prefix="")
        return template
    return None


def _hide_package(name: str) -> None:
    sys.modules[name] = None  # type: ignore[assignment]


def _full_config(source: Source, remote_code: bool) -> dict[str, Any]:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=remote_code).to_dict()
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise LoadError("it runs its own Python code. If you trust that, pass --trust-remote-code.") from error
        raise
    config.pop("_name_or_path", None)  # the temporary folder
    return config


def _by_name(templates: Any) -> dict[str, str]:
    """Files hold one template, a list of named ones, or a mapping."""
    if isinstance(templates, str):
        templates = {"default": templates}
    elif isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    return {name: text.removeprefix("\ufeff") for name, text in templates.items()}


if __name__ == "__main__":
    try:
        fields = _ask_transformers(Source("it", Path(sys.argv[1])), remote_code="trust" in sys.argv[2:])
        print("\n" + json.dumps(fields, default=str))
    except Exception as error:
        sys.exit("\n" + first_line(error))
