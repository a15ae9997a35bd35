"""From the name of a model or adapter to a folder on this machine."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from budwood.errors import LoadError, first_line
from budwood.options import Name

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?P<subfolder>(?:/\w[\w.-]*)*)(?:@(?P<revision>\S+))?")
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "budwood.toml")
WEIGHT_FILES = (("model*.safetensors", "adapter*.safetensors"), ("pytorch_model*.bin", "adapter_model.bin"))
MODULES_FILE = "modules.json"  # marks a folder of sentence-transformers
MODULE_FILES = ("[0-9]*_*/config.json", "[0-9]*_Dense/model.safetensors")  # in its subfolders
SUBFOLDERS_IN_ERRORS = 5
_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})(/|$)")


@dataclass(frozen=True)
class Source:
    name: str  # as the user wrote it
    folder: Path

    @property
    def is_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").is_file()

    @property
    def commit(self) -> str | None:
        """Of what came from the Hub."""
        found = _SNAPSHOT.search(self.folder.as_posix())
        return found[1] if found else None

    def read_json(self, file: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        path = self.folder / file
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError, RecursionError) as error:
            raise LoadError(f"Cannot read {file} of {self.name}: {first_line(error)}.") from error
        if not isinstance(content, dict):
            raise LoadError(f"{file} of {self.name} is not a JSON object.")
        return content


def locate(name: Name, revision: str | None = None, download: bool = True, remote_code: bool = False) -> Source:
    """`name` is a folder, or `owner/repository[/subfolder][@revision]` on the Hub."""
    path = Path(name).expanduser()
    on_hub = HUB_NAME.fullmatch(str(name))
    if not str(name).strip():
        raise LoadError("The model's name is empty. Give a folder or a Hub id.")
    if path.is_dir():
        if revision:
            raise LoadError(f"{name} is a folder, so it has no revision {revision!r}.")
        source = Source(str(name), path.resolve())
    elif path.exists():
        raise LoadError(f"{name} is a file. Name the folder that holds the model or adapter.")
    elif on_hub:
        folder = _download(
            on_hub["repository"],
            subfolder=on_hub["subfolder"].lstrip("/"),
            revision=revision or on_hub["revision"],
            files=(*SMALL_FILES, "*.py") if remote_code else SMALL_FILES,
            download=download,
        )
        source = Source(str(name), folder)
    else:
        raise LoadError(f"There is no folder {name}.")
    if not source.is_adapter and not (source.folder / "config.json").is_file():
        inner = sorted({found.parent.name for found in source.folder.glob("*/*config.json")})
        hint = f" Name one of its subfolders: {', '.join(inner[:SUBFOLDERS_IN_ERRORS])}." if inner else ""
        raise LoadError(f"{name} has neither config.json nor adapter_config.json.{hint}")
    return source


def _download(repository: str, subfolder: str, revision: str | None, files: tuple[str, ...], download: bool) -> Path:
    from huggingface_hub import errors, snapshot_download
    from tqdm.auto import tqdm

    class QuietProgress(tqdm):
        """Shown only on a terminal, and only when there is something to wait for."""

        def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
            options.update(disable=None, delay=1, leave=False)
            super().__init__(*arguments, **options)

    prefix = f"{subfolder}/" if subfolder else ""
    in_deeper_folders = [f"{prefix}*/*.{suffix}" for suffix in ("json", "txt", "model", "safetensors", "bin", "py")]

    def fetch(patterns: tuple[str, ...], ignored: list[str] | None) -> Path:
        snapshot = snapshot_download(
            repository,
            revision=revision,
            allow_patterns=[prefix + pattern for pattern in patterns],
            ignore_patterns=ignored,
            tqdm_class=QuietProgress,
            local_files_only=not download,
        )
        return Path(snapshot) / subfolder

    try:
        for patterns in WEIGHT_FILES:  # pickles only where there is nothing else
            folder = fetch(files + patterns, ignored=in_deeper_folders)
            if any(any(folder.glob(pattern)) for pattern in patterns):
                break
        if (folder / MODULES_FILE).is_file():
            fetch(MODULE_FILES, ignored=None)
    except errors.GatedRepoError as error:
        raise LoadError(f"{repository} is gated. Accept its terms on the Hub, then set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise LoadError(f"{repository} has no revision {revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise LoadError(f"{repository} is no folder here and no model on the Hub. If private, set HF_TOKEN.") from error
    except errors.LocalEntryNotFoundError as error:
        cause = first_line(error.__cause__) if error.__cause__ else "offline"
        raise LoadError(f"{repository} is no folder here, and the Hub cannot be reached: {cause}") from error
    except Exception as error:  # the HTTP client's errors, and a full disk
        raise LoadError(f"Cannot download {repository}: {first_line(error)}") from error
    return folder
