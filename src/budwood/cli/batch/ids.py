"""The id on each line of a batch's output: a hash of all that the line's text depends on.

Users keep these files, so unchanged input must give the same id in every release. That is why an id is made of files'
content, and not of what budwood or a library makes of them. To change what goes into one, add a format version.
"""

import hashlib
import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from budwood.api import Finetune, Model
from budwood.checkpoints.files import OpenFile, find_files
from budwood.checkpoints.locate import Source
from budwood.cli.batch.lines import FORMAT_VERSION
from budwood.data.reader import Reader
from budwood.data.rows import Row
from budwood.errors import LoadError

ID_LENGTH = 16  # hexadecimal digits
# These count by their values, however they are laid out.
SETTINGS_FILES = (
    "config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.json",
)  # fmt: skip
# These count by their bytes.
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "chat_template.jinja",
    "additional_chat_templates/*.jinja", "tekken.json", "processor_config.json",
)  # fmt: skip


class RowIds:
    def __init__(self, model: Model, options: Mapping[str, Any], checkers: Sequence[str], reader: Reader) -> None:
        self._model = model
        self._reading = (sorted(reader.columns.items()), reader.system)
        self.fits_old_versions = not reader.columns and reader.system is None  # those had neither option
        base, main = model.base, model.adapters.main
        sorted_options = sorted(options.items())
        self._job_digest = _digest(
            base.digest,
            _files_digest(base.finetune.source, with_code=base.remote_code),
            model.quantize,
            main.recipe.source,  # its safety checkers guard every adapter
            sorted(checkers),
            sorted_options,
        )
        self._version_1_job_digest = _version_1_digest(
            base.digest, main.adapter.digest, model.quantize, main.recipe.source, sorted_options
        )
        self._digest_of_loaded: weakref.WeakKeyDictionary[Finetune, str] = weakref.WeakKeyDictionary()
        self._digest_of_name: dict[str | None, str] = {}  # as each adapter was when this batch first met it

    def of_finished(self, row: Row, name: Any, version: int = FORMAT_VERSION) -> str:
        """`name` is the row's adapter, which is loaded if this batch has not met it yet."""
        if version == 1:
            return _version_1_digest(self._version_1_job_digest, json.dumps(row.values))[:ID_LENGTH]
        if not isinstance(name, str | None) or name not in self._digest_of_name:
            self.require_unchanged(name, self._model.adapters.get(name))
        parts: list[object] = [self._job_digest, self._digest_of_name[name], row.values]
        if version > 2:
            parts.append(self._reading)
        return _digest(*parts)[:ID_LENGTH]

    def of_failed(self, row: Row) -> str:
        """There is no text to vouch for, and there may be no adapter."""
        return _digest(self._job_digest, row.values)[:ID_LENGTH]

    def require_unchanged(self, name: str | None, finetune: Finetune) -> None:
        """An adapter in the adapter folder is loaded anew when its files change, which would mix two models' rows."""
        if finetune not in self._digest_of_loaded:
            files = _files_digest(finetune.source, with_code=self._model.base.remote_code)
            readout = finetune.readout.content if finetune.readout else ()
            self._digest_of_loaded[finetune] = _digest(finetune.adapter.digest, finetune.recipe.source, files, *readout)
        digest = self._digest_of_loaded[finetune]
        if self._digest_of_name.setdefault(name, digest) != digest:
            raise LoadError(f"The adapter {name} changed during the batch.")


def _files_digest(source: Source, with_code: bool) -> str:
    """Of a folder's configs, tokenizer and chat templates, and of its own Python where that may run."""
    contents: dict[str, Any] = {name: source.read_json(name) for name in SETTINGS_FILES}
    patterns = (*TOKENIZER_FILES, "*.py") if with_code else TOKENIZER_FILES
    for path in find_files(source.folder, patterns):
        contents[path.relative_to(source.folder).as_posix()] = OpenFile(path).digest.hex()
    return _digest(json.dumps(contents, sort_keys=True))


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _version_1_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
