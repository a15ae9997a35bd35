"""A checkpoint's config and tokenizer as transformers understands them.

Importing transformers takes seconds, so it runs once for each content, in a process of its own, and is cached.
"""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from budwood import cache
from budwood.checkpoints.locate import Source
from budwood.checkpoints.tensors import file_digest
from budwood.errors import LoadError, first_line

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
DESCRIBED_FILES = (
    *VOCABULARY_FILES, "config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip


class Description(NamedTuple):
    key: str
    config: dict[str, Any]  # with every default filled in; empty for an adapter
    tokenizer: str | None  # in the tokenizers library's format; None where the folder has no vocabulary
    special_tokens: dict[str, str]
    chat_templates: dict[str, str]


def describe(source: Source, remote_code: bool = False) -> Description:
    paths = [path for pattern in DESCRIBED_FILES for path in sorted(source.folder.glob(pattern)) if path.is_file()]
    if not paths:
        return Description("", {}, None, {}, {})

    def build() -> bytes:
        for path in paths:
            if path.name.endswith("config.json"):
                source.read_json(path.name)
        command = [sys.executable, "-P", "-m", __name__, str(source.folder), *["trust"] * remote_code]
        done = subprocess.run(command, capture_output=True, check=False)
        if done.returncode:
            raise LoadError(f"Cannot read {source.name}: {done.stderr.decode(errors='replace').splitlines()[-1]}")
        return done.stdout.splitlines()[-1]

    try:
        files = [(path.name, file_digest(path)) for path in (*paths, Path(__file__))]
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error
    key = cache.digest(version("transformers"), source.is_adapter, remote_code, files)
    return Description(key, **json.loads(cache.blob("descriptions", key, build)))


def _ask_transformers(source: Source, remote_code: bool) -> dict[str, Any]:
    if not remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]  # halves the time of the import
    from transformers import AutoConfig, AutoTokenizer

    folder = source.folder
    found: dict[str, Any] = {"config": {}, "tokenizer": None, "special_tokens": {}}
    if not source.is_adapter:
        try:
            found["config"] = AutoConfig.from_pretrained(folder, trust_remote_code=remote_code).to_dict()
        except ValueError as error:
            if "trust_remote_code" in str(error):
                raise LoadError("it runs its own Python code. If you trust that, pass --trust-remote-code.") from error
            raise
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
