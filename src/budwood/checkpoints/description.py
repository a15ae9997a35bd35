"""A checkpoint's config and tokenizer as transformers understands them.

Importing transformers takes seconds, so it runs once for each content, in a process of its own, and is cached.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from budwood import cache
from budwood.checkpoints.files import OpenFile, find_files
from budwood.checkpoints.locate import Source
from budwood.errors import LoadError, first_line

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
TOKENIZER_FILES = (
    "tokenizer*.json", "*.model", "*.model.v*", "*.spm", "*.tiktoken", "tekken*.json", "vocab*.json", "vocab*.txt",
    "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
CONFIG_FILES = ("config.json", "config.*.json")
LIBRARIES = ("transformers", "tokenizers", "sentencepiece")  # each has a part in the result

Files = Mapping[str, bytes]  # by their path within the folder


class Description(NamedTuple):
    key: str  # empty for an adapter with no tokenizer files
    config: dict[str, Any]  # with every default filled in; an adapter has its base's
    tokenizer: str | None  # in the tokenizers library's format; None where the folder has no vocabulary
    special_tokens: dict[str, str]
    chat_templates: dict[str, str]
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
    key = cache.digest([version(name) for name in LIBRARIES], Path(__file__).read_bytes(), remote_code, hashes)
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
    if not remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]  # halves the time of the import
    from transformers import AutoConfig, AutoTokenizer

    folder = source.folder
    found: dict[str, Any] = {"tokenizer": None, "special_tokens": {}}
    try:
        found["config"] = AutoConfig.from_pretrained(folder, trust_remote_code=remote_code).to_dict()
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise LoadError("it runs its own Python code. If you trust that, pass --trust-remote-code.") from error
        raise
    found["config"].pop("_name_or_path", None)  # the temporary folder
    if any((folder / name).is_file() for name in VOCABULARY_FILES):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=remote_code)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoadError("its tokenizer has no tokenizer.json form.")
        found["tokenizer"], found["special_tokens"] = tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map
        templates = tokenizer.chat_template
    else:
        templates, file = source.read_json("tokenizer_config.json").get("chat_template"), folder / "chat_template.jinja"
        templates = file.read_text("utf-8") if file.is_file() else templates
    templates = templates or source.read_json("chat_template.json").get("chat_template") or {}
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    templates = {"default": templates} if isinstance(templates, str) else templates
    return found | {"chat_templates": {name: text.removeprefix("\ufeff") for name, text in templates.items()}}


if __name__ == "__main__":
    try:
        print(
            "\n" + json.dumps(_ask_transformers(Source("it", Path(sys.argv[1])), "trust" in sys.argv[2:]), default=str)
        )
    except Exception as error:
        sys.exit("\n" + first_line(error))
